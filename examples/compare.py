"""Train an SB3 model of your own, and compare it with the pretrained agent on the same episodes."""

import gymnasium as gym
import rich
import tyro
from stable_baselines3 import A2C

from imwm_agents import IMWMAgent, evaluate
from imwm_envs import TASKS, task_name


def main(task: str = "tworoom", steps: int = 30_000, episodes: int = 100) -> None:
    env = gym.make(TASKS[task_name(task)].env_id, training=True)  # samples no evaluation episode
    model = A2C("MultiInputPolicy", env, seed=0).learn(steps)
    a2c_result = evaluate(model, task, episodes)
    imwm_result = evaluate(IMWMAgent.load(task, planner="fast"), task, episodes)
    rich.print(a2c_result.table(), imwm_result.table())
    print(f"A2C minus IMWM in percentage points, interval, wins/ties/losses: {a2c_result.versus(imwm_result)}")


if __name__ == "__main__":
    tyro.cli(main)
