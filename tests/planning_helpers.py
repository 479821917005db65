"""Policies and episodes for the tests of the planner, its backends and the policy."""

from dataclasses import replace

import numpy as np
import torch
from helpers import make_first_observations

from imwm_agents import IMWMPolicy, PlannerConfig
from imwm_agents.models import LeWMConfig
from imwm_agents.planning.config import PLANNERS
from imwm_envs import GoalEnv

# The search is short, because each iteration amplifies rounding differences between backends and batch sizes.
TEST_PLANNERS = {
    "paper": PlannerConfig(num_samples=40, num_iterations=2, num_elites=8, compiled=False),
    "fast": replace(PLANNERS["fast"], compiled=False),
}
START_STATE = [30, 200]  # Two-Room's
NEAR_GOAL_STATE = [60, 200]
FAR_GOAL_STATE = [200, 200]  # behind the wall, and beyond the horizon


def load_policy(planner="paper", task="tworoom", device="cpu", **changes):
    return IMWMPolicy.load(task, device, planner=replace(TEST_PLANNERS[planner], **changes))


@torch.no_grad()
def create_lewm_policy(planner="paper", device="cpu", **changes):
    """Two-Room's pretrained agent around a small random LeWM, of which no layer is the identity that it starts as."""
    pretrained = load_policy()
    config = replace(TEST_PLANNERS[planner], **changes)
    policy = IMWMPolicy(
        pretrained.observation_space,
        pretrained.action_space,
        pretrained.networks.config,
        config,
        world_model=LeWMConfig.small(),
    )
    policy.load_state_dict(pretrained.state_dict(), strict=False)
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.networks.lewm.parameters():
        parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.05)
    policy.networks.dynamics.fit_scale(torch.tensor(make_first_observations("tworoom", range(8))["observation"]))
    return policy.to(device)


def create_policy(world_model, planner, **options):
    return create_lewm_policy(planner, **options) if world_model == "lewm" else load_policy(planner, **options)


def make_tworoom_observation(goal_state):
    return GoalEnv("tworoom").reset(options={"state": START_STATE, "goal_state": goal_state})[0]


def compute_first_plans(policy, observation):
    """The normalized first plans (B, H, A) of a batch."""
    return policy.predict(observation, None, np.ones(len(observation["observation"]), bool))[1].plan.cpu()


def run_stateless_episode(policy, seed, step_count=30, task="tworoom"):
    """The observations and the actions of `predict(observation)` in one episode, continued past its end."""
    env = GoalEnv(task)
    observations = [env.reset(seed=seed)[0]]
    actions = []
    for _ in range(step_count):
        actions.append(policy.predict(observations[-1])[0])
        observations.append(env.step(actions[-1])[0])
    return observations[:-1], np.array(actions)
