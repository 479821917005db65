"""Recording of one episode, by a built-in demonstrator or by any policy."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from imwm_agents.data.demonstrations import Episode
from imwm_envs import CameraConfig
from imwm_envs.camera.episode import EpisodeCameras
from imwm_envs.images import RenderConverter, to_channel_last
from imwm_envs.policy_adapter import make_validated_actor, validate_action_space
from imwm_envs.simulator import IMAGE_SIZE, Simulator, sample_env_seed
from imwm_envs.spaces import FRAME_KEY, GOAL_KEY, Observation, is_input_key
from imwm_envs.wrappers.random_state import IsolatedRandomState
from imwm_envs.wrappers.time_limit import suspend_time_limits

# A planner tries actions that no demonstrator would, so every second episode has action noise to show their effect.
MAX_NOISE_STD = 0.4  # in units of half the action range
MAX_NOISE_TO_DELTA_RATIO = 2  # the policy's step-to-step action change is the scale of absolute actions

type FrameCapture = Callable[[Any], Observation]


@dataclass(frozen=True)
class FrameFormat:
    """The `image_size` and `grey` arguments of `collect`."""

    image_size: tuple[int, int] | None
    grey: bool

    def make_frame_capture(self, env: gym.Env, rng: np.random.Generator) -> FrameCapture:
        """Reset `env`, and return a function from its current observation to the inputs to store, by key.

        They are a pixel goal task's images and vectors, or else the rendered image. Images are (height, width,
        channels). The render after this reset determines whether rendered frames have a depth channel.
        """
        with _start_episode(env, rng) as first_observation:
            if isinstance(first_observation, dict) and np.ndim(first_observation.get(GOAL_KEY, 0)) >= 2:
                keys = [FRAME_KEY, *_select_further_keys(first_observation)]
                return lambda observation: {key: _copy_input(observation[key]) for key in keys}
            converter = RenderConverter(env.render(), self.image_size or IMAGE_SIZE, self.grey)
        return lambda _: {FRAME_KEY: converter.convert_render(env.render())}

    def validate_frame(self, frame: np.ndarray) -> None:
        """Raise `ValueError` for a frame that does not have this format. Only rendered images are converted to it."""
        if frame.dtype != np.uint8:
            raise ValueError(f"Observation images must be uint8 with values from 0 to 255, got dtype {frame.dtype}.")
        hint = "A built-in or pixel goal task determines its own images; omit the argument."
        if self.image_size is not None and self.image_size != frame.shape[:2]:
            raise ValueError(f"Got image_size={self.image_size}, but the task's images are {frame.shape}. {hint}")
        if self.grey and frame.shape[2] >= 3:
            raise ValueError(f"Got grey=True, but the task's images are {frame.shape}. {hint}")


def record_demonstration(
    simulator: Simulator,
    rng: np.random.Generator,
    stride: int,
    disturb: bool,
    episode_length: int | None = None,
    cameras: Sequence[str] | None = None,
    proprio: bool = False,
) -> Episode:
    """Record the built-in demonstrator.

    :param disturb: whether to add action noise.
    :param episode_length: the number of steps; None means the task's own. It is rounded down to a multiple of `stride`.
    :param cameras: with `proprio`, the inputs to record, as in `GoalEnv`.
    """
    noise_std = rng.uniform(0, MAX_NOISE_STD) if disturb else 0.0
    simulator.randomize(rng)
    demonstrator = simulator.demonstrate(rng)
    states = [simulator.get_state()]
    step_count = (episode_length or simulator.episode_length) // stride * stride
    actions = rng.normal(0, noise_std, (step_count, simulator.action_size)).astype(np.float32)
    for action in actions:
        action[:] = (action + next(demonstrator)).clip(-1, 1)
        states.append(simulator.step(action.astype(np.float64))[-1])
    frame_states = np.array(states[::stride])
    frames, inputs = _stack_observations([simulator.observe_state(state, cameras, proprio) for state in frame_states])
    return Episode(frames, actions, noise_std, frame_states, inputs=inputs)


def record_policy_episode(
    env: gym.Env,
    policy: Any,
    rng: np.random.Generator,
    stride: int,
    episode_length: int,
    capture_frame: FrameCapture,
    noise_reference: np.ndarray | None,
) -> Episode:
    """Record a policy for `episode_length` steps, or until the episode ends for a reason other than a time limit.

    :param noise_reference: the actions of a noise-free episode, which set the scale of the noise. None adds no noise.
    """
    action_space = validate_action_space(env.action_space)
    half_range = np.maximum((action_space.high - action_space.low) / 2, 1e-9)
    noise_std = _sample_noise_std(rng, half_range, noise_reference)
    actions = []
    is_truncated = False
    with _start_episode(env, rng) as observation:
        act = make_validated_actor(policy, action_space, rng)
        observations = [capture_frame(observation)]
        for step in range(1, episode_length + 1):
            action = rng.normal(act(observation), noise_std)
            action = action.clip(action_space.low, action_space.high).astype(action_space.dtype)
            actions.append(action.flatten())  # a copy, in case the environment modifies its argument
            observation, _, terminated, truncated, _ = env.step(action)
            if step % stride == 0:
                observations.append(capture_frame(observation))
            if terminated or truncated:
                is_truncated = not terminated and step < episode_length
                break
    frames, inputs = _stack_observations(observations)
    stored_actions = np.array(actions, np.float32)[: (len(frames) - 1) * stride]
    return Episode(frames, stored_actions, np.max(noise_std / half_range), is_truncated=is_truncated, inputs=inputs)


def perturb_episode(episode: Episode, config: CameraConfig, rng: np.random.Generator, stride: int) -> Episode:
    """Return `episode` with its images as cameras that are sampled from `rng` would have recorded them."""
    columns = {FRAME_KEY: episode.frames, **episode.inputs}
    observations = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    cameras = EpisodeCameras(config, int(rng.integers(2**63)), observations[0])
    frames, inputs = _stack_observations(
        [cameras.perturb_observation(observation, index * stride) for index, observation in enumerate(observations)]
    )
    return episode._replace(frames=frames, inputs=inputs)


def _stack_observations(observations: list[Observation]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the first camera's frames, and the further inputs by key."""
    inputs = {key: np.array([observation[key] for observation in observations]) for key in observations[0]}
    return inputs.pop(FRAME_KEY), inputs


def _select_further_keys(observation: Mapping[str, Any]) -> list[str]:
    """Return the keys of the further images and vectors, and warn of any input that is neither."""
    keys = [key for key in observation if key != FRAME_KEY and is_input_key(key)]
    if skipped_keys := [key for key in keys if not _is_storable(observation[key])]:
        warnings.warn(
            f"collect does not store the observation keys {skipped_keys}; expected uint8 images or real vectors.",
            stacklevel=1,
        )
    return [key for key in keys if key not in skipped_keys]


def _is_storable(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or not value.size:
        return False
    return value.dtype.kind in "biuf" if value.ndim == 1 else value.dtype == np.uint8 and value.ndim in (2, 3)


def _copy_input(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.float32) if array.ndim == 1 else to_channel_last(array[None])[0].copy()


@contextmanager
def _start_episode(env: gym.Env, rng: np.random.Generator) -> Iterator[Any]:
    """Reset `env` and yield its observation. Until exit, time limits are suspended and global generators are seeded."""
    env_seed = sample_env_seed(rng)
    random_state = IsolatedRandomState(env)
    with random_state.activate(), suspend_time_limits(env):
        random_state.seed_generators(env_seed)
        observation, _ = env.reset(seed=env_seed)
        yield observation


def _sample_noise_std(
    rng: np.random.Generator, half_range: np.ndarray, reference_actions: np.ndarray | None
) -> np.ndarray:
    if reference_actions is None or len(reference_actions) < 2:
        return np.zeros(half_range.shape)
    deltas: np.ndarray = np.diff(reference_actions, axis=0)
    mean_squared_delta: np.ndarray = (deltas**2).mean(axis=0)
    rms_delta = np.sqrt(mean_squared_delta).reshape(half_range.shape)
    return rng.uniform() * np.minimum(MAX_NOISE_STD * half_range, MAX_NOISE_TO_DELTA_RATIO * rms_delta)
