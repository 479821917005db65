"""The held-out windows of a dataset, as observations that an agent accepts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from imwm_agents.data import Demonstrations
from imwm_agents.data.episode_ids import match_episode_ids
from imwm_agents.data.resampling import read_observations
from imwm_agents.observations import describe_shape_mismatch, ensure_channel_axis, is_resizable, resize_images
from imwm_agents.policy import IMWMPolicy
from imwm_envs.spaces import FRAME_KEY

WINDOWS_PER_BATCH = 16


class Windows(NamedTuple):
    """Segments of one plan's length, in the dataset's order. Each starts at least one block into its episode."""

    episode_indices: np.ndarray
    block_indices: np.ndarray
    """The blocks of the episode before each window."""
    actions: np.ndarray
    """(windows, 1 + steps, action size): the action before the window, then the window's own."""


def validate_compatibility(policy: IMWMPolicy, demos: Demonstrations) -> None:
    """Raise `ValueError` unless `demos`, which have the agent's inputs, are of the agent's task and sizes."""
    networks = policy.networks
    policy.validate_task("demonstrations", demos.task, visuals=None)
    policy.metadata.validate_cameras("demonstrations", demos.task, demos.cameras)
    action_size = networks.action_normalizer.action_size
    if demos.actions.shape[1] != action_size:
        raise ValueError(f"demos must have actions of size {action_size}, the agent's, got {demos.actions.shape[1]}.")
    if networks.config.block_length % demos.stride:
        raise ValueError(
            f"demos must have a stride that divides block_length={networks.config.block_length}, got {demos.stride}."
        )
    for key, shape in _get_shapes(policy).items():
        actual_shape = tuple(demos.columns[key].shape[1:])
        if len(shape) == 1 and actual_shape != shape:
            raise ValueError(f"demos must have {key!r} of shape {shape}, the agent's, got {actual_shape}.")
        if len(shape) > 1 and not is_resizable(actual_shape, ensure_channel_axis(shape)):
            raise ValueError(describe_shape_mismatch(f"{key!r} in demos", actual_shape, shape))


def select_windows(policy: IMWMPolicy, demos: Demonstrations, max_count: int) -> Windows:
    """Evenly spaced windows of the noise-free episodes that the agent was not trained on."""
    config = policy.networks.config
    is_trained = match_episode_ids(demos, np.arange(len(demos)), policy.metadata.training_episode_ids)
    window_counts = (demos.episode_lengths // config.block_length - config.horizon).clip(0)
    window_counts = window_counts * (~is_trained & (demos.episode_noise == 0))
    total_count = window_counts.sum()
    if not total_count:
        raise ValueError(
            f"demos must have a noise-free episode of at least {(config.horizon + 1) * config.block_length} steps that "
            f"the agent was not trained on, got none: it was trained on {is_trained.sum()} of the {len(demos)}."
        )
    positions = np.linspace(0, total_count - 1, min(max_count, total_count)).round().astype(int)
    offsets = np.append(0, window_counts.cumsum())
    episode_indices = np.searchsorted(offsets, positions, side="right") - 1
    block_indices = 1 + positions - offsets[episode_indices]
    starts = demos.action_offsets[episode_indices] + block_indices * config.block_length
    actions = demos.actions[starts[:, None] + np.arange(-1, config.horizon * config.block_length)].astype(np.float32)
    return Windows(episode_indices, block_indices, actions)


def read_window_batches(
    policy: IMWMPolicy, demos: Demonstrations, windows: Windows
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Yield indices into `windows`, and those windows' inputs (B, 1 + blocks, ...) before and after each block."""
    networks = policy.networks
    shapes = _get_shapes(policy)

    def resize(key: str, images: np.ndarray) -> np.ndarray:
        resized = resize_images(images, shapes[key][:2], bilinear=networks.lewm is not None)
        return resized.reshape(-1, *shapes[key])

    for episode_index in np.unique(windows.episode_indices).tolist():
        observations = read_observations(demos, episode_index, resize, networks.config.block_length // demos.stride)
        window_indices = np.flatnonzero(windows.episode_indices == episode_index)
        for indices in np.split(window_indices, range(WINDOWS_PER_BATCH, len(window_indices), WINDOWS_PER_BATCH)):
            rows = windows.block_indices[indices, None] + np.arange(networks.config.horizon + 1)
            yield indices, {key: values[rows] for key, values in observations.items()}


def _get_shapes(policy: IMWMPolicy) -> dict[str, tuple[int, ...]]:
    return {FRAME_KEY: policy.image_shape, **policy.networks.input_shapes}
