"""A wrapper that changes the camera and the scene of a pixel goal task in each episode."""

from typing import Any

import gymnasium as gym
import numpy as np

from imwm_envs.camera.config import CameraConfig, get_camera_config
from imwm_envs.camera.episode import EpisodeCamera, EpisodeCameras, create_generator, validate_image_shape
from imwm_envs.spaces import FRAME_KEY, Observation, get_image_space


class CameraPerturbation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Perturb the frames and the goal image, with parameters that are sampled per episode from its seed.

    Every further uint8 image of the observation is a camera with its own parameters, which also apply to its goal.
    The starts, the goals, the dynamics and `render()` are those of `env`.

    :param env: a pixel goal task.
    :param preset_or_config: a key of `CAMERA_PRESETS`, or a `CameraConfig`.
    """

    def __init__(self, env: gym.Env, preset_or_config: str | CameraConfig) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, preset_or_config=preset_or_config)
        gym.Wrapper.__init__(self, env)
        self.config = get_camera_config(preset_or_config)
        validate_image_shape(get_image_space(env.observation_space).shape)
        self._generator = np.random.default_rng()  # not `np_random`, which is the wrapped environment's
        self._episode_cameras: EpisodeCameras | None = None
        self.clean_observation: Observation = {}
        """The latest observation of `env`."""
        self._step_count = 0

    @property
    def camera(self) -> EpisodeCamera | None:
        """The current episode's first camera."""
        return None if self._episode_cameras is None else self._episode_cameras.by_key[FRAME_KEY]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is None:
            seed = int(self._generator.integers(2**63))
        else:
            self._generator = create_generator(seed, "episodes")
        self._episode_cameras = EpisodeCameras(self.config, seed, observation)
        self._step_count = 0
        return self._perturb_observation(self._episode_cameras, observation), info

    def step(self, action: np.ndarray) -> tuple[Observation, Any, bool, bool, dict[str, Any]]:
        if self._episode_cameras is None:
            raise gym.error.ResetNeeded("No episode has started. Call reset() first.")
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step_count += 1
        return self._perturb_observation(self._episode_cameras, observation), reward, terminated, truncated, info

    def _perturb_observation(self, cameras: EpisodeCameras, observation: Observation) -> Observation:
        self.clean_observation = observation
        return cameras.perturb_observation(observation, self._step_count)
