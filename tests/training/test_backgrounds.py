import numpy as np
import pytest
from helpers import TINY_MODEL, TWOROOM

from imwm_agents import IMWMAgent, collect
from imwm_agents.data import open_demonstrations
from imwm_agents.training.backgrounds import (
    MAX_VARYING_FRACTION,
    compute_varying_fraction,
    estimate_episode_backgrounds,
)
from imwm_agents.training.sampler import WindowSampler
from imwm_envs import CameraConfig


def create_sampler(path, task, camera):
    """A sampler over new episodes, and an encoder for them."""
    collect(task, path, 12, camera=camera, workers=1)
    networks = IMWMAgent(TWOROOM, model=TINY_MODEL, device="cpu").policy.networks
    with open_demonstrations(path) as demos:
        sampler = WindowSampler(demos, np.arange(len(demos)), networks.action_normalizer)
        sampler.cache_images()
    return sampler, networks.encoder


@pytest.mark.parametrize("task", ["tworoom", "pusht"])
@pytest.mark.parametrize(
    ("camera", "expected"),
    [(None, False), ("noise", False), (CameraConfig(gain=0.04), True), ("shift", True), ("background-texture", True)],
)
def test_varying_fraction_detects_changes_between_episodes(tmp_path, task, camera, expected):
    fraction = compute_varying_fraction(*create_sampler(tmp_path / "demos.h5", task, camera))
    assert (fraction > MAX_VARYING_FRACTION) == expected


def test_each_frame_gets_its_own_episode_background(tmp_path):
    sampler, encoder = create_sampler(tmp_path / "demos.h5", "tworoom", "background-color")
    sampler.backgrounds = estimate_episode_backgrounds(sampler, encoder)
    frame_indices = sampler.get_window_starts(0)
    is_equal = sampler.get_backgrounds(frame_indices) == sampler.load_images(frame_indices)
    assert is_equal.float().mean(dim=(1, 2, 3)).min() > 0.9
