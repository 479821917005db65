"""Train on Gymnasium's Reacher-v5 from random actions, through its default camera. If headless, MUJOCO_GL=egl."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import rich
import tyro

from imwm_agents import IMWMAgent, collect, evaluate
from imwm_envs import PixelGoal, reached_by

SUCCESS_RADIUS = 0.02  # meters


def make_env() -> gym.Env:
    # The agent's images have 64 px, so the default 480 would only render three times as slowly.
    return gym.make("Reacher-v5", render_mode="rgb_array", width=192, height=192)


def get_fingertip_position(observation: np.ndarray) -> np.ndarray:
    return observation[4:6] + observation[8:10]  # the marker's position, plus the fingertip's relative to it


def is_success(observation: np.ndarray, info: dict, goal: np.ndarray) -> bool:
    return np.linalg.norm(get_fingertip_position(observation) - get_fingertip_position(goal)) <= SUCCESS_RADIUS


def make_goal_env() -> gym.Env:
    return PixelGoal(make_env(), reached_by("random", steps=25), is_success)


def main(
    episodes: int = 1000,
    steps: int | None = None,
    evaluation_episodes: int = 200,
    output_directory: Path = Path("runs/mujoco-reacher"),
) -> None:
    output_directory = output_directory.expanduser()
    output_directory.mkdir(parents=True)  # raises instead of overwriting an earlier run
    demos_path = output_directory / "demos.h5"
    agent_path = output_directory / "agent.zip"
    collect(make_env, demos_path, episodes, policy="random", progress_bar=True)
    IMWMAgent(make_goal_env(), demos_path).learn(steps, progress_bar=True).save(agent_path)
    for planner in ("paper", "fast"):
        result = evaluate(IMWMAgent.load(agent_path, planner=planner), make_goal_env, evaluation_episodes)
        result.save(output_directory / f"{planner}.json")
        rich.print(result.table())


if __name__ == "__main__":
    tyro.cli(main)
