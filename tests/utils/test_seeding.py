"""`fork_global_rng`."""

import random

import numpy as np
import torch

from imwm_agents.utils.seeding import fork_global_rng


def sample_global_generators():
    return np.array([random.random(), np.random.uniform(), torch.rand(()).item()])  # noqa: NPY002


def sample_with_seed(seed):
    with fork_global_rng(seed):
        return sample_global_generators()


def test_fork_global_rng_seeds_every_generator():
    assert (sample_with_seed(2**40) == sample_with_seed(np.int64(2**40))).all()
    assert (sample_with_seed(1) != sample_with_seed(2)).all()


def test_fork_global_rng_restores_every_generator():
    with fork_global_rng(0):
        sample_with_seed(1)
        actual = sample_global_generators()
    assert (actual == sample_with_seed(0)).all()
