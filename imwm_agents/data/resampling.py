"""Resampling of demonstrations into the form that training reads: one frame per action block, with random access."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rich.progress import track

from imwm_agents.data.demonstrations import Demonstrations, Episode
from imwm_agents.data.readers.frames import FRAMES_PER_READ, EpisodeFrames
from imwm_agents.data.readers.hdf5 import open_hdf5
from imwm_agents.data.readers.imwm import read_imwm_hdf5
from imwm_agents.data.writer import write_episodes
from imwm_agents.utils.files import PathLike, expand_path
from imwm_envs.spaces import FRAME_KEY

SMALL_DATASET_STEP_COUNT = 100_000  # a smaller dataset is copied once per offset within a block
FRAMES_PER_WRITE = 512


@contextmanager
def resample_to_blocks(
    demos: Demonstrations,
    block_length: int,
    resize: Callable[[str, np.ndarray], np.ndarray],
    progress_bar: bool = False,
    workspace: PathLike | None = None,
) -> Iterator[Demonstrations]:
    """Yield `demos` if they already have that form, and otherwise a temporary copy that has it.

    :param resize: resizes a batch of images, of the camera with that key, to the size that training reads.
    :param workspace: the directory for the copy. None means the system's temporary directory.
    """
    if block_length % demos.stride:
        raise ValueError(
            f"block_length must be a multiple of the demonstrations' stride {demos.stride}, got {block_length}. "
            "Collect them with a stride that divides it."
        )
    cameras = demos.image_columns
    if demos.stride == block_length and all(_is_ready(key, column, resize) for key, column in cameras.items()):
        yield demos
        return

    offset_count = block_length // demos.stride if len(demos.actions) < SMALL_DATASET_STEP_COUNT else 1
    episode_indices = track(range(len(demos)), "Reading") if progress_bar else range(len(demos))
    episodes = _resample_episodes(demos, episode_indices, block_length, offset_count, resize)
    if workspace:
        workspace = expand_path(workspace)
        workspace.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="imwm-", dir=workspace) as directory:
        path = Path(directory, "blocks.h5")
        write_episodes(path, _batch_episodes(episodes), stride=block_length)
        with open_hdf5(path) as file:
            _, held_out_indices = demos.split_episodes()
            yield replace(
                read_imwm_hdf5(file), held_out_count=offset_count * len(held_out_indices), copy_count=offset_count
            )


def _is_ready(key: str, column: Any, resize: Callable[[str, np.ndarray], np.ndarray]) -> bool:
    """Whether a camera's images have random access and the size that training reads."""
    return not isinstance(column, EpisodeFrames) and resize(key, column[:1]).shape[1:] == column.shape[1:]


def _resample_episodes(
    demos: Demonstrations,
    episode_indices: Iterable[int],
    block_length: int,
    offset_count: int,
    resize: Callable[[str, np.ndarray], np.ndarray],
) -> Iterator[Episode]:
    frames_per_block = block_length // demos.stride
    # Either every frame belongs to one of the copies, or there is one copy.
    row_step = frames_per_block // offset_count
    for episode_index in episode_indices:
        observations = read_observations(demos, episode_index, resize, row_step)
        actions = demos.get_episode_actions(episode_index)
        for offset in range(offset_count):
            inputs = {key: rows[min(offset, len(rows) - 1) :: offset_count] for key, rows in observations.items()}
            frames = inputs.pop(FRAME_KEY)
            block_actions = actions[offset * demos.stride :][: (len(frames) - 1) * block_length]
            yield Episode(frames, block_actions, demos.episode_noise[episode_index], inputs=inputs)


def read_observations(
    demos: Demonstrations, episode_index: int, resize: Callable[[str, np.ndarray], np.ndarray], row_step: int = 1
) -> dict[str, np.ndarray]:
    """Read one episode's inputs in order, and keep every `row_step`-th row, with its images resized."""
    rows = demos.get_frame_slice(episode_index)
    read_size = row_step * max(FRAMES_PER_READ // row_step, 1)
    observations = {}
    for key, column in demos.columns.items():
        starts = range(rows.start, rows.stop, read_size)
        batches = (column[start : min(start + read_size, rows.stop)][::row_step] for start in starts)
        observations[key] = np.concatenate([resize(key, batch) if batch.ndim == 4 else batch for batch in batches])
    return observations


def _batch_episodes(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    batch = []
    frame_count = 0
    for episode in episodes:
        batch.append(episode)
        frame_count += len(episode.frames)
        if frame_count >= FRAMES_PER_WRITE:
            yield batch
            batch = []
            frame_count = 0
    if batch:
        yield batch
