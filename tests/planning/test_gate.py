import math
import warnings
from dataclasses import astuple
from itertools import batched

import numpy as np
import pytest
import torch
from helpers import make_first_observations
from planning_helpers import compute_first_plans, load_policy
from scipy import stats
from torch import tensor
from torch.testing import assert_close

from imwm_agents import IMWMPolicy, PlannerConfig
from imwm_agents.planning.config import resolve_config
from imwm_agents.planning.gate import (
    Calibration,
    Gate,
    GateScores,
    compute_lag_correlation,
    compute_median_interval,
    compute_score_margin,
    set_gate,
)
from imwm_agents.planning.recipe import FALLBACK, INTUITION_DOMINANT, TRUSTED_HYBRID


def create_gate(*scores):
    return Gate.from_scores(GateScores(*map(tensor, scores)))


def test_score_margin_matches_worked_example():
    # 0, 1, 2, 4, 8, 20: the median is 3, the median absolute deviation 2.5, and the 95th percentile 17.
    assert_close(compute_score_margin(tensor([22.0]), tensor([[0.0, 1, 2, 4, 8, 20]])), tensor([2.0]))


def test_lag_correlation_is_centered_per_coordinate_and_pooled():
    # Centered, (-3, -1, 1, 3) gives 5 over 20, and (1, -1, 1, -1) gives -3 over 4.
    actions = tensor([[[0.0, 101], [2, 99], [4, 101], [6, 99]], [[1, 1]] * 4])
    assert_close(compute_lag_correlation(actions), tensor([2 / 24, 0]))


def test_gate_takes_medians_over_episodes():
    rng = np.random.default_rng(0)
    retrieved, neutral, actions = (rng.normal(size=shape) for shape in (50, (50, 256), (50, 25, 1)))
    gate = create_gate(retrieved, neutral, actions)
    differences = retrieved - np.percentile(neutral, 95, axis=1)
    centered = actions[:, :, 0] - actions.mean(axis=1)
    correlations = np.array([np.correlate(sequence, sequence, "full") for sequence in centered])
    assert gate.r_inv == pytest.approx(np.median(differences / stats.median_abs_deviation(neutral, axis=1)))
    assert gate.r_lag == pytest.approx(np.median(correlations[:, 25] / correlations[:, 24]))
    assert gate.concentration == pytest.approx(differences.mean() / retrieved.std())


@pytest.mark.parametrize("seed", range(6))
def test_gate_ignores_units_and_episode_order(seed):
    rng = np.random.default_rng(seed)
    episode_count, step_count, action_size = rng.integers([3, 3, 1], [41, 26, 6])
    shapes = (episode_count, (episode_count, 256), (episode_count, step_count, action_size))
    scores = [rng.normal(size=shape) for shape in shapes]
    order = rng.permutation(episode_count)
    scale, shift = rng.uniform(1, 9, 2)
    gate = create_gate(*scores)
    transformed = create_gate(*[scale * values[order] + shift for values in scores])
    assert vars(transformed) == pytest.approx(vars(gate), abs=1e-4)
    assert -1 <= gate.r_lag <= 1
    assert create_gate(scores[0] + 1, *scores[1:]).r_inv > gate.r_inv
    assert np.isfinite(astuple(create_gate(*[0 * values for values in scores]))[:3]).all()


@pytest.mark.parametrize(
    ("r_inv", "r_lag", "expected"),
    [(0.051, 0.301, (1, 3, True)), (0.051, 0.3, (1, 0.1, True)), (0.05, 0.9, (0, 1, False))],
)
def test_gate_thresholds_select_recipe(r_inv, r_lag, expected):
    assert astuple(Gate(r_inv, r_lag, 0).recipe)[1:] == expected


@pytest.mark.parametrize("r_inv", [0, 1])
@pytest.mark.parametrize(
    ("concentration", "weights"),
    [(-9, (0, 1)), (0.02285, (0.5, 0.55)), (0.1, (1, 0.1)), (0.24925, (1, 0.1 + 2.9 / (1 + np.exp(-1)))), (9, (1, 3))],
)
def test_continuous_weights_follow_concentration(concentration, weights, r_inv):
    recipe = resolve_config(PlannerConfig(continuous_weights=True), Gate(r_inv, 0, concentration)).recipe
    assert (recipe.intuition_weight, recipe.rollout_weight) == pytest.approx(weights, abs=1e-5)
    assert recipe.retrieval == bool(r_inv)


@pytest.mark.parametrize("count", [6, 7, 20, 50, 51, 1000])
def test_median_interval_matches_scipy(count):
    values = np.random.default_rng(count).normal(size=count)
    assert compute_median_interval(tensor(values)) == tuple(stats.quantile_test(values).confidence_interval(0.95))


@pytest.mark.parametrize("count", [1, 5])
def test_median_interval_of_few_values_is_unbounded(count):
    assert compute_median_interval(torch.arange(float(count))) == (-math.inf, math.inf)


@pytest.mark.parametrize(
    ("r_inv_interval", "r_lag_interval", "expected"),
    [((0.1, 2), (0.4, 0.9), True), ((0, 2), (0.4, 0.9), False), ((0.1, 2), (0.2, 0.9), False), ((-2, 0), (0, 1), True)],
)
def test_calibration_is_conclusive_if_intervals_select_one_recipe(r_inv_interval, r_lag_interval, expected):
    assert Calibration(50, r_inv_interval, r_lag_interval).is_conclusive == expected


@pytest.mark.slow
def test_calibrate_on_pusht_episodes_never_installs_fallback():
    policy = load_policy(task="pusht")
    paper_recipes = []
    for seeds in (*batched(range(500), 50, strict=True), *batched(range(300), 10, strict=True)):
        observation = make_first_observations("pusht", seeds)
        paper_recipes.append(policy.measure_gate(observation).recipe)
        with warnings.catch_warnings(action="ignore"):
            assert policy.calibrate(observation).recipe == policy.gate.recipe == TRUSTED_HYBRID
    assert FALLBACK in paper_recipes  # the medians alone would have


def test_calibrate_conclusive_batch_replaces_wrong_gate():
    policy = load_policy()
    observation = make_first_observations("tworoom", range(50))
    expected = compute_first_plans(policy, observation)
    set_gate(policy.networks, Gate(-1, 0, 0))
    assert not compute_first_plans(policy, observation).equal(expected)
    gate = policy.calibrate(observation)
    assert gate == policy.gate == policy.measure_gate(observation)
    assert gate.recipe == INTUITION_DOMINANT
    assert gate.calibration.episode_count == 50
    assert gate.calibration.r_inv_interval[0] < gate.r_inv < gate.calibration.r_inv_interval[1]
    assert compute_first_plans(policy, observation).equal(expected)


def test_calibrate_inconclusive_batch_warns_and_preserves_gate():
    policy = load_policy()
    stored_gate = policy.gate
    with pytest.warns(UserWarning, match="95% intervals, 4 episodes"):
        gate = policy.calibrate(make_first_observations("tworoom", range(4)))
    assert gate == policy.gate == stored_gate


def test_calibrate_before_training_raises(agent):
    policy = IMWMPolicy(agent.observation_space, agent.action_space)
    with pytest.raises(RuntimeError, match=r"learn\(\)"):
        policy.calibrate(make_first_observations("tworoom", [0]))
