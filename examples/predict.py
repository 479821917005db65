"""Run a few episodes with a pretrained agent."""

import gymnasium as gym
import tyro

from imwm_agents import IMWMAgent
from imwm_envs import TASKS, task_name


def main(task: str = "cube", planner: str = "paper", episodes: int = 5) -> None:
    env = gym.make(TASKS[task_name(task)].env_id)
    agent = IMWMAgent.load(task, planner=planner)
    print(agent.gate)
    for seed in range(episodes):
        observation, info = env.reset(seed=seed)
        agent.reset()
        step_count = 0
        done = False
        while not done:
            action, _ = agent.predict(observation)
            observation, _, terminated, truncated, info = env.step(action)
            step_count += 1
            done = terminated or truncated
        print(f"seed {seed}: {'reached' if info['is_success'] else 'missed'} the goal after {step_count} steps")


if __name__ == "__main__":
    tyro.cli(main)
