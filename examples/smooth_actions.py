"""Limit how much Two-Room's action changes from one step to the next, with a cost term on the actions."""

from dataclasses import replace

import numpy as np
import torch
import tyro

from imwm_agents import Candidates, CostTerm, IMWMAgent
from imwm_envs import GoalEnv

MAX_CHANGE = 0.5  # per coordinate; actions are from -1 to 1
MARGIN = 0.1  # a penalty is soft, so it starts below the limit


def compute_excess_change(candidates: Candidates) -> torch.Tensor:
    changes = candidates.actions.diff(dim=2, prepend=candidates.previous_action)
    return (changes.abs() - (MAX_CHANGE - MARGIN)).clamp_min(0).sum(dim=(2, 3))


def run_episode(agent: IMWMAgent, env: GoalEnv, seed: int) -> tuple[bool, np.ndarray]:
    """Return the success, and whether each change of the action exceeds the limit."""
    observation, _ = env.reset(seed=seed)
    agent.reset()
    actions = []
    terminated = truncated = False
    while not (terminated or truncated):
        actions.append(agent.predict(observation)[0])
        observation, _, terminated, truncated, _ = env.step(actions[-1])
    return terminated, np.abs(np.diff(actions, axis=0)).max(axis=1) > MAX_CHANGE


def main(episodes: int = 200, seed: int = 0, planner: str = "fast", solver: str = "gradient") -> None:
    env = GoalEnv("tworoom")
    agent = IMWMAgent.load("tworoom", planner=planner)
    # The term couples all steps, which a gradient handles far better than a few random samples.
    terms = (CostTerm(compute_excess_change, weight=1),)
    constrained = replace(agent.policy.planner, cost_terms=terms, solver=solver, num_iterations=20)
    for name, config in (("Without the term", agent.policy.planner), ("With the term", constrained)):
        agent.policy.planner = config
        successes, violations = zip(*(run_episode(agent, env, seed + index) for index in range(episodes)), strict=True)
        flags = np.concatenate(violations)
        print(f"{name}: {flags.sum()} of {len(flags)} changes exceed the limit. Successes: {sum(successes)}")


if __name__ == "__main__":
    tyro.cli(main)
