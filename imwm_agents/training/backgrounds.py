"""The demonstrations' static scene: one image, or one per episode if their camera or scene varies."""

import torch
from torch import Tensor

from imwm_agents.models.encoders.base import GridEncoder
from imwm_agents.models.encoders.keypoint import estimate_background
from imwm_agents.training.sampler import ENCODING_BATCH_SIZE, WindowSampler

BACKGROUND_FRAME_COUNT = 1000
EPISODE_FRAME_COUNT = 15
COMPARED_EPISODE_COUNT = 64
COMPARED_FRAME_COUNT = 255
MAX_RESTING_FRACTION = 0.25  # of the episodes, in which an object may rest on one pixel
MAX_OBJECT_AREA = 0.3  # as a fraction of the image
MIN_DIFFERENCE = 4  # intensity levels
MAX_VARYING_FRACTION = 0.02  # for a static scene


def estimate_shared_background(sampler: WindowSampler, encoder: GridEncoder) -> Tensor:
    """The median of frames from all episodes, at the encoder's working size."""
    index_batches = sampler.sample_window_starts(BACKGROUND_FRAME_COUNT, 0).split(ENCODING_BATCH_SIZE)
    return estimate_background(
        torch.cat([encoder.resize_images(sampler.load_images(indices)) for indices in index_batches])
    )


def estimate_episode_backgrounds(sampler: WindowSampler, encoder: GridEncoder) -> Tensor:
    """Each episode's median frame. It includes an object that rests for most of the episode."""
    backgrounds = torch.empty(sampler.episode_count, *encoder.working_shape, dtype=torch.uint8, device=sampler.device)
    for episode_index in range(sampler.episode_count):
        backgrounds[episode_index] = estimate_background(_load_episode_frames(sampler, encoder, episode_index))
    return backgrounds


def compute_varying_fraction(sampler: WindowSampler, encoder: GridEncoder) -> float:
    """The fraction of pixels that differ in many episodes or, if larger, that of episodes with many such pixels."""
    count = min(COMPARED_EPISODE_COUNT, sampler.episode_count)
    episode_indices = torch.linspace(0, sampler.episode_count - 1, count).long().tolist()
    frames = torch.stack([_load_episode_frames(sampler, encoder, index).cpu() for index in episode_indices]).float()
    medians = frames.median(dim=1).values
    within = (frames - medians[:, None]).abs().mean(dim=(0, 1))
    is_different = ((medians - medians.median(dim=0).values).abs() > MIN_DIFFERENCE + 3 * within).any(dim=3).float()
    # Neither measure counts an object that merely rests somewhere else in each episode.
    pixel_fraction = (is_different.mean(dim=0) > MAX_RESTING_FRACTION).float().mean()
    episode_fraction = (is_different.mean(dim=(1, 2)) > MAX_OBJECT_AREA).float().mean()
    return max(pixel_fraction.item(), episode_fraction.item())


def has_static_background(sampler: WindowSampler, encoder: GridEncoder) -> bool:
    """Whether the first camera stands still: most pixels of a typical frame equal the median of all frames."""
    frames = encoder.resize_images(sampler.load_images(sampler.sample_window_starts(COMPARED_FRAME_COUNT, 0))).cpu()
    is_different = ((frames.float() - estimate_background(frames)).abs() > MIN_DIFFERENCE).any(dim=3)
    return is_different.float().mean(dim=(1, 2)).median().item() <= MAX_OBJECT_AREA


def compute_dominant_colors(images: Tensor) -> Tensor:
    """(B, 1, 1, channels): the median of each channel of images (B, height, width, channels)."""
    values = images[:, 1::4, 1::4].flatten(1, 2).sort(dim=1).values  # CUDA's median is not deterministic
    return values[:, values.shape[1] // 2, None, None]


def _load_episode_frames(sampler: WindowSampler, encoder: GridEncoder, episode_index: int) -> Tensor:
    return encoder.resize_images(sampler.load_images(sampler.get_episode_frames(episode_index, EPISODE_FRAME_COUNT)))
