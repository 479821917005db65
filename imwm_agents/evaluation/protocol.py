"""The definition of an evaluation: its task, its settings and its episodes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from imwm_agents.utils.validation import validate_integer
from imwm_envs import CameraConfig, CameraPerturbation, GoalEnv, task_name
from imwm_envs.camera.config import get_camera_config
from imwm_envs.goal_env import DEFAULT_OFFSET, MAX_GOAL_OFFSET, validate_success_rule
from imwm_envs.registry import parse_cameras, validate_proprio
from imwm_envs.wrappers.image_goal_only import ImageGoalOnly

MAX_EPISODES = 100_000
MAX_SEED = 2**63 - 1


@dataclass(frozen=True)
class Protocol:
    """The settings of an evaluation. The five fields after `task` are arguments of a built-in task's `GoalEnv`."""

    task: str | Callable[[], gym.Env]
    """A built-in task's name, or a function that creates a goal environment."""
    goal_offset: int | None = DEFAULT_OFFSET
    """Demonstrator steps from the start to the goal. None samples the goal independently of the start."""
    allow_solved_start: bool = False
    """Keep starts that already satisfy their goal, as the paper does."""
    visuals: str | None = None
    """The render style: "portable" or "reference". None means an IMWM agent's own, and otherwise "portable"."""
    obs_type: str = "pixels"
    """The agent's observation: "pixels" or "state"."""
    challenge: str | None = None
    """The name of a published start and goal distribution."""
    action_noise: float = 0.0
    """Gaussian noise on each executed action, in standard deviations of an IMWM agent's demonstrations."""
    floors: bool = True
    """Also run the trivial baselines on each episode: uniform random actions and zero actions."""
    camera: str | CameraConfig | None = None
    """The preset or config of a `CameraPerturbation` around the environment."""
    cameras: tuple[str, ...] | None = None
    """A built-in task's cameras. None means an IMWM agent's own, and otherwise the default camera alone."""
    proprio: bool | None = None
    """Whether a built-in task's observations include `proprio`. None means only for an IMWM agent that reads it."""
    image_goal_only: bool = False
    """Remove every goal key but `desired_goal` from the observations."""
    success_rule: str = "standard"
    """A built-in task's success rule: "standard" or "strict"."""

    def __post_init__(self) -> None:
        if isinstance(self.task, str):
            object.__setattr__(self, "task", task_name(self.task))
        elif not callable(self.task):
            raise ValueError(
                f"task must be a built-in task's name or a function that creates an environment, got {self.task!r}."
            )
        if self.goal_offset is not None:
            validate_integer("goal_offset", self.goal_offset, 1, MAX_GOAL_OFFSET)
        if self.challenge and self.goal_offset == DEFAULT_OFFSET:
            object.__setattr__(self, "goal_offset", None)
        if not 0 <= self.action_noise < math.inf:
            raise ValueError(f"action_noise must be finite and >= 0, got {self.action_noise}.")
        validate_success_rule(self.success_rule, self.challenge)
        if self.success_rule == "strict" and not isinstance(self.task, str):
            raise ValueError(f"success_rule='strict' requires a built-in task's name, got {self.task!r}.")
        if self.camera is not None:
            get_camera_config(self.camera)
            if self.obs_type != "pixels":
                raise ValueError(f"camera requires obs_type='pixels', got {self.obs_type!r}. Omit camera.")
        if self.cameras is not None or self.proprio:
            self._validate_inputs()
        if self.cameras is not None:
            object.__setattr__(self, "cameras", tuple(self.cameras))

    def _validate_inputs(self) -> None:
        arguments = f"cameras={self.cameras!r} and proprio={self.proprio}"
        if not isinstance(self.task, str):
            raise ValueError(f"{arguments} require a built-in task's name, got {self.task!r}. Omit them.")
        if self.obs_type != "pixels":
            raise ValueError(f"{arguments} require obs_type='pixels', got {self.obs_type!r}. Omit them.")
        parse_cameras(self.task, self.cameras)
        validate_proprio(self.task, self.proprio or False)

    def make_env(self, obs_type: str | None = None) -> gym.Env:
        """Create the environment. For a built-in task, `obs_type` overrides the field of that name."""
        env = self._make_clean_env(obs_type)
        if obs_type == "state":
            return env
        if self.camera is not None:
            env = CameraPerturbation(env, self.camera)
        has_keys = isinstance(env.observation_space, gym.spaces.Dict)
        return ImageGoalOnly(env) if self.image_goal_only and has_keys else env

    def _make_clean_env(self, obs_type: str | None) -> gym.Env:
        if not isinstance(self.task, str):
            return self.task()
        has_pixels = obs_type != "state"
        return GoalEnv(
            self.task,
            goal_offset=self.goal_offset,
            allow_solved_start=self.allow_solved_start,
            visuals=self.visuals or "portable",
            obs_type=obs_type or self.obs_type,
            challenge=self.challenge,
            cameras=self.cameras if has_pixels else None,
            proprio=has_pixels and bool(self.proprio),
            success_rule=self.success_rule,
        )


@dataclass(frozen=True)
class EpisodeStart:
    """The arguments of one episode's `reset`."""

    seed: int
    """Seeds the environment, the global generators and the action noise."""
    options: dict[str, Any] | None = None
    """The `state` and `goal_state`. With None, the environment samples them."""


def validate_episode_range(episodes: int, seed: int, prefix: str = "") -> None:
    """Validate an episode count and its first seed.

    :param prefix: precedes the parameter's name in the error message; "--" for a flag.
    """
    validate_integer(f"{prefix}episodes", episodes, 1, MAX_EPISODES)
    validate_integer(f"{prefix}seed", seed, 0, MAX_SEED - int(episodes) + 1)


def sample_episode_starts(protocol: Protocol, seeds: Iterable[int]) -> list[EpisodeStart]:
    """Sample a built-in task's start and goal for each seed, so that several methods need not repeat the sampling."""
    env = protocol.make_env("state")
    starts = []
    for seed in seeds:
        _, info = env.reset(seed=seed)
        starts.append(EpisodeStart(seed, {"state": info["state"], "goal_state": info["goal_state"]}))
    return starts
