"""The environment that SB3's constructor requires, for training on recorded episodes alone."""

from typing import Any

import gymnasium as gym
import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_envs.spaces import make_pixel_goal_space


class DatasetEnv(gym.Env):
    """Has the spaces of `demos`, and no dynamics. Its action bounds are the lowest and the highest recorded action.

    :param image_shape: replaces the first camera's.
    """

    def __init__(self, demos: Demonstrations, image_shape: tuple[int, ...] | None = None) -> None:
        input_shapes = {key: tuple(column.shape[1:]) for key, column in demos.inputs.items()}
        self.observation_space = make_pixel_goal_space(image_shape or tuple(demos.frames.shape[1:]), input_shapes)
        self.action_space = gym.spaces.Box(demos.actions.min(axis=0), demos.actions.max(axis=0), dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}  # SB3 resets before it trains
