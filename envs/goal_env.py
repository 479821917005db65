"""The goal-reaching layer: one Gymnasium environment over any of the simulators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from imwm_envs.registry import make_simulator, parse_cameras, task_name, validate_proprio
from imwm_envs.simulator import (
    MAX_SAMPLING_ATTEMPTS,
    RENDER_SIZE,
    Challenge,
    SeedStream,
    Simulator,
    sample_unsolved_start,
)
from imwm_envs.spaces import (
    FRAME_KEY,
    PROPRIO_KEY,
    Observation,
    make_goal_observation,
    make_pixel_goal_space,
    make_state_goal_space,
)
from imwm_envs.validation import validate_integer, validate_vector

DEFAULT_OFFSET = 25
MAX_GOAL_OFFSET = 10_000
INDEPENDENT_STEP_LIMIT = 300


def validate_success_rule(success_rule: str, challenge: str | None) -> None:
    if success_rule not in ("standard", "strict"):
        raise ValueError(f"success_rule must be 'standard' or 'strict', got {success_rule!r}.")
    if challenge and success_rule == "strict":
        raise ValueError(f"challenge={challenge!r} has its own success rule, got success_rule='strict'. Omit one.")


@dataclass(frozen=True)
class Snapshot:
    """A point in an episode. It holds no images, since they follow from the states."""

    task: str
    challenge: str | None
    physics: Any
    """The result of `Simulator.snapshot`."""
    goal_state: np.ndarray
    steps: int
    """The number of steps taken in the episode."""
    step_limit: int
    generator: dict[str, Any]
    """The state of the generator from which later episodes are sampled."""
    success_streak: int = 0
    """The latest consecutive steps that have met the strict rule."""


class GoalEnv(gym.Env[Any, np.ndarray]):
    """Reach the state that a demonstrator reached `goal_offset` steps after the start, in twice as many steps.

    :param task: a key of `imwm_envs.TASKS`.
    :param goal_offset: demonstrator steps between the start and the goal. With None, the goal comes from another
        episode, and the step limit is 300.
    :param allow_solved_start: keep starts that already meet their goal, as the paper does.
    :param visuals: "portable" (64 px, no OpenGL), or "reference" (224 px, the benchmark's render style).
    :param obs_type: "pixels", or "state" for SB3's three-key goal observation.
    :param render_mode: None or "rgb_array".
    :param training: sample from the stream of training episodes, which is disjoint from the evaluation stream.
    :param challenge: a published task with its own starts, goals and step limit: "classic" on Push-T, and "ogbench" or
        one of "ogbench-1" to "ogbench-5" on Cube.
    :param cameras: on Cube, a tuple of "front" and "wrist". The first is `observation` and `desired_goal`; a further
        one has the keys NAME and desired_NAME. None means the front camera alone.
    :param proprio: on Cube, add `proprio` and `desired_proprio`: the six arm joints' angles in radians, and the
        gripper's opening from 0 to 1.
    :param success_rule: "standard", the benchmark's; or "strict", which has smaller tolerances that must be met for
        consecutive steps.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    enforce_step_limit = True
    """False inside `suspend_time_limits`."""

    def __init__(
        self,
        task: str,
        goal_offset: int | None = DEFAULT_OFFSET,
        allow_solved_start: bool = False,
        visuals: str = "portable",
        obs_type: str = "pixels",
        render_mode: str | None = None,
        training: bool = False,
        challenge: str | None = None,
        cameras: Sequence[str] | None = None,
        proprio: bool = False,
        success_rule: str = "standard",
    ) -> None:
        validate_success_rule(success_rule, challenge)
        if goal_offset is not None:
            goal_offset = validate_integer("goal_offset", goal_offset, MAX_GOAL_OFFSET)
        if challenge and goal_offset not in (DEFAULT_OFFSET, None):
            raise ValueError(
                f"challenge={challenge!r} defines its own goals, got goal_offset={goal_offset}. Omit goal_offset."
            )
        if obs_type not in ("pixels", "state"):
            raise ValueError(f"obs_type must be 'pixels' or 'state', got {obs_type!r}.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array', got {render_mode!r}.")
        validate_proprio(task, proprio)
        if obs_type == "state" and (cameras is not None or proprio):
            raise ValueError(f"cameras={cameras!r} and proprio={proprio} require obs_type='pixels', got 'state'.")
        self.task: str = task_name(task)
        self.cameras: tuple[str, ...] | None = parse_cameras(task, cameras)
        self.proprio: bool = proprio
        self.success_rule: str = success_rule
        self.goal_offset: int | None = None if challenge else goal_offset
        self.challenge: str | None = challenge
        self.allow_solved_start: bool = allow_solved_start
        self.visuals: str = visuals
        self.obs_type: str = obs_type
        self.render_mode = render_mode
        self.simulator: Simulator = make_simulator(task, visuals)
        self._stream: SeedStream = SeedStream.TRAINING if training else SeedStream.EVALUATION
        self._rules: Challenge = self._select_rules()
        self._step_limit: int = 0  # until the first episode starts

        simulator = self.simulator
        self.metadata = {**self.metadata, "render_fps": simulator.steps_per_second}
        self.action_space = spaces.Box(-1, 1, (simulator.action_size,), np.float32)
        if obs_type == "pixels":
            image_shape = (simulator.image_size, simulator.image_size, 3)
            input_shapes: dict[str, tuple[int, ...]] = dict.fromkeys((self.cameras or ())[1:], image_shape)
            if proprio:
                input_shapes[PROPRIO_KEY] = simulator.compute_proprio(simulator.get_state()).shape
            self.observation_space = make_pixel_goal_space(image_shape, input_shapes)
        else:
            goal_size = len(range(simulator.state_size)[simulator.goal_coordinates])
            self.observation_space = make_state_goal_space(simulator.state_size, goal_size)
        if obs_type == "state" and self._rules.compute_info is None and success_rule == "standard":
            # Not a method, because SB3 treats any environment with this attribute as a three-key goal environment.
            self.compute_reward: Callable[..., np.ndarray] = self._compute_reward

    @property
    def task_cameras(self) -> tuple[str, ...] | None:
        """`cameras` for `get_wrapper_attr`, under a name that a user's wrapper is unlikely to shadow."""
        return self.cameras

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Sample an episode, or take it from `options={"state": s, "goal_state": g}`."""
        episode = self._parse_options(options) if options else None
        super().reset(seed=seed)
        if episode is None:
            hint = "Increase goal_offset, or pass allow_solved_start=True."
            episode = sample_unsolved_start(self._sample_episode, self.allow_solved_start, hint)
        start, goal_state = episode
        self.simulator.set_state(start)
        self._start_episode(goal_state, step_count=0, step_limit=self._rules.step_limit)
        # A start that meets the strict rule counts as solved, but the steps that follow it start a new streak.
        self._success_streak = 0
        return self._build_observation([self.simulator.get_state()])

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._require_episode()
        visited_states = self.simulator.step(validate_vector("action", action, self.simulator.action_size))
        if self.success_rule == "strict":
            is_met = self.simulator.meets_strict_rule(visited_states[-1], self._goal_state)
            self._success_streak = self._success_streak + 1 if is_met else 0
        self._step_count += 1
        observation, info = self._build_observation(visited_states)
        is_success = info["is_success"]
        truncated = self.enforce_step_limit and not is_success and self._step_count >= self._step_limit
        return observation, float(is_success), is_success, truncated, info

    def render(self) -> Any:
        """Render the current state at `RENDER_SIZE`, for display."""
        self._require_episode()
        return self.simulator.render_state(self.simulator.get_state(), RENDER_SIZE)

    def snapshot(self) -> Snapshot:
        """Capture the current point in the episode."""
        self._require_episode()
        return Snapshot(
            task=self.task,
            challenge=self.challenge,
            physics=self.simulator.snapshot(),
            goal_state=self._goal_state.copy(),
            steps=self._step_count,
            step_limit=self._step_limit,
            generator=dict(self.np_random.bit_generator.state),
            success_streak=self._success_streak,
        )

    def restore(self, snapshot: Snapshot) -> tuple[Observation, dict[str, Any]]:
        """Continue bit for bit from a snapshot of any instance of this task. Returns what `reset` returns."""
        if snapshot.task != self.task:
            raise ValueError(f"snapshot.task must be {self.task!r}, got {snapshot.task!r}.")
        if snapshot.challenge != self.challenge:
            raise ValueError(f"snapshot.challenge must be {self.challenge!r}, got {snapshot.challenge!r}.")
        self.simulator.restore(snapshot.physics)
        self.np_random.bit_generator.state = snapshot.generator
        self._start_episode(snapshot.goal_state.copy(), snapshot.steps, snapshot.step_limit)
        self._success_streak = snapshot.success_streak
        return self._build_observation([self.simulator.get_state()])

    def admits_episode(self, start: np.ndarray, goal_state: np.ndarray) -> bool:
        """Whether `success_rule` allows this start and goal to be sampled."""
        return self.success_rule == "standard" or self.simulator.is_strict_episode(start, goal_state)

    def _select_rules(self) -> Challenge:
        if self.challenge is None:
            step_limit = INDEPENDENT_STEP_LIMIT if self.goal_offset is None else 2 * self.goal_offset
            return Challenge(self._sample_start_and_goal, step_limit)
        challenges = self.simulator.get_challenges()
        if self.challenge not in challenges:
            raise ValueError(f"challenge must be one of {[None, *challenges]} for {self.task}, got {self.challenge!r}.")
        return challenges[self.challenge]

    def _sample_episode(self) -> tuple[tuple[np.ndarray, np.ndarray], bool]:
        """Return a start and a goal, and whether the start already meets the goal."""
        rng = self._stream.create_generator(int(self.np_random.integers(2**63)))
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            start, goal_state = self._rules.sample_episode(rng)
            if self.admits_episode(start, goal_state):
                return (start, goal_state), self._is_success(start, goal_state)
        raise ValueError(
            f"success_rule='strict' admits none of {MAX_SAMPLING_ATTEMPTS} sampled starts and goals. "
            "Increase goal_offset."
        )

    def _sample_start_and_goal(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if self.goal_offset is not None:
            return self._sample_window(rng, self.goal_offset)
        start, _ = self._sample_window(rng, 0)
        goal_state, _ = self._sample_window(rng, 0)
        return start, goal_state

    def _sample_window(self, rng: np.random.Generator, step_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a random state of a new demonstration, and the state `step_count` steps later."""
        simulator = self.simulator
        start_index = rng.integers(max(simulator.episode_length - step_count, 0) + 1)
        simulator.randomize(rng)
        actions = simulator.demonstrate(rng)
        for _ in range(start_index):
            simulator.step(next(actions))
        start = simulator.get_state()
        simulator.set_state(start)  # clears solver caches as `reset` does, so that the goal is exactly reachable
        for _ in range(step_count):
            simulator.step(next(actions))
        return start, simulator.get_state()

    def _parse_options(self, options: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        if set(options) != {"state", "goal_state"}:
            raise ValueError(f"options must have exactly the keys ['state', 'goal_state'], got {list(options)}.")
        start = validate_vector("state", options["state"], self.simulator.state_size)
        goal_state = validate_vector("goal_state", options["goal_state"], self.simulator.state_size)
        return start, goal_state

    def _start_episode(self, goal_state: np.ndarray, step_count: int, step_limit: int) -> None:
        self._goal_state = goal_state
        self._step_count = step_count
        self._step_limit = step_limit
        if self.obs_type == "pixels":
            self._goal_inputs = self.simulator.observe_state(goal_state, self.cameras, self.proprio)
        else:
            self._goal_inputs = {FRAME_KEY: goal_state[self.simulator.goal_coordinates]}

    def _build_observation(self, visited_states: list[np.ndarray]) -> tuple[Observation, dict[str, Any]]:
        """Return the observation and the info, given the states that `Simulator.step` returned."""
        state = visited_states[-1]
        successful_states = [visited for visited in visited_states if self._is_goal_reached(visited, self._goal_state)]
        if self.obs_type == "pixels":
            inputs = self.simulator.observe_state(state, self.cameras, self.proprio)
            observation = make_goal_observation(inputs, self._goal_inputs)
        else:
            observation = make_goal_observation({FRAME_KEY: state.copy()}, self._goal_inputs)
            # The state that was scored, so that compute_reward agrees with a success between two steps.
            scored_state = successful_states[-1] if successful_states else state
            observation["achieved_goal"] = scored_state[self.simulator.goal_coordinates].copy()
        if self.success_rule == "strict" and self._step_count:
            success_info = {"is_success": self._success_streak >= self.simulator.strict_step_count}
        elif self.success_rule == "strict":
            success_info = {"is_success": self._is_success(state, self._goal_state)}
        elif self._rules.compute_info is None:
            success_info = {"is_success": bool(successful_states)}
        else:
            success_info = self._rules.compute_info(state)
        return observation, {**success_info, "state": state, "goal_state": self._goal_state.copy()}

    def _is_success(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        if self.success_rule == "strict":
            return self.simulator.meets_strict_rule(state, goal_state)
        if self._rules.compute_info is None:
            return self._is_goal_reached(state, goal_state)
        return self._rules.compute_info(state)["is_success"]

    def _is_goal_reached(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        coordinates = self.simulator.goal_coordinates
        return bool(self.simulator.is_goal_reached(state[coordinates], goal_state[coordinates]))

    def _compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return self.simulator.is_goal_reached(np.asarray(achieved_goal), np.asarray(desired_goal)).astype(np.float32)

    def _require_episode(self) -> None:
        if not self._step_limit:
            raise gym.error.ResetNeeded("No episode has started. Call reset() first.")
