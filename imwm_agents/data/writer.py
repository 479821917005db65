"""The writer of imwm's HDF5 format (docs/datasets.md). `readers/imwm.py` reads it."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from imwm_agents.data.demonstrations import Episode
from imwm_agents.data.guarded_file import open_for_writing
from imwm_agents.utils.files import PathLike, atomic_write

FORMAT = "imwm-demonstrations"
VERSION = 2
INPUT_KEYS_ATTRIBUTE = "input_keys"


def write_episodes(
    path: PathLike, batches: Iterable[list[Episode]], **attributes: str | int | list[str] | None
) -> None:
    """Stream batches of episodes into a new file, which appears at `path` only when it is complete.

    :param attributes: the file's attributes. Those that are None are omitted.
    """
    with atomic_write(path) as temporary_path, open_for_writing(temporary_path, create=True) as (file, defer_errors):
        with defer_errors():
            file.attrs.update({key: value for key, value in attributes.items() if value is not None})
            file.attrs.update(format=FORMAT, version=VERSION)
        for batch in batches:
            with defer_errors():
                _append_episodes(file, batch)


def concatenate_files(path: PathLike, source_paths: Sequence[Path]) -> None:
    """Write one file with the episodes of several, and the attributes of the first."""
    with atomic_write(path) as temporary_path:
        shutil.copyfile(source_paths[0], temporary_path)
        with open_for_writing(temporary_path, create=False) as (file, defer_errors):
            for source_path in source_paths[1:]:
                with defer_errors(), h5py.File(source_path) as source:
                    _append_file(file, source)


def get_input_names(file: h5py.File) -> dict[str, str]:
    """Return each further input's dataset name by key. Names are numbered, because HDF5 splits them at slashes."""
    return {key: f"input_{index}" for index, key in enumerate(file.attrs.get(INPUT_KEYS_ATTRIBUTE, ()))}


def _append_episodes(file: h5py.File, episodes: list[Episode]) -> None:
    if "frames" not in file and episodes[0].inputs:
        file.attrs[INPUT_KEYS_ATTRIBUTE] = list(episodes[0].inputs)
    input_names = get_input_names(file)
    for episode in episodes:
        if episode.inputs.keys() != input_names.keys():
            raise ValueError(f"Every episode must have the inputs {list(input_names)}, got {list(episode.inputs)}.")
    _append_images(file, "frames", np.concatenate([episode.frames for episode in episodes]))
    for key, name in input_names.items():
        rows = np.concatenate([episode.inputs[key] for episode in episodes])
        if rows.ndim == 4:
            _append_images(file, name, rows)
        else:
            _append_rows(file, name, rows.astype(np.float32))
    _append_rows(file, "actions", np.concatenate([episode.actions for episode in episodes]))
    _append_rows(file, "episode_lengths", np.array([len(episode.actions) for episode in episodes]))
    _append_rows(file, "episode_noise", np.array([episode.noise for episode in episodes], float))
    if states := [episode.states for episode in episodes if episode.states is not None]:
        _append_rows(file, "states", np.concatenate(states))


def _append_file(file: h5py.File, source: h5py.File) -> None:
    keys = list(get_input_names(file))
    if (source_keys := list(get_input_names(source))) != keys:
        raise ValueError(f"{source.filename} must have the inputs {keys}, got {source_keys}.")
    for name, column in source.items():
        if column.ndim == 4:
            _copy_images(column, file[name])
        else:
            _append_rows(file, name, column[:])


def _copy_images(source_frames: h5py.Dataset, frames: h5py.Dataset) -> None:
    offset = len(frames)
    frames.resize(offset + len(source_frames), axis=0)
    for frame_index in range(len(source_frames)):  # each frame is one chunk, which is copied without decompression
        filter_mask, chunk = source_frames.id.read_direct_chunk((frame_index, 0, 0, 0))
        frames.id.write_direct_chunk((offset + frame_index, 0, 0, 0), chunk, filter_mask)


def _append_images(file: h5py.File, name: str, images: np.ndarray) -> None:
    compression = hdf5plugin.Blosc("zstd", clevel=1, shuffle=hdf5plugin.Blosc.NOSHUFFLE)
    _append_rows(file, name, images, chunks=(1, *images.shape[1:]), compression=compression)


def _append_rows(file: h5py.File, name: str, rows: np.ndarray, **dataset_options: Any) -> None:
    if name not in file:
        row_shape = rows.shape[1:]
        file.create_dataset(name, (0, *row_shape), rows.dtype, maxshape=(None, *row_shape), **dataset_options)
    column = file[name]
    offset = len(column)
    column.resize(offset + len(rows), axis=0)
    column[offset:] = rows
