"""Chroma keying."""

import numpy as np
import pytest

from imwm_envs import GoalEnv
from imwm_envs.camera.backdrop import compute_backdrop_coverage, find_key_colors


def compute_coverage(frame):
    return compute_backdrop_coverage(frame.astype(np.float32), find_key_colors(frame), len(frame) / 64)[..., 0]


def test_backdrop_coverage_of_soft_edge_matches_opacity():
    radius = np.hypot(*(np.indices((64, 64)) - 32))
    opacity = ((8 - radius) / 3).clip(0, 1)[..., None]
    frame = (255 * (1 - opacity) + opacity * [255, 0, 0]).round().astype(np.uint8)
    np.testing.assert_allclose(compute_coverage(frame), 1 - opacity[..., 0], atol=0.04)


@pytest.mark.slow
def test_backdrop_coverage_separates_objects_on_builtin_tasks(task):
    frame = GoalEnv(task).reset(seed=0)[0]["observation"]
    distance = np.abs(frame - np.median(frame, axis=(0, 1))).max(axis=2)
    coverage = compute_coverage(frame)
    assert coverage[distance < 16].mean() > 0.98  # includes both tones of Cube's floor
    assert coverage[distance > 100].mean() < 0.2
