"""A wrapper that reduces the goal to the first camera's image."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from imwm_envs.spaces import GOAL_KEY, GOAL_PREFIX


class ImageGoalOnly(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Remove every `desired_K` but `desired_goal` from an environment's Dict observations."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        if not isinstance(env.observation_space, spaces.Dict):
            raise ValueError(f"image_goal_only requires a Dict observation_space, got {env.observation_space}.")
        self.observation_space = spaces.Dict(remove_further_goals(env.observation_space.spaces))

    def observation(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        return remove_further_goals(observation)


def remove_further_goals[T](entries: Mapping[str, T]) -> dict[str, T]:
    return {key: value for key, value in entries.items() if key == GOAL_KEY or not str(key).startswith(GOAL_PREFIX)}
