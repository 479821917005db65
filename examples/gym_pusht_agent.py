"""Train on gym-pusht, whose actions are absolute positions in [0, 512]. Requires `pip install gym-pusht`."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pymunk
import rich
import tyro

from imwm_agents import IMWMAgent, collect, evaluate
from imwm_envs import PerEpisode, PixelGoal, reached_by


def make_env() -> gym.Env:
    pymunk.Space.add_collision_handler = lambda *_: SimpleNamespace()  # removed in pymunk 7; it only counted contacts
    render_size = {"visualization_width": 256, "visualization_height": 256}
    return gym.make("gym_pusht:gym_pusht/PushT-v0", disable_env_checker=True, **render_size)


def make_waypoint_policy(rng: np.random.Generator) -> Callable:
    """Move toward random waypoints around the block, which often pushes it."""
    waypoint = None

    def select_action(state: np.ndarray) -> np.ndarray:
        nonlocal waypoint
        if waypoint is None or np.linalg.norm(waypoint - state[:2]) < 20:
            waypoint = rng.normal(state[2:4] + 45 * np.array([-np.sin(state[4]), np.cos(state[4])]), 80).clip(30, 480)
        heading = waypoint - state[:2]
        return rng.normal(state[:2] + heading * 30 / max(np.linalg.norm(heading), 30), 3)

    return select_action


def is_success(state: np.ndarray, info: dict, goal: np.ndarray) -> bool:
    return np.linalg.norm((state - goal)[:4]) < 20 and np.cos(state[4] - goal[4]) > np.cos(np.pi / 9)


def make_goal_env() -> gym.Env:
    return PixelGoal(make_env(), reached_by(PerEpisode(make_waypoint_policy), steps=25), is_success)


def main(
    episodes: int = 6000,
    steps: int | None = None,
    evaluation_episodes: int = 300,
    output_directory: Path = Path("runs/gym-pusht"),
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
