import numpy as np
import pytest
import torch

from imwm_agents.data import Demonstrations, open_demonstrations
from imwm_agents.data.resampling import resample_to_blocks
from imwm_agents.models.action_normalizer import ActionNormalizer
from imwm_agents.training.sampler import WindowSampler


@pytest.fixture
def samplers():
    """The training and validation samplers of four episodes, whose frames and actions hold their own indices."""
    frames = np.arange(14, dtype=np.uint8).repeat(3).reshape(14, 1, 1, 3)
    demos = Demonstrations(frames, np.arange(20.0)[:, None], np.array([6, 4, 2, 8]), np.array([0, 0.2, 0, 0]), stride=2)
    normalizer = ActionNormalizer(torch.tensor([[0.0], [4.0]]), block_length=2)  # mean 2, std 2
    return [WindowSampler(demos, indices, normalizer) for indices in demos.split_episodes()]


def test_sampler_windows_respect_episodes_and_noise(samplers):
    training, _ = samplers
    assert training.get_window_starts(2).tolist() == [0, 1, 4]
    assert training.get_window_starts(2, noise_free=True).tolist() == [0, 1]
    assert sorted(training.sample_window_starts(3, 2).tolist()) == [0, 1, 4]
    assert training.has_history.tolist() == [False, True, True, True, False, True, True]
    assert (training.get_action_chunks(torch.tensor([4]), 2) * 2 + 2).tolist() == [[[6, 7], [8, 9]]]


@pytest.mark.parametrize("is_cached", [False, True])
def test_sampler_of_later_episodes_reads_their_frames(samplers, is_cached):
    _, validation = samplers
    if is_cached:
        validation.cache_images()
    starts = validation.get_window_starts(4)
    assert validation.load_images(torch.cat([starts, starts + 4]))[:, 0, 0, 0].tolist() == [9, 13]
    assert (validation.get_action_chunks(starts, 4).flatten() * 2 + 2).tolist() == list(range(12, 20))


def test_sample_window_starts_order_is_random(samplers):
    training, _ = samplers
    training.set_seed(0)
    assert {training.sample_window_starts(3, 2)[0].item() for _ in range(30)} == {0, 1, 4}


def test_sample_weighted_follows_probabilities(samplers):
    training, _ = samplers
    training.set_seed(0)
    indices = training.sample_weighted(10_000, torch.tensor([0.0, 0.7, 0.0, 0.3]))
    assert (indices.bincount() / 10_000).tolist() == pytest.approx([0, 0.7, 0, 0.3], rel=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_window_holds_actions_between_its_frames_and_stays_in_its_episode(seed):
    rng = np.random.default_rng(seed)
    block_length = int(rng.integers(1, 6))
    horizon = int(rng.integers(1, 5))
    lengths = [30, *rng.integers(1, 40, 12), 30, 30]
    # Each frame and each action holds its episode index and its step.
    labels = [np.stack([np.full(length + 1, index), np.arange(length + 1)], 1) for index, length in enumerate(lengths)]
    frames = [np.tile(np.pad(label, ((0, 0), (0, 1)))[:, None, None], (1, 8, 8, 1)).astype("u1") for label in labels]
    normalizer = ActionNormalizer(torch.tensor([[-1.0, -1.0], [1.0, 1.0]]), block_length)
    with (
        open_demonstrations((frames, [label[:-1] for label in labels])) as demos,
        resample_to_blocks(demos, block_length, lambda key, images: images) as resampled,
    ):
        sampler = WindowSampler(resampled, resampled.split_episodes()[0], normalizer)
        sampler.set_seed(seed)
        starts = sampler.get_window_starts(horizon)
        first, last, future = (
            sampler.load_images(indices)[:, 0, 0, :2].float()
            for indices in (starts, starts + horizon, sampler.sample_future_indices(starts))
        )
    step_count = block_length * horizon
    offsets = torch.stack([torch.zeros(step_count + 1), torch.arange(step_count + 1)], dim=1)
    assert sampler.get_action_chunks(starts, horizon).view(len(starts), -1, 2).equal(first[:, None] + offsets[:-1])
    assert last.equal(first + offsets[-1])
    assert future[:, 0].equal(first[:, 0])
    assert (future[:, 1] >= first[:, 1]).all()
    assert len(starts) == sum(max(length + 1 - step_count, 0) for length in lengths[:-2])
