"""Oracle dynamics."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from imwm_agents import IMWMPolicy, Protocol
from imwm_agents.evaluation.oracle import OracleDynamics, run_oracle_episode
from imwm_agents.evaluation.protocol import EpisodeStart
from imwm_agents.planning.recipe import FALLBACK
from imwm_envs import GoalEnv


@pytest.mark.slow
@torch.no_grad()
def test_oracle_rollout_matches_env_without_mutation(task, small_planner, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # Cube's last candidate then runs on a second thread
    networks = IMWMPolicy.load(task, "cpu", planner=small_planner).networks
    normalizer = networks.action_normalizer
    env = GoalEnv(task)
    control_env = GoalEnv(task)
    for current_env in (env, control_env):
        current_env.reset(seed=3)
        for action in islice(current_env.simulator.demonstrate(np.random.default_rng(0)), 12):
            current_env.step(action)
    candidates = 2 * torch.randn(1, 3, 2, normalizer.block_size, generator=torch.Generator().manual_seed(0))
    predicted = OracleDynamics(networks, env)(torch.zeros(1, 1), candidates)
    for action in (candidates[0, 2].view(10, -1) * normalizer.std + normalizer.mean).clamp(-1, 1).numpy():
        observation, *_, info = env.step(action)
        np.testing.assert_array_equal(info["state"], control_env.step(action)[4]["state"])
    expected = networks.encode(torch.tensor(observation["observation"][None])).latent
    torch.testing.assert_close(predicted[:, 2], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("speeds", "expected"), [([0, 1, 0.9, 0.05], (2, 2)), ([0, 0.24, 1], (2, 0)), ([0, -1], (0, None))]
)
@torch.no_grad()
def test_oracle_counts_and_ranks_goal_reaching_candidates(agent, speeds, expected):
    networks = agent.policy.networks
    env = GoalEnv("tworoom")
    env.reset(options={"state": [50, 50], "goal_state": [50, 80]})
    oracle = OracleDynamics(networks, env)
    actions = networks.action_normalizer.normalize(torch.tensor([[0.0, speed] for speed in speeds]))
    oracle(torch.zeros(1, 1), actions.repeat(1, 25).view(1, -1, 5, 10))
    assert oracle.populations == {0: expected}


@pytest.mark.slow
def test_run_oracle_episode_succeeds_without_learned_dynamics(small_planner):
    policy = IMWMPolicy.load("tworoom", "cpu", planner=replace(small_planner, recipe=FALLBACK))
    for parameter in policy.networks.dynamics.predictor.parameters():
        parameter.data.fill_(torch.nan)
    episodes = [run_oracle_episode(policy, Protocol("tworoom"), EpisodeStart(seed)) for seed in range(5)]
    assert sum(outcome.success for outcome, _ in episodes) >= 4
    assert all(len(replans) == math.ceil(outcome.steps / 25) for outcome, replans in episodes)
    assert policy.rollout is None
