import numpy as np
import pytest
import torch
from helpers import make_first_observations
from planning_helpers import compute_first_plans, create_policy, load_policy
from scipy import stats
from torch import tensor
from torch.testing import assert_close

from imwm_agents.planning.cost import CostModel, CostTerms, compute_hybrid_cost, z_score
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.recipe import FALLBACK, TRUSTED_HYBRID

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def prepare_costs(policy, task="tworoom", candidate_count=300):
    """The policy's cost model, a batch of two episodes, and standard normal candidates."""
    planner = Planner(policy.networks, policy.planner)
    observation = make_first_observations(task, range(2))
    frames, goals = (tensor(observation[key], device=policy.device) for key in ("observation", "desired_goal"))
    batch = planner.encode_start(frames, goals)
    candidates = torch.randn(2, candidate_count, 5, 10, generator=torch.Generator().manual_seed(0))
    return planner.cost_model, batch, candidates.to(policy.device)


@torch.no_grad()
def compute_errors(policy, task="tworoom"):
    cost_model, batch, candidates = prepare_costs(policy, task)
    return cost_model.compute_terms(batch, candidates, batch.deadline).error.cpu()


def test_z_score_uses_population_std_per_environment():
    values = tensor([[1.0, 3.0], [10.0, 0.0], [4.0, 4.0]])
    assert_close(z_score(values), tensor([[-1.0, 1.0], [1.0, -1.0], [0.0, 0.0]]))


def test_goal_error_is_mean_square(agent):
    errors = agent.policy.networks.compute_goal_error(tensor([[[1.0, 2.0], [4.0, 6.0]]]), tensor([[1.0, 2.0]]))
    assert errors.tolist() == [[0, 12.5]]


def test_hybrid_cost_matches_scipy_z_scores():
    score = np.array([[2.0, -1.0, 0.5, 7.0]])
    error = np.array([[0.1, 0.4, 0.2, 0.9]])
    actual = compute_hybrid_cost(CostTerms(tensor(error), tensor(score), penalty=0), TRUSTED_HYBRID)
    np.testing.assert_allclose(actual, stats.zscore(-score, axis=1) + 3 * stats.zscore(error, axis=1), atol=1e-6)


def test_hybrid_cost_without_z_scores_uses_log_error():
    terms = CostTerms(error=tensor([[1.0, np.e]]), score=tensor([[2.0, 0.0]]), penalty=0)
    assert_close(compute_hybrid_cost(terms, TRUSTED_HYBRID, z_scored=False), tensor([[-2.0, 3.0]]), atol=1e-4, rtol=0)


def test_hybrid_cost_fallback_ranks_by_error():
    terms = CostTerms(error=tensor([[3.0, 1.0, 2.0]]), score=tensor([[9.0, 0.0, 5.0]]), penalty=0)
    assert compute_hybrid_cost(terms, FALLBACK).argsort().tolist() == [[1, 2, 0]]


@pytest.mark.parametrize("world_model", ["compact", "lewm"])
@torch.no_grad()
def test_compute_terms_with_mixed_arrivals_equals_terms_of_truncated_candidates(world_model):
    policy = create_policy(world_model, "paper")
    _, batch, candidates = prepare_costs(policy, candidate_count=6)
    cost_model = CostModel(policy.networks, TRUSTED_HYBRID)
    arrivals = [2, 5]
    actual = CostModel(policy.networks, TRUSTED_HYBRID, has_mixed_arrivals=True).compute_terms(
        batch, candidates, tensor(arrivals)
    )
    for index, arrival in enumerate(arrivals):
        expected = cost_model.compute_terms(batch, candidates[:, :, :arrival], tensor([arrival] * 2))
        assert_close(torch.stack(actual)[:, index], torch.stack(expected)[:, index])


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_changes_errors_and_preserves_elites(device):
    exact, rounded = (
        compute_errors(load_policy("paper", "pusht", device, bfloat16=flag), "pusht") for flag in (False, True)
    )
    assert 1e-4 < (rounded / exact - 1).abs().mean() < 0.05  # float32's rounding alone would be below the lower bound
    for exact_order, rounded_order in zip(exact.argsort().tolist(), rounded.argsort().tolist(), strict=True):
        assert len(set(exact_order[:30]) & set(rounded_order[:30])) >= 27


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_gives_similar_first_iteration(device):
    observation = make_first_observations("pusht", range(2))
    options = {"num_samples": 300, "num_elites": 30, "num_iterations": 1}
    exact, rounded = (
        compute_first_plans(load_policy("paper", "pusht", device, bfloat16=flag, **options), observation)
        for flag in (False, True)
    )
    assert (exact - rounded).abs().mean() < 0.04  # another 30 elites would differ by 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("world_model", ["compact", "lewm"])
def test_goal_errors_on_gpu_match_cpu(world_model):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = compute_errors(create_policy(world_model, "paper", device="cuda"))
    assert_close(actual, compute_errors(create_policy(world_model, "paper")), atol=1e-3, rtol=1e-2)
