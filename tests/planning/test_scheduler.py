import numpy as np
import pytest
import torch
from helpers import make_first_observations
from planning_helpers import compute_first_plans, load_policy

from imwm_agents.planning import scheduler


@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_replan_out_of_memory_retries_with_smaller_batches(planner):
    observation = make_first_observations("pusht", range(7))
    policy = load_policy(planner, "pusht")
    world_model = policy.networks.world_model
    batch_size_limit = 7
    failed_batch_sizes = []

    def rollout_with_memory_limit(latent, candidates, history):
        if len(latent) > batch_size_limit:
            failed_batch_sizes.append(len(latent))
            raise torch.OutOfMemoryError
        return world_model.rollout(latent, candidates, history)

    policy.rollout = rollout_with_memory_limit
    expected = [policy.predict(observation)[0] for _ in range(6)]
    policy.reset()
    batch_size_limit = 2
    np.testing.assert_allclose([policy.predict(observation)[0] for _ in range(6)], expected, atol=1e-3)
    assert failed_batch_sizes == [7, 3]
    policy.reset()
    batch_size_limit = 0
    with pytest.raises(torch.OutOfMemoryError):
        policy.predict(observation)


def test_replan_is_independent_of_order_and_batch_size(monkeypatch):
    observation = make_first_observations("tworoom", range(5))
    expected = compute_first_plans(load_policy(), observation)
    monkeypatch.setattr(scheduler, "CPU_CANDIDATE_COUNT", 80)  # two environments at a time
    reversed_observation = {key: images[::-1] for key, images in observation.items()}
    torch.testing.assert_close(
        compute_first_plans(load_policy(), reversed_observation).flip(0), expected, atol=1e-4, rtol=0
    )


def test_replan_with_nan_plan_raises():
    policy = load_policy()
    policy.networks.bank.chunks.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="NaN"):
        policy.predict(make_first_observations("tworoom", [0]))


def test_state_of_another_planner_continues_until_next_block():
    observation = make_first_observations("tworoom", [0])
    policy = load_policy("paper")
    state = None
    for _ in range(12):
        _, state = policy.predict(observation, state)
    policy = load_policy("fast")
    action_indices = []
    for _ in range(4):
        _, state = policy.predict(observation, state)
        action_indices += state.action_index.tolist()
    assert action_indices == [13, 14, 0, 1]
