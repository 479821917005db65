"""Times each feature at a usual size and at ten times that, from Python and from the command line.

    python tests/benchmarks/feature_scaling.py

Run it on an idle machine. A ratio above 10 means that a feature scales worse than its input.
"""

import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import tyro
from lerobot_writer import write_lerobot
from timing import make_observations, measure_milliseconds, print_row

from imwm_agents import CostTerm, IMWMAgent, Protocol, collect, evaluate, validate
from imwm_agents.data import open_demonstrations
from imwm_agents.data.resampling import resample_to_blocks
from imwm_agents.planning.config import PLANNERS, SOLVER_NAMES
from imwm_envs import GoalEnv

SEED = 9_000_000
TASK = "pusht"
FACTOR = 10
COMMAND_TIMEOUT = 600  # seconds


def load_agent(planner="fast", **settings):
    return IMWMAgent.load(TASK, device="cpu", planner=replace(PLANNERS[planner], **settings))


@cache
def collect_demonstrations():
    collect(TASK, "demos.h5", 60, seed=SEED, workers=1)
    return "demos.h5"


def prepare_plans(batch_size, **settings):
    observations = make_observations(GoalEnv(TASK), range(SEED, SEED + batch_size))
    return partial(load_agent(**settings).compute_plan, observations)


def prepare_solver(solver, sample_count):
    return prepare_plans(1, planner="paper", solver=solver, num_samples=sample_count)


def prepare_cost_terms(batch_size):
    term = CostTerm(lambda candidates: (candidates.actions.abs() - 0.3).clamp_min(0).sum(dim=(2, 3)))
    return prepare_plans(batch_size, cost_terms=[term])


def prepare_large_images(side):
    observation = GoalEnv(TASK).reset(seed=SEED)[0]
    enlarged = {key: image.repeat(side // 64, 0).repeat(side // 64, 1) for key, image in observation.items()}
    return partial(load_agent().compute_plan, enlarged)


def prepare_evaluation(episode_count, **settings):
    return partial(evaluate, load_agent(), Protocol(TASK, **settings), episode_count, seed=SEED, workers=1)


def prepare_validation(window_count):
    return partial(validate, load_agent(), collect_demonstrations(), windows=window_count)


def prepare_lerobot(episode_count):
    with open_demonstrations(collect_demonstrations()) as demos:
        frames = demos.frames[:100]
    episode = {"observation.images.top": frames, "action": np.random.default_rng(SEED).normal(size=(100, 2))}
    directory = write_lerobot(f"lerobot-{episode_count}", [episode] * episode_count)

    def read_dataset():
        with open_demonstrations(directory) as demos, resample_to_blocks(demos, 5, lambda key, frames: frames):
            pass

    return read_dataset


def prepare_command(template, size):
    arguments = template.format(task=TASK, seed=SEED, demos=collect_demonstrations(), size=size).split()
    command = [sys.executable, "-c", "from imwm_agents.cli import main; main()", *arguments]
    return partial(subprocess.run, command, check=True, capture_output=True, timeout=COMMAND_TIMEOUT)


# Each feature's function from a size to the call that is timed, and its usual size.
FEATURES = {
    "compute_plan, environments": (prepare_plans, 5),
    "cost terms, environments": (prepare_cost_terms, 5),
    "compute_plan, pixels per side": (prepare_large_images, 192),
    **{f"{solver}, samples": (partial(prepare_solver, solver), 300) for solver in SOLVER_NAMES},
    "evaluate, episodes": (prepare_evaluation, 10),
    "evaluate with all camera changes, episodes": (partial(prepare_evaluation, camera="all"), 5),
    "evaluate with the strict rule, episodes": (partial(prepare_evaluation, success_rule="strict"), 10),
    "validate, windows": (prepare_validation, 50),
    "reading LeRobot, episodes": (prepare_lerobot, 10),
    "imwm collect, episodes": (partial(prepare_command, "collect {task} --episodes {size}"), 50),
    "imwm evaluate, episodes": (
        partial(prepare_command, "evaluate {task} --planner fast --seed {seed} --episodes {size}"),
        20,
    ),
    "imwm validate, windows": (partial(prepare_command, "validate {task} --demos {demos} --windows {size}"), 50),
}


def main(features: tuple[str, ...] = ("",)):
    """:param features: only those whose names contain one of these."""
    names = dict.fromkeys(name for name, part in product(FEATURES, features) if part in name)
    print_row("Feature", "Size", "ms", f"ms at {FACTOR} times the size", "Ratio")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in names:
            prepare, size = FEATURES[name]
            small, large = (measure_milliseconds(prepare(count)) for count in (size, FACTOR * size))
            print_row(name, size, small, large, large / small)


if __name__ == "__main__":
    tyro.cli(main)
