"""Train on Gymnasium-Robotics' PointMaze. Requires `pip install gymnasium-robotics`; if headless, MUJOCO_GL=egl."""

from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import rich
import tyro

from imwm_agents import IMWMAgent, collect, evaluate
from imwm_envs import PerEpisode, PixelGoal, reached_by


def make_env() -> gym.Env:
    options = {"render_mode": "rgb_array", "width": 128, "height": 128, "max_episode_steps": -1}
    env = gym.make("gymnasium_robotics:PointMaze_UMaze-v3", **options)
    # A top-down camera. In the default view the walls often occlude the ball, so an image cannot specify the goal.
    env.unwrapped.point_env.mujoco_renderer.default_cam_config = {"distance": 6.5, "elevation": -90}
    env.unwrapped.point_env.model.vis.quality.shadowsize = 0  # shadows are slow without a GPU
    return gym.wrappers.RepeatAction(env, 4)  # a step lasts 10 ms, so the ball barely moves in 25 of them


def make_waypoint_policy(rng: np.random.Generator) -> Callable:
    """Steer toward random waypoints, which may be behind a wall."""
    waypoint = rng.uniform(-1.4, 1.4, 2)

    def select_action(observation: dict) -> np.ndarray:
        position, velocity = observation["observation"].reshape(2, 2)
        if rng.random() < 0.06:
            waypoint[:] = rng.uniform(-1.4, 1.4, 2)
        return rng.normal(waypoint - position - 0.3 * velocity, 0.2)

    return select_action


def is_success(observation: dict, info: dict, goal: dict) -> bool:
    return np.linalg.norm(observation["achieved_goal"] - goal["achieved_goal"]) <= 0.45  # PointMaze's success radius


def make_goal_env() -> gym.Env:
    return PixelGoal(make_env(), reached_by(PerEpisode(make_waypoint_policy), steps=25), is_success)


def main(
    episodes: int = 3000,
    steps: int | None = None,
    evaluation_episodes: int = 200,
    output_directory: Path = Path("runs/point-maze"),
) -> None:
    output_directory = output_directory.expanduser()
    output_directory.mkdir(parents=True)  # raises instead of overwriting an earlier run
    demos_path = output_directory / "demos.h5"
    agent_path = output_directory / "agent.zip"
    collect(make_env, demos_path, episodes, policy=PerEpisode(make_waypoint_policy), progress_bar=True)
    IMWMAgent(make_goal_env(), demos_path).learn(steps, progress_bar=True).save(agent_path)
    for planner in ("paper", "fast"):
        result = evaluate(IMWMAgent.load(agent_path, planner=planner), make_goal_env, evaluation_episodes)
        result.save(output_directory / f"{planner}.json")
        rich.print(result.table())


if __name__ == "__main__":
    tyro.cli(main)
