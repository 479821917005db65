import numpy as np
import pytest
import torch
from torch.testing import assert_close

from imwm_agents.models.contact import ContactModel
from imwm_agents.training.contact import WINDOW_LENGTH, find_object_subspace, fit_effector_region

FEATURE_SIZE = 6


def simulate_windows(seed, contact_fraction):
    """Two object coordinates that move only in runs of contact, and four of an end effector that always moves.

    :return: windows of the rotated coordinates, and the projection onto the object's.
    """
    rng = np.random.default_rng(seed)
    is_in_contact = (rng.uniform(size=(300, 5)) < contact_fraction).repeat(4, axis=1)
    objects = rng.normal(0, 2, (300, 1, 2)) + (rng.normal(0, 0.4, (300, 20, 2)) * is_in_contact[..., None]).cumsum(1)
    effectors = rng.normal(0, 0.4, (300, 20, 4)).cumsum(axis=1)
    rotation = np.linalg.qr(rng.normal(size=(FEATURE_SIZE, FEATURE_SIZE))).Q
    features = np.concatenate([objects, effectors], axis=2) @ rotation + rng.normal(0, 0.005, (300, 20, FEATURE_SIZE))
    windows = torch.tensor(features).unfold(1, WINDOW_LENGTH + 1, 1).flatten(0, 1).mT
    return windows, torch.tensor(rotation[:2].T @ rotation[:2])


@pytest.mark.parametrize("contact_fraction", [0.2, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_find_object_subspace_recovers_object(seed, contact_fraction):
    windows, expected = simulate_windows(seed, contact_fraction)
    assert_close(find_object_subspace(windows)[0], expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_find_object_subspace_without_rest_finds_nothing(seed):
    windows, _ = simulate_windows(seed, contact_fraction=1)
    assert not find_object_subspace(windows)[0].any()


def test_find_object_subspace_of_constant_features_finds_nothing():
    assert not find_object_subspace(torch.ones(100, WINDOW_LENGTH + 1, FEATURE_SIZE).double())[0].any()


def test_fit_effector_region_ignores_weak_directions_outside_object_subspace():
    """The coordinates are two of the object, two of the end effector, and two that the object's subspace missed."""
    stds = torch.tensor([3, 3, 1, 1, 0.3, 0.3])
    features = stds * torch.randn(4000, FEATURE_SIZE, generator=torch.Generator().manual_seed(0))
    model = ContactModel(FEATURE_SIZE)
    fit_effector_region(model, features.double(), (stds == 3).double().diag())
    excesses = model.compute_effector_excess((4 * stds).diag())
    assert (excesses > 0).tolist() == [False, False, True, True, False, False]
