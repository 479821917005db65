"""Conversion of flat columns, in which episodes follow each other, to `Demonstrations`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.boundaries import find_episode_rows
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import RowRange, read_episodes, select_image_key

ROWS_PER_READ = 1024  # HDF5 allocates kilobytes per chunk in a read, and stable-worldmodel stores one row per chunk
ACTION_KEYS = ("action", "actions")
# Each has the layout of `info["state"]`. `state` precedes `pos_agent`, which on Push-T is only the pusher's position.
STATE_KEYS = (("qpos", "qvel"), ("state",), ("pos_agent",))


def read_columns(columns: Mapping[str, Any], default_image_keys: Sequence[str], context: ReadContext) -> Demonstrations:
    """Split flat columns into episodes, without reading the images.

    An episode has one more frame than actions, or equally many. In the second case its last action has no successor
    frame, and is dropped.

    :param columns: objects with a `shape`, which return an array when they are indexed with a slice of rows.
    :param default_image_keys: the format's names for the image column, in order of preference.
    """
    columns = {name: column for name, column in columns.items() if column.shape}  # without scalars
    action_key = next((key for key in ACTION_KEYS if key in columns), None)
    if action_key is None:
        raise ValueError(f"It has no actions; expected one of the columns {ACTION_KEYS}, got {list(columns)}.")
    state_keys = next((keys for keys in STATE_KEYS if all(key in columns for key in keys)), ())
    state_row_counts = {key: columns[key].shape[0] for key in state_keys}
    if len(set(state_row_counts.values())) > 1:
        raise ValueError(f"Its state columns must have equal row counts, got {state_row_counts}.")
    image_keys = [select_image_key(columns, context.image_key, default_image_keys)] if context.with_images else []
    observation_keys = [*image_keys, *state_keys]
    rows = find_episode_rows(columns, action_key, observation_keys)

    action_column = columns[action_key]
    read_starts = range(0, action_column.shape[0] or 1, ROWS_PER_READ)
    flat_actions = np.concatenate([action_column[start : start + ROWS_PER_READ] for start in read_starts])
    frame_rows = rows[observation_keys[0] if observation_keys else action_key]
    actions = [
        flat_actions[action_slice][: frame_slice.stop - frame_slice.start - 1]
        for action_slice, frame_slice in zip(rows[action_key], frame_rows, strict=True)
    ]

    def read_frames(episode_index: int) -> RowRange:
        return RowRange(columns[image_keys[0]], frame_rows[episode_index])

    def read_states(episode_index: int) -> np.ndarray:
        state_parts = [columns[key][rows[key][episode_index]] for key in state_keys]
        return np.column_stack([state_part.reshape(len(state_part), -1) for state_part in state_parts])

    demos = read_episodes(read_frames if image_keys else None, actions, read_states if state_keys else None)
    return replace(demos, frame_name=image_keys[0]) if image_keys else demos
