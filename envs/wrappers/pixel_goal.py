"""A wrapper that turns any renderable environment into a pixel goal task."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from imwm_envs.images import Size
from imwm_envs.policy_adapter import make_validated_actor, validate_action_space
from imwm_envs.rendering.triton_import import import_triton
from imwm_envs.simulator import IMAGE_SIZE, SeedStream, sample_env_seed, sample_unsolved_start
from imwm_envs.spaces import FRAME_KEY, Observation, get_goal_key, make_goal_observation, make_input_space
from imwm_envs.validation import validate_integer
from imwm_envs.wrappers.input_reader import InputFunction, InputReader, validate_input_functions
from imwm_envs.wrappers.random_state import IsolatedRandomState
from imwm_envs.wrappers.time_limit import suspend_time_limits

MAX_STEP_COUNT = 1_000_000
RENDER_TOLERANCE = 2  # of 255; a GPU may round differently in two renders of one state

type GoalInputs = np.ndarray | Mapping[str, Any]


class Goal(NamedTuple):
    """A goal image, and the value that the success function compares with."""

    image: GoalInputs
    """As the environment renders it, at any size. Or a dict with it under "observation", and any further inputs."""
    target: Any
    """Passed to `is_success`. The agent never sees it."""


type GoalFunction = Callable[[gym.Env, Any, np.random.Generator], Goal]


def reached_by(policy: Any, steps: int = 25) -> GoalFunction:
    """Make a goal function whose goal is the state that `policy` reaches in `steps` steps, as in the benchmark.

    The goal's target is the observation in that state. `PixelGoal` reads each of its `inputs` there too.
    """
    return _RolloutGoalSampler(policy, validate_integer("steps", steps, MAX_STEP_COUNT))


@dataclass(frozen=True)
class _RolloutGoalSampler:
    """Not a closure, because `gym.make` compares a registered wrapper's arguments with those in the spec."""

    policy: Any
    step_count: int

    def __call__(self, env: gym.Env, observation: Any, rng: np.random.Generator) -> Goal:
        actor = make_validated_actor(self.policy, env.action_space, rng)
        for _ in range(self.step_count):
            observation, _, terminated, truncated, _ = env.step(actor(observation))
            if terminated or truncated:
                break
        return Goal(np.array(env.render()), copy.deepcopy(observation))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Gymnasium deep-copies specs, and the policy may be a large model


@dataclass(frozen=True)
class PixelGoalSnapshot:
    """A point in an episode of `PixelGoal`."""

    state: Any
    """The result of `get_state`."""
    seed: int
    """The seed of the wrapped environment's reset."""
    options: dict[str, Any] | None
    """The options of that reset."""
    goal: Goal
    steps: int
    """The number of steps taken in the episode."""
    generator: dict[str, Any]
    """The state of the generator from which later episodes are sampled."""
    observation: Any = None
    """The wrapped environment's latest observation, if there are `inputs`, whose functions receive it."""


class PixelGoal(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Observe the current image and a goal image, with a reward of 1 for reaching the goal.

    The constructor resets and renders `env` once, to find its number of channels. With `inputs`, it also calls each
    of them, and a goal function other than `reached_by`, to find the shapes and the goal keys.

    :param env: any environment with Box actions and `render_mode="rgb_array"`.
    :param goals: `Goal`s to sample from, or bare images, whose target is their index. Or a function of the newly reset
        environment, its observation and a generator, such as `reached_by`. The function may step the environment,
        which is then reset again with the same seed.
    :param is_success: a function of the wrapped environment's observation and info, and of the goal's target.
    :param inputs: further inputs by key, each a function of the wrapped environment and its observation that returns
        an image or a vector. Images are converted like the render. The key K has the goal `desired_K` if the goals
        include it.
    :param max_steps: the step limit. It replaces any `TimeLimit` of `env`; other truncations end the episode.
    :param image_size: the images' side length, or (height, width).
    :param grey: convert the color channels to one gray channel.
    :param allow_solved_start: keep starts that already meet their goal.
    :param get_state: with `set_state`, enables `snapshot` and `restore`. Both receive the wrapped environment.
    """

    enforce_step_limit = True
    """False inside `suspend_time_limits`."""

    def __init__(
        self,
        env: gym.Env,
        goals: Sequence[Goal | GoalInputs] | np.ndarray | GoalFunction,
        is_success: Callable[[Any, dict[str, Any], Any], bool],
        *,
        inputs: Mapping[str, InputFunction] | None = None,
        max_steps: int = 50,
        image_size: Size = IMAGE_SIZE,
        grey: bool = False,
        allow_solved_start: bool = False,
        get_state: Callable[[gym.Env], Any] | None = None,
        set_state: Callable[[gym.Env, Any], None] | None = None,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self,
            goals=goals,
            is_success=is_success,
            inputs=inputs,
            max_steps=max_steps,
            image_size=image_size,
            grey=grey,
            allow_solved_start=allow_solved_start,
            get_state=get_state,
            set_state=set_state,
            _disable_deepcopy=True,
        )
        gym.Wrapper.__init__(self, env)
        if env.render_mode != "rgb_array":
            raise ValueError(f"env must be made with render_mode='rgb_array', got {env.render_mode!r}.")
        validate_action_space(env.action_space)
        if not callable(goals) and len(goals) == 0:
            raise ValueError("goals must be a function or contain at least one goal, got an empty sequence.")
        if (get_state is None) != (set_state is None):
            raise ValueError(f"get_state and set_state must be passed together, got {get_state!r} and {set_state!r}.")
        if inputs is not None:
            validate_input_functions(inputs)
        self.max_steps = validate_integer("max_steps", max_steps, MAX_STEP_COUNT)
        self.allow_solved_start = allow_solved_start
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"]}
        self._goals = goals
        self._is_success = is_success
        self._get_state = get_state
        self._set_state = set_state
        self._generator = np.random.default_rng()  # not `np_random`, which is the wrapped environment's
        self._random_state = IsolatedRandomState(env)
        self._goal: Goal | None = None
        self._has_inputs = bool(inputs)
        self._env_observation: Any = None
        self._env_seed = 0
        self._options: dict[str, Any] | None = None
        self._step_count = 0

        import_triton()  # rendering may load Mesa, after which a plain import by any torch optimizer would crash
        with self._isolate_env():
            observation, _ = self._reset_env()
            self._reader = InputReader(env, observation, inputs or {}, image_size, grey)
            self._goal_keys = self._find_goal_keys(observation)
        shapes = self._reader.shapes
        shapes = shapes | {get_goal_key(key): shapes[key] for key in self._goal_keys}
        self.observation_space = gym.spaces.Dict({key: make_input_space(shape) for key, shape in shapes.items()})

    @property
    def unwrapped(self) -> gym.Env:
        """The base environment, without any `compute_reward`."""
        base_env = self.env.unwrapped
        return cast(gym.Env, _EnvWithoutComputeReward(base_env)) if hasattr(base_env, "compute_reward") else base_env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        if seed is not None:
            self._generator = SeedStream.EVALUATION.create_generator(seed)
        self._options = options
        self._step_count = 0
        self._goal = None
        with self._isolate_env():
            self._goal, info = sample_unsolved_start(
                self._sample_episode, self.allow_solved_start, "Check is_success and goals."
            )
            return self._build_observation(), info

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        target = self._get_goal().target
        with self._isolate_env():
            self._env_observation, _, env_terminated, env_truncated, info = self.env.step(action)
            is_success = bool(self._is_success(self._env_observation, info, target))
            observation = self._build_observation()
        self._step_count += 1
        terminated = is_success or bool(env_terminated)
        is_at_step_limit = self.enforce_step_limit and self._step_count >= self.max_steps
        truncated = not terminated and (bool(env_truncated) or is_at_step_limit)
        return observation, float(is_success), terminated, truncated, {**info, "is_success": is_success}

    def snapshot(self) -> PixelGoalSnapshot:
        """Capture the current point in the episode."""
        if self._get_state is None:
            raise ValueError("snapshot() requires get_state and set_state, got None. Pass them to PixelGoal.")
        return PixelGoalSnapshot(
            goal=self._get_goal(),
            state=copy.deepcopy(self._get_state(self.env)),
            seed=self._env_seed,
            options=copy.deepcopy(self._options),
            steps=self._step_count,
            generator=dict(self._generator.bit_generator.state),
            observation=copy.deepcopy(self._env_observation) if self._has_inputs else None,
        )

    def restore(self, snapshot: PixelGoalSnapshot) -> tuple[Observation, dict[str, Any]]:
        """Continue from a snapshot, as exactly as `set_state` allows."""
        if self._set_state is None:
            raise ValueError("restore() requires get_state and set_state, got None. Pass them to PixelGoal.")
        if self._has_inputs and snapshot.observation is None:
            raise ValueError("snapshot must come from a PixelGoal with inputs, got one without an observation.")
        _validate_goal_keys("snapshot.goal", snapshot.goal.image, self._goal_keys)
        self._env_seed = snapshot.seed
        self._options = snapshot.options
        self._goal = snapshot.goal
        self._step_count = snapshot.steps
        self._generator.bit_generator.state = snapshot.generator
        with self._isolate_env():
            self._reset_env()  # restores whatever the episode sampled outside its state
            self._set_state(self.env, copy.deepcopy(snapshot.state))
            self._env_observation = copy.deepcopy(snapshot.observation)
            return self._build_observation(), {}

    @contextmanager
    def _isolate_env(self) -> Iterator[None]:
        with self._random_state.activate(), suspend_time_limits(self.env):
            yield

    def _reset_env(self) -> tuple[Any, dict[str, Any]]:
        self._random_state.seed_generators(self._env_seed)
        return self.env.reset(seed=self._env_seed, options=self._options)

    def _sample_episode(self) -> tuple[tuple[Goal, dict[str, Any]], bool]:
        """Return the goal and the reset info, and whether the start already meets the goal."""
        self._env_seed = sample_env_seed(self._generator)
        observation, info = self._reset_env()
        if callable(self._goals):
            first_observation = copy.deepcopy(observation)
            first_image = self._reader.read_frame()
            image, target = self._goals(self.env, observation, self._generator)
            if isinstance(self._goals, _RolloutGoalSampler) and self._has_inputs:
                image = self._reader.read_raw_inputs(target)  # the environment is still in the goal's state
            goal = self._convert_goal(image, target)
            observation, info = self._repeat_reset(first_observation, first_image)
        else:
            index = int(self._generator.integers(len(self._goals)))
            goal = self._convert_goal(*_unpack_goal(self._goals[index], index))
        self._env_observation = observation
        is_solved = bool(self._is_success(observation, info, goal.target))
        return (goal, {**info, "is_success": is_solved}), is_solved

    def _find_goal_keys(self, observation: Any) -> list[str]:
        """Return the keys of the inputs that the goals include."""
        keys = list(self._reader.shapes)
        if not self._has_inputs or isinstance(self._goals, _RolloutGoalSampler):
            return keys
        if callable(self._goals):
            goals = [self._goals(self.env, observation, np.random.default_rng(0))]
        else:
            goals = [_unpack_goal(entry, index) for index, entry in enumerate(self._goals)]
        first_image, _ = goals[0]
        first_inputs = _get_goal_inputs(first_image)
        if FRAME_KEY not in first_inputs or not first_inputs.keys() <= set(keys):
            raise ValueError(f"A goal must have {FRAME_KEY!r} and only keys from {keys}, got {list(first_inputs)}.")
        goal_keys = [key for key in keys if key in first_inputs]
        for index, (image, _) in enumerate(goals):
            _validate_goal_keys(f"goals[{index}]", image, goal_keys)
        return goal_keys

    def _convert_goal(self, image: GoalInputs, target: Any) -> Goal:
        _validate_goal_keys("A goal", image, self._goal_keys)
        goal_inputs = self._reader.convert_goal(_get_goal_inputs(image))
        return Goal(goal_inputs if len(goal_inputs) > 1 else goal_inputs[FRAME_KEY], target)

    def _repeat_reset(self, expected_observation: Any, expected_image: np.ndarray) -> tuple[Any, dict[str, Any]]:
        """Return to the start from which the goal was sampled, or raise ValueError if the environment cannot."""
        # An image may show the last action before the reset, as gym-pusht's does. A further reset tells that apart
        # from a different start.
        for _ in range(2):
            observation, info = self._reset_env()
            if not data_equivalence(observation, expected_observation):
                break
            image = self._reader.read_frame()
            if np.abs(image.astype(int) - expected_image).max() <= RENDER_TOLERANCE:
                return observation, info
            expected_image = image
        raise ValueError(
            f"env.reset(seed={self._env_seed}) gave two different starts, so the goal would belong to another start. "
            "A goal function requires equal observations and images for equal seeds. Make reset sample from "
            "self.np_random after super().reset(seed=seed), or pass a list of goals."
        )

    def _get_goal(self) -> Goal:
        if self._goal is None:
            raise gym.error.ResetNeeded("No episode has started. Call reset() first.")
        return self._goal

    def _build_observation(self) -> Observation:
        goal_inputs = _get_goal_inputs(self._get_goal().image)
        return make_goal_observation(self._reader.read_inputs(self._env_observation), goal_inputs)


def _unpack_goal(entry: Goal | GoalInputs, index: int) -> Goal:
    """Return a list's entry as a `Goal`. One without a target gets its index."""
    return Goal(*entry) if isinstance(entry, tuple) else Goal(entry, index)


def _get_goal_inputs(image: GoalInputs) -> Mapping[str, Any]:
    return image if isinstance(image, Mapping) else {FRAME_KEY: image}


def _validate_goal_keys(name: str, image: GoalInputs, expected_keys: list[str]) -> None:
    if (keys := _get_goal_inputs(image).keys()) != set(expected_keys):
        raise ValueError(
            f"{name} must have the keys {expected_keys}, got {list(keys)}. "
            "All goals must have the same keys, and each further key requires a function in inputs."
        )


class _EnvWithoutComputeReward:
    """A proxy for an environment that hides its `compute_reward`, which does not apply to images.

    SB3 requires an `achieved_goal` observation of any environment whose `unwrapped` has that method.
    """

    def __init__(self, env: gym.Env) -> None:
        object.__setattr__(self, "_env", env)

    def __getattribute__(self, name: str) -> Any:
        if name == "compute_reward":
            raise AttributeError("PixelGoal hides compute_reward. Use PixelGoal.env.unwrapped.compute_reward.")
        return getattr(object.__getattribute__(self, "_env"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_env"), name, value)

    def __repr__(self) -> str:
        return repr(object.__getattribute__(self, "_env"))
