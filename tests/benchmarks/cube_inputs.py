"""Train Cube with the wrist camera and proprioception, and measure its success with full goals and image goals."""

import time
from pathlib import Path

import tyro

from imwm_agents import IMWMAgent, Protocol, TrainingConfig, evaluate
from imwm_agents.data import open_demonstrations
from imwm_envs import GoalEnv

SUBGOAL_STEP_LIMIT = 3000  # goals that are 25 steps away hardly use the subgoal model


def train_agent(demos_path, cameras, steps):
    env = GoalEnv("cube", cameras=cameras, proprio=True)
    has_front_camera = cameras[0] == "front"
    frozen_stages = {"encoder_fraction": 0, "distillation_fraction": 0} if has_front_camera else {}
    training = TrainingConfig(subgoal_step_limit=SUBGOAL_STEP_LIMIT, **frozen_stages)
    with open_demonstrations(demos_path, None if has_front_camera else cameras[0]) as demos:
        agent = IMWMAgent(env, demos, observation_keys=("observation", *cameras[1:], "proprio"), training=training)
        if has_front_camera:  # the same stages would train it again, which takes half an hour
            pretrained = IMWMAgent.load("cube").policy.networks
            for name in ("teacher", "encoder_heads", "encoder"):
                getattr(agent.policy.networks, name).load_state_dict(getattr(pretrained, name).state_dict())
        return agent.learn(steps, log_interval=None)


def main(
    demos: Path,
    agent: Path,
    /,
    cameras: tuple[str, ...] = ("front", "wrist"),
    steps: int = 25_000,
    episodes: int = 500,
    image_goal_episodes: int = 100,
    seed: int = 11_000_000,
    workers: int = -1,
):
    """:param demos: from `imwm collect cube --cameras front wrist --proprio --seed 0`.
    :param agent: where the agent is saved. If the file exists, it is evaluated without training.
    """
    if not agent.exists():
        start_time = time.perf_counter()
        train_agent(demos, cameras, steps).save(agent)
        print(f"Trained in {(time.perf_counter() - start_time) / 60:.1f} minutes")
    policy = IMWMAgent.load(agent, planner="fast")
    for image_goal_only, count in ((False, episodes), (True, image_goal_episodes)):
        if count:
            protocol = Protocol("cube", floors=False, image_goal_only=image_goal_only)
            print(f"{image_goal_only=}: {evaluate(policy, protocol, count, seed=seed, workers=workers).success}")


if __name__ == "__main__":
    tyro.cli(main)
