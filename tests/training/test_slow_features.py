"""Slow features of a scene that turns quickly."""

import pytest
import torch

from imwm_agents.training.slow_features import fit_slow_features, is_fast_moving


def sample_outlines(angle_std):
    """A turning object's angles, and features that are nonlinear in its position, before and after a block."""
    generator = torch.Generator().manual_seed(0)
    angles = 2 * torch.pi * torch.rand(4000, 1, generator=generator)
    next_angles = angles + angle_std * torch.randn(4000, 1, generator=generator)
    multiples = torch.tensor([2, 3])
    features = [2**0.5 * torch.cat([(multiples * a).cos(), (multiples * a).sin()], 1) for a in (angles, next_angles)]
    return angles, *features


@pytest.mark.parametrize(("angle_std", "expected"), [(0.1, False), (0.8, True)])
def test_is_fast_moving_depends_on_change_per_block(angle_std, expected):
    assert is_fast_moving(*sample_outlines(angle_std)[1:]) is expected


def test_fit_slow_features_recovers_position_that_features_hold_nonlinearly():
    angles, features, next_features = sample_outlines(0.8)
    slow_features = fit_slow_features(features, next_features)(features)
    positions = torch.cat([angles.cos(), angles.sin()], dim=1)

    def compute_linear_error(values):
        return (values @ torch.linalg.lstsq(values, positions).solution - positions).square().mean().sqrt()

    assert compute_linear_error(features) > 0.65
    assert compute_linear_error(slow_features) < 0.15
    assert slow_features.var(dim=0).mean().item() == pytest.approx(1, abs=0.01)
