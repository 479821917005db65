"""The fast planner as a controller. The bounds allow for sampling error; tests/benchmarks/controller.py has rates."""

import numpy as np
import pytest
from controller import GOAL_NOISE_STD, Condition, run_job

pytestmark = pytest.mark.slow
EPISODE_COUNT = 20
MAX_MEAN_STEP_COUNTS = {"tworoom": 11, "reacher": 15, "pusht": 20, "cube": 19}
# Push-T and Cube recover only about half of the time (docs/results.md), so their bounds are lower.
MIN_RETURN_RATES = {"tworoom": 0.6, "reacher": 0.6, "pusht": 0.3, "cube": 0.3}
MIN_FOLLOW_RATES = {"tworoom": 0.75, "reacher": 0.75, "pusht": 0.75, "cube": 0.5}


def measure(task, scenario, **options):
    """Each quantity's values over the episodes in which it is defined."""
    measurements = run_job(task, task, Condition(scenario, "fast", **options), range(EPISODE_COUNT))
    names = {name for measurement in measurements for name in measurement}
    return {name: [measurement[name] for measurement in measurements if name in measurement] for name in names}


def test_fast_planner_arrives_early_and_holds_goal(task):
    values = measure(task, "hold")
    assert np.mean(values["steps to success"]) <= MAX_MEAN_STEP_COUNTS[task]
    assert np.mean(values["held, %"]) >= 75


def test_fast_planner_returns_after_shove(task):
    returned = measure(task, "shove")["returned"]
    assert len(returned) >= 3
    assert np.mean(returned) >= MIN_RETURN_RATES[task]


@pytest.mark.parametrize("has_episode_start", [True, False])
def test_fast_planner_reaches_noisy_goal(task, has_episode_start):
    values = measure(task, "noise", has_episode_start=has_episode_start, goal_noise_std=GOAL_NOISE_STD)
    assert sum(values["success"]) >= EPISODE_COUNT - 3
    assert not any(values["restarts"])


def test_fast_planner_follows_moving_goal(task):
    values = measure(task, "moving", has_episode_start=False)
    assert np.mean(values["success after it stops"]) >= MIN_FOLLOW_RATES[task]
