"""Success, steps and planning time of the named planners, and what each setting of the fast one contributes.

    python tests/benchmarks/planner_ablation.py --tasks pusht --variants fast "no search" --episodes 1000

The task "human" takes Push-T goals from recorded human episodes, and requires --human-demonstrations. Only the first
variant is run at every --action-noise.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from pathlib import Path

import numpy as np
import tyro
from timing import print_row

from imwm_agents import IMWMPolicy
from imwm_agents.evaluation.protocol import EpisodeStart, Protocol, sample_episode_starts
from imwm_agents.evaluation.rollout import run_episodes
from imwm_agents.evaluation.statistics import BinomialEstimate
from imwm_agents.planning.config import PLANNERS
from imwm_agents.planning.recipe import FALLBACK, INTUITION_DOMINANT, TRUSTED_HYBRID
from imwm_agents.utils.parallel import run_jobs
from imwm_envs import TASKS, GoalEnv

STARTS_PER_JOB = 50
HUMAN_GOAL_OFFSET = 25
FAST = PLANNERS["fast"]
RECIPES = {"hybrid": TRUSTED_HYBRID, "dominant": INTUITION_DOMINANT, "fallback": FALLBACK}
VARIANTS = {
    **PLANNERS,
    **{f"paper, {name}": replace(PLANNERS["paper"], recipe=recipe) for name, recipe in RECIPES.items()},
    "no early arrival": replace(FAST, early_arrival=False),
    "no search": replace(FAST, num_iterations=0),
    "longer search": replace(FAST, num_iterations=2 * FAST.num_iterations, num_elites=2 * FAST.num_elites),
    "no proposal": replace(FAST, num_proposals=0, recipe=replace(FAST.recipe, retrieval=True)),
    "one proposal": replace(FAST, num_proposals=1),
    "intuition score": replace(FAST, recipe=replace(FAST.recipe, intuition_weight=1)),
    "no object priority": replace(FAST, object_first=False),
    "no refinement": replace(FAST, refine=False),
    "no history": replace(FAST, use_history=False),
    "no replanning": replace(FAST, use_history=False, replan_every_block=False, subgoals=False),
    "no subgoals": replace(FAST, subgoals=False),
    "half tolerance": replace(FAST, tolerance=FAST.tolerance / 2),
    "no early stop": replace(FAST, tolerance=0),
    "plain noise": replace(FAST, balanced_noise=0, initial_std=0.5),
    "unclipped": replace(FAST, clip_candidates=False),
}


def replay_human_episode(env, first_state, targets):
    """The recording lacks the pusher's velocity, so a replay supplies the states."""
    states = [np.append(first_state, [0, 0])]
    env.reset(options={"state": states[0], "goal_state": states[0]})
    for target in targets[:-1]:
        states.append(env.step((target - states[-1][:2]) / 100)[4]["state"])
    return states


def sample_human_starts(path, first_episode, seeds):
    """Sample unsolved pairs of states that are `HUMAN_GOAL_OFFSET` steps apart."""
    env = GoalEnv("pusht", obs_type="state")
    with np.load(path.expanduser()) as data:
        recorded_states = np.split(data["state"], data["episode_ends"][:-1])[first_episode:]
        recorded_targets = np.split(data["action"], data["episode_ends"][:-1])[first_episode:]
    options = []
    for episode_states, targets in zip(recorded_states, recorded_targets, strict=True):
        states = replay_human_episode(env, episode_states[0], targets)
        for start, goal in zip(states, states[HUMAN_GOAL_OFFSET:], strict=False):
            if not env.simulator.is_goal_reached(start[:5], goal[:5]):
                options.append({"state": start, "goal_state": goal})
    indices = np.random.default_rng(seeds[0]).choice(len(options), len(seeds), replace=False)
    return [EpisodeStart(seed, options[index]) for seed, index in zip(seeds, indices, strict=True)]


def print_outcomes(labels, outcomes):
    step_counts = [outcome.steps for outcome in outcomes if outcome.success]
    coverages = [outcome.best_coverage for outcome in outcomes if outcome.best_coverage is not None]
    print_row(
        *labels,
        BinomialEstimate.from_flags([outcome.success for outcome in outcomes]),
        np.mean(step_counts) if step_counts else "",
        1000 * np.mean([outcome.planning_seconds for outcome in outcomes]),
        np.mean(coverages) if coverages else "",
    )


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    variants: tuple[str, ...] = ("paper", "fast"),
    episodes: int = 200,
    seed: int = 0,
    allow_solved_start: bool = False,
    goal_offset: int | None = 25,
    challenge: str | None = None,
    action_noise: tuple[float, ...] = (0.0,),
    workers: int = -1,
    human_demonstrations: Path | None = None,
    first_human_episode: int = 50,
):
    if unknown_names := sorted(set(variants) - set(VARIANTS)):
        sys.exit(f"Unknown variants {unknown_names}; expected a subset of {list(VARIANTS)}.")
    if "human" in tasks and human_demonstrations is None:
        sys.exit('The task "human" requires --human-demonstrations.')
    seeds = range(seed, seed + episodes)
    print_row("Task", "Variant", "Action noise", "Success", "Steps to success", "ms per episode", "Best coverage")
    for name in tasks:
        task = "pusht" if name == "human" else name
        protocol = Protocol(task, goal_offset, allow_solved_start, challenge=challenge, floors=False)
        if name == "human":
            starts = sample_human_starts(human_demonstrations, first_human_episode, seeds)
        else:
            jobs = [
                partial(sample_episode_starts, protocol, batch)
                for batch in batched(seeds, STARTS_PER_JOB, strict=False)
            ]
            starts = list(chain.from_iterable(run_jobs(jobs, workers)))
        for variant in variants:
            policy = IMWMPolicy.load(task, "cpu", planner=VARIANTS[variant])
            for noise in action_noise if variant == variants[0] else action_noise[:1]:
                outcomes = run_episodes(policy, replace(protocol, action_noise=noise), starts, workers)
                print_outcomes((name, variant, noise), outcomes)


if __name__ == "__main__":
    tyro.cli(main)
