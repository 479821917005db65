import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TWOROOM

from imwm_agents import IMWMPolicy, PlannerConfig
from imwm_agents.planning.arrival import compress_time
from imwm_agents.planning.config import PLANNERS
from imwm_agents.planning.state import Mode


def create_policy(**changes):
    return IMWMPolicy.load("tworoom", "cpu", planner=PlannerConfig(**vars(PLANNERS["fast"]) | changes))


def test_compress_time_resamples_positions_velocities_and_forces():
    actions = torch.tensor([1.0, 3, 5, 7, 99, 99]).view(1, 6, 1)  # only the first four belong to the plan
    positions, velocities, forces = compress_time(actions, torch.tensor([4]), torch.tensor([2, 4]))
    assert positions.squeeze().tolist() == [[2, 6, 7, 7, 7, 7], [1, 3, 5, 7, 7, 7]]
    assert velocities.squeeze().tolist() == [[4, 12, 0, 0, 0, 0], [1, 3, 5, 7, 0, 0]]
    assert forces.squeeze().tolist() == [[8, 24, 0, 0, 0, 0], [1, 3, 5, 7, 0, 0]]


@pytest.mark.parametrize("duration", [3, 5, 8, 13])
def test_compress_time_preserves_displacement(duration):
    actions = torch.randn(2, 15, 3, generator=torch.Generator().manual_seed(0))
    _, velocities, _ = compress_time(actions, torch.tensor([15, 10]), torch.tensor([duration]))
    expected = torch.stack([actions[0].sum(dim=0), actions[1, :10].sum(dim=0)])
    torch.testing.assert_close(velocities[:, 0].sum(dim=1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("early_arrival", "arrivals"), [(True, {1, 2}), (False, {5})])
def test_early_arrival_shortens_plan_to_near_goal(early_arrival, arrivals):
    observation, _ = gym.make(TWOROOM).reset(options={"state": [50, 150], "goal_state": [70, 150]})
    _, state = create_policy(early_arrival=early_arrival, compiled=False).predict(observation)
    assert int(state.arrival) in arrivals


def test_hold_at_goal_uses_constant_small_actions():
    observation, _ = gym.make(TWOROOM).reset(options={"state": [50, 150], "goal_state": [50, 150]})
    policy = create_policy(compiled=False)
    actions, states = zip(*(policy.predict(observation) for _ in range(5)), strict=True)
    assert int(states[-1].mode) == Mode.HOLD
    assert np.ptp(actions, axis=0).max() == 0
    assert np.abs(actions).max() < 0.05


def test_failed_plan_restarts_with_full_horizon():
    env = gym.make(TWOROOM)
    policy = create_policy(compiled=False)
    observation, _ = env.reset(options={"state": [50, 130], "goal_state": [50, 190]})
    for _ in range(5):
        _, state = policy.predict(observation)
    assert 1 < int(state.arrival) < 5
    displaced_observation, _ = env.reset(options={"state": [50, 100], "goal_state": [50, 190]})
    _, state = policy.predict(displaced_observation, state, [False])
    assert (int(state.mode), int(state.arrival)) == (Mode.RECOVERY, 5)
