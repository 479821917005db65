"""The pretrained agents in stable-worldmodel's `World.evaluate`, beside imwm's own evaluator on the same starts.

    python tests/benchmarks/stable_worldmodel_world.py --episodes 200

The images, the physics, the success rule and the episode loop are stable-worldmodel's. Its released datasets are not
used: the starts and goals are imwm's, 25 demonstration steps apart.
"""

import warnings
from itertools import batched

import numpy as np
import torch
import tyro
from stable_worldmodel_reference import ENV_ARGUMENTS, Environment
from timing import print_row

from imwm_agents import IMWMAgent, Protocol, evaluate
from imwm_agents.evaluation.protocol import sample_episode_starts
from imwm_agents.evaluation.statistics import BinomialEstimate
from imwm_agents.integrations import StableWorldModelPolicy
from imwm_envs.goal_env import DEFAULT_OFFSET

ENV_COUNT = 25
STATE_SETTERS = [
    {"method": "_set_state", "args": {"state": {"value": "state"}}},
    {"method": "_set_goal_state", "args": {"goal_state": {"value": "goal_state"}}},
]


class StartGoalDataset:
    """What `World.evaluate` reads of a dataset. Each episode has two frames: its start and its goal."""

    column_names = ("pixels", "state")

    def __init__(self, task, starts):
        self._env = Environment(task)
        self._starts = starts

    def load_chunk(self, episode_indices, *_):
        return [self._load_episode(self._starts[index].options) for index in episode_indices]

    def _load_episode(self, options):
        states = np.stack([options["state"], options["goal_state"]])
        images = []
        for state in states:
            self._env.reset(state)
            images.append(self._env.render())
        return {"pixels": torch.tensor(np.stack(images)).permute(0, 3, 1, 2), "state": states}


def run_world(agent, task, starts):
    """Each start's success in `World.evaluate`."""
    import stable_worldmodel

    successes = []
    for batch in batched(starts, ENV_COUNT, strict=False):
        world = stable_worldmodel.World(ENV_ARGUMENTS[task]["id"], len(batch), image_shape=(224, 224))
        world.set_policy(StableWorldModelPolicy(agent))
        metrics = world.evaluate(
            dataset=StartGoalDataset(task, batch),
            episodes_idx=list(range(len(batch))),
            start_steps=[0] * len(batch),
            goal_offset=1,
            eval_budget=2 * DEFAULT_OFFSET,
            callables=STATE_SETTERS,
        )
        successes += metrics["episode_successes"].tolist()
        world.close()
    return successes


def main(
    tasks: tuple[str, ...] = ("tworoom", "pusht"),
    planners: tuple[str, ...] = ("fast", "paper"),
    episodes: int = 200,
    seed: int = 0,
):
    warnings.simplefilter("ignore")  # stable-worldmodel's
    print_row("Task", "Planner", "World.evaluate", "imwm.evaluate")
    for task in tasks:
        protocol = Protocol(task, floors=False)
        starts = sample_episode_starts(protocol, range(seed, seed + episodes))
        for planner in planners:
            agent = IMWMAgent.load(task, device="cpu", planner=planner)
            world_rate = BinomialEstimate.from_flags(run_world(agent, task, starts))
            print_row(task, planner, world_rate, evaluate(agent, protocol, starts, workers=1).success)


if __name__ == "__main__":
    tyro.cli(main)
