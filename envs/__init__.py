"""Four goal-reaching tasks with pixel observations. Importing this package registers them with Gymnasium."""

import gymnasium as gym

from imwm_envs.camera.config import CAMERA_PRESETS, CameraConfig
from imwm_envs.goal_env import GoalEnv
from imwm_envs.policy_adapter import PerEpisode
from imwm_envs.registry import TASKS, task_name
from imwm_envs.wrappers.camera_perturbation import CameraPerturbation
from imwm_envs.wrappers.pixel_goal import Goal, PixelGoal, reached_by

for _name, _task in TASKS.items():
    gym.register(_task.env_id, entry_point="imwm_envs.goal_env:GoalEnv", kwargs={"task": _name})

__all__ = [
    "CAMERA_PRESETS",
    "TASKS",
    "CameraConfig",
    "CameraPerturbation",
    "Goal",
    "GoalEnv",
    "PerEpisode",
    "PixelGoal",
    "reached_by",
    "task_name",
]
