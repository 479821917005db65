"""The reader of imwm's HDF5 format, which `writer.py` writes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from imwm_agents.data.demonstrations import Demonstrations, validate_row_count
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import EpisodeFrames
from imwm_agents.data.readers.hdf5 import is_hdf5_file, open_hdf5
from imwm_agents.data.writer import FORMAT, VERSION, get_input_names
from imwm_envs.images import is_channel_first
from imwm_envs.spaces import FRAME_KEY


def can_read(source: Any) -> bool:
    if not is_hdf5_file(source):
        return False
    with open_hdf5(source) as file:
        return file.attrs.get("format") == FORMAT


def read(path: Path, context: ReadContext) -> Demonstrations:
    demos = read_imwm_hdf5(context.exit_stack.enter_context(open_hdf5(path)))
    if context.image_key:
        demos = _select_first_camera(demos, context.image_key)
    if not is_channel_first(demos.frames.shape[1:]):
        return demos
    # Earlier versions of `collect` stored a channel-first observation as it was.
    return replace(
        demos,
        frames=EpisodeFrames(lambda index: demos.frames[demos.get_frame_slice(index)], np.diff(demos.frame_offsets)),
    )


def read_imwm_hdf5(file: h5py.File) -> Demonstrations:
    """Read an open file, with its frames in the stored layout."""
    attributes = file.attrs
    if attributes["version"] > VERSION:
        raise ValueError(f"Its format version is {attributes['version']}; expected at most {VERSION}. Upgrade imwm.")

    def read_states(episode_index: int) -> np.ndarray:
        return file["states"][demos.get_frame_slice(episode_index)]

    columns = {key: file[name] for key, name in get_input_names(file).items()}
    cameras = tuple(attributes.get("cameras", ()))
    has_states = "states" in file  # only a built-in demonstrator records them
    demos = Demonstrations(
        frames=file["frames"],
        actions=file["actions"][:],
        episode_lengths=file["episode_lengths"][:],
        episode_noise=file["episode_noise"][:],
        stride=int(attributes["stride"]),
        task=attributes.get("task"),
        visuals=attributes.get("visuals"),
        read_states=read_states if has_states else None,
        collection_seed=int(attributes["seed"]) if has_states and "seed" in attributes else None,
        inputs={key: column if column.ndim == 4 else column[:] for key, column in columns.items()},
        # A vector of any other environment may be object state.
        default_keys=tuple(key for key, column in columns.items() if "task" in attributes or column.ndim == 4),
        frame_name=cameras[0] if cameras else FRAME_KEY,
        cameras=cameras or None,
    )
    if has_states:
        validate_row_count("states", len(file["states"]), demos.frame_offsets[-1])
    return demos


def _select_first_camera(demos: Demonstrations, image_key: str) -> Demonstrations:
    """Make the camera `image_key` the first. The previous first camera stays an input if it has a name of its own."""
    further_cameras = [key for key, column in demos.inputs.items() if column.ndim == 4]
    if not further_cameras or image_key in (FRAME_KEY, demos.frame_name):
        return demos
    if image_key not in further_cameras:
        raise ValueError(f"image_key must be one of {[demos.frame_name, *further_cameras]}, got {image_key!r}.")
    inputs = {demos.frame_name: demos.frames, **demos.inputs}
    frames = inputs.pop(image_key)
    inputs.pop(FRAME_KEY, None)
    return replace(
        demos,
        frames=frames,
        inputs=inputs,
        default_keys=tuple(key for key in (demos.frame_name, *demos.default_keys) if key in inputs),
        frame_name=image_key,
        cameras=(image_key, *(name for name in demos.cameras if name != image_key)) if demos.cameras else None,
    )
