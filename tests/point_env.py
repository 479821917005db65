"""A small third-party environment for tests of `PixelGoal`, collection and training."""

import gymnasium as gym
import numpy as np

from imwm_envs import PixelGoal, reached_by


class PointEnv(gym.Env):
    """A point on a 50x90 image. The action bounds are asymmetric, and the third action component has no effect."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode="rgb_array"):
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(0, 1, (2,), np.float64)
        self.action_space = gym.spaces.Box(np.array([10, -3, 0.0]), np.array([30, -2, 1e-3]), dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0.1, 0.9, 2)
        return self.position.copy(), {}

    def step(self, action):
        self.position = (self.position + (action[:2] - [20, -2.5]) / [200, 10]).clip(0.1, 0.9)
        return self.position.copy(), 0.0, False, False, {}

    def render(self):
        vertical_profile = np.exp(-(((np.linspace(0, 1, 50) - self.position[0]) / 0.07) ** 2))
        horizontal_profile = np.exp(-(((np.linspace(0, 1, 90) - self.position[1]) / 0.07) ** 2))
        return (np.outer(vertical_profile, horizontal_profile)[..., None] * [250, 200, 90]).astype(np.uint8)


def is_near_target(position, info, target):
    return np.linalg.norm(position - target) < 0.05


def make_point_task(**options):
    """`PointEnv` as a pixel goal task whose goals are reached by random actions."""
    return PixelGoal(PointEnv(), reached_by("random"), is_near_target, **options)
