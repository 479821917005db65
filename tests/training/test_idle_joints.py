"""Telling an unused joint from one with small units."""

import numpy as np

from imwm_agents.data import Demonstrations
from imwm_agents.training.idle_joints import compute_min_stds


def test_compute_min_stds_bounds_noise_and_drift_but_not_small_motion():
    rng = np.random.default_rng(0)
    demos = Demonstrations(None, np.zeros((490, 1)), np.full(10, 49), np.zeros(10), stride=1)
    motion = np.sin(np.arange(500) / 5)
    drift = rng.normal(0, 0.01, 10).repeat(50)
    values = np.column_stack([*[20 * motion] * 4, 0.02 * motion, rng.normal(0, 0.01, 500), drift])
    min_stds = compute_min_stds(demos, values).numpy()
    assert not min_stds[:5].any()
    np.testing.assert_allclose(min_stds[5:], 0.25 * 20 * motion.std(), rtol=0.05)
