"""The reader of robomimic's HDF5 files, with one group `data/demo_N` per episode."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.columns import ACTION_KEYS
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import EpisodeFrames
from imwm_agents.data.readers.hdf5 import is_hdf5_file, open_hdf5
from imwm_agents.data.readers.robot_data import (
    MAX_VECTOR_SIZE,
    make_demonstrations,
    select_robot_positions,
    split_words,
    to_channel_last_shape,
)

EPISODE_NAME_PATTERN = re.compile(r"demo_(\d+)")


def can_read(source: Any) -> bool:
    if not is_hdf5_file(source):
        return False
    with open_hdf5(source) as file:
        return isinstance(file.get("data"), h5py.Group) and any(map(EPISODE_NAME_PATTERN.fullmatch, file["data"]))


def read(path: Path, context: ReadContext) -> Demonstrations:
    file = context.exit_stack.enter_context(open_hdf5(path))
    names, validation_count = _order_episodes(file)
    first_group = file["data"][names[0]]
    if context.with_images and "obs" not in first_group:
        raise ValueError(
            f"Episode {names[0]} has no obs group, as in a raw robomimic file. Render the images with robomimic's "
            "dataset_states_to_obs.py --camera_names."
        )
    columns = {key: entry for key, entry in first_group.get("obs", {}).items() if _is_numeric(entry)}
    vector_keys = [key for key, column in columns.items() if _is_vector(column)]
    image_keys = [key for key, column in columns.items() if _is_image(key, column)]
    if context.image_key in columns.keys() - {*vector_keys, *image_keys}:
        raise ValueError(f"image_key={context.image_key!r} is a depth map or no image; expected one of {image_keys}.")
    row_shapes = {key: columns[key].shape[1:] for key in (*image_keys, *vector_keys)}

    episodes = [_read_episode(file, name, list(row_shapes)) for name in names]
    for episode in episodes:
        if episode.actions.shape[1:] != (expected_shape := episodes[0].actions.shape[1:]):
            raise ValueError(
                f"Episode {episode.name} has actions of shape {episode.actions.shape[1:]}; expected {expected_shape}."
            )
    robot_state_keys = select_robot_positions(vector_keys)
    vectors = {}
    for key in vector_keys:
        try:
            rows = [ObservationColumn(episode, key, row_shapes[key])[:] for episode in episodes]
        except ValueError:
            if key in robot_state_keys:
                raise
            continue  # the size of `object` varies between episodes in some tasks
        vectors[key] = np.concatenate(rows, dtype=np.float32).reshape(-1, math.prod(row_shapes[key]))

    cameras = {key: _make_camera(episodes, key, row_shapes[key]) for key in image_keys}
    demos = make_demonstrations([episode.actions for episode in episodes], cameras, vectors, robot_state_keys, context)
    return replace(
        demos, held_out_count=validation_count or demos.held_out_count, steps_per_second=_read_control_frequency(file)
    )


@dataclass(frozen=True)
class EpisodeGroup:
    name: str
    group: h5py.Group
    row_count: int
    """The number of rows in each of the group's datasets."""
    actions: np.ndarray
    """All rows if `next_obs` provides the frame after the last action, and otherwise all but the last."""


class ObservationColumn:
    """An episode's rows of `obs/KEY`, followed by the last row of `next_obs/KEY` if the episode uses that."""

    def __init__(self, episode: EpisodeGroup, key: str, row_shape: tuple[int, ...]) -> None:
        self._episode = episode
        self._location = f"Episode {episode.name}, observation {key!r}, file {episode.group.file.filename}"
        self._datasets = []
        expected_shape = (episode.row_count, *row_shape)
        for group_name in ("obs", "next_obs") if len(self) > episode.row_count else ("obs",):
            dataset = episode.group.get(f"{group_name}/{key}")
            if not _is_numeric(dataset):
                raise ValueError(f"{self._location}: {group_name}/{key} is missing.")
            if dataset.shape != expected_shape:
                raise ValueError(
                    f"{self._location}: {group_name}/{key} has shape {dataset.shape}; "
                    f"expected {expected_shape}, with one row per action."
                )
            self._datasets.append(dataset)

    def __len__(self) -> int:
        return len(self._episode.actions) + 1

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        try:
            values = self._datasets[0][start:stop]
            return np.concatenate([values, self._datasets[1][-1:]]) if stop > self._episode.row_count else values
        except OSError as error:
            raise ValueError(f"{self._location}: The data is corrupt: {error}") from error


def _make_camera(episodes: Sequence[EpisodeGroup], key: str, row_shape: tuple[int, ...]) -> EpisodeFrames:
    """Make a camera whose first access validates the images' shape in every episode."""

    @cache
    def validate_episodes() -> None:
        for episode in episodes:
            ObservationColumn(episode, key, row_shape)

    def open_episode(position: int) -> ObservationColumn:
        validate_episodes()
        return ObservationColumn(episodes[position], key, row_shape)

    frame_counts = np.array([len(episode.actions) + 1 for episode in episodes])
    return EpisodeFrames(open_episode, frame_counts, to_channel_last_shape(row_shape))


def _order_episodes(file: h5py.File) -> tuple[list[str], int]:
    """Return the episodes' names, with those in `mask/valid` last, and the number of those."""
    numbers = {name: int(match[1]) for name in file["data"] if (match := EPISODE_NAME_PATTERN.fullmatch(name))}
    mask = file["mask/valid"][:] if "mask/valid" in file else []
    # dataset_states_to_obs.py --n copies the masks of the entire dataset.
    validation_names = {bytes(name).decode() for name in mask} & numbers.keys()
    if len(validation_names) == len(numbers):
        raise ValueError(f"mask/valid lists all {len(numbers)} episodes; expected at least 1 training episode.")
    return sorted(numbers, key=lambda name: (name in validation_names, numbers[name])), len(validation_names)


def _read_episode(file: h5py.File, name: str, observation_keys: Sequence[str]) -> EpisodeGroup:
    group = file["data"][name]
    action_key = next((key for key in ACTION_KEYS if _is_numeric(group.get(key))), None)
    if action_key is None:
        raise ValueError(f"Episode {name} has no actions; expected one of {ACTION_KEYS}, got {list(group)}.")
    actions = group[action_key][:]
    if not len(actions):
        raise ValueError(f"Episode {name} has 0 actions; expected at least 1.")
    has_next_observations = all(f"next_obs/{key}" in group for key in observation_keys)
    return EpisodeGroup(name, group, len(actions), actions if has_next_observations else actions[:-1])


def _read_control_frequency(file: h5py.File) -> float | None:
    try:
        frequency = float(json.loads(file["data"].attrs["env_args"])["env_kwargs"]["control_freq"])
    except KeyError, TypeError, ValueError:
        return None
    return frequency if frequency > 0 else None


def _is_numeric(entry: Any) -> bool:
    return isinstance(entry, h5py.Dataset) and entry.ndim > 0 and entry.dtype.kind in "biuf"


def _is_vector(column: h5py.Dataset) -> bool:
    is_matrix = column.ndim == 3 and column.dtype != np.uint8
    return (column.ndim <= 2 or is_matrix) and 0 < math.prod(column.shape[1:]) <= MAX_VECTOR_SIZE


def _is_image(key: str, column: h5py.Dataset) -> bool:
    if column.dtype == np.uint8:
        return column.ndim in (3, 4)
    # Other dtypes with one channel hold depths or segmentation ids.
    return column.ndim == 4 and to_channel_last_shape(column.shape[1:])[2] == 3 and "depth" not in split_words(key)
