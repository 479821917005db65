"""Episode boundaries in flat columns, and each column's alignment with them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# D4RL and Gymnasium separate terminations from time limits. Either ends an episode.
END_FLAG_KEYS = (
    *("terminals", "terminal", "terminations", "terminated", "terminateds", "dones", "done", "is_last"),
    *("timeouts", "timeout", "time_outs", "truncations", "truncated", "truncateds"),
)
START_FLAG_KEYS = ("episode_starts", "episode_start", "is_first")
EPISODE_INDEX_KEYS = ("episode_idx", "episode_index", "ep_idx", "episode_id", "episode_ids")
STEP_INDEX_KEYS = ("step_idx", "step_index", "frame_index")
LENGTH_KEYS = ("episode_lengths", "ep_lengths")  # besides stable-worldmodel's ep_len


def find_episode_rows(
    columns: Mapping[str, Any], action_key: str, observation_keys: Sequence[str]
) -> dict[str, list[slice]]:
    """Return each episode's rows in the action column and in each observation column.

    An observation column has either the action column's rows, or one more per episode. The stored episode lengths may
    count either kind of row.
    """
    row_counts = {key: columns[key].shape[0] for key in (action_key, *observation_keys)}
    lengths = _read_episode_lengths(columns, set(row_counts.values()))
    if (lengths < 1).any():
        raise ValueError(f"Its episode lengths must be >= 1, got {lengths.min()} for episode {lengths.argmin()}.")
    offsets = _read_integers(columns["ep_offset"]) if "ep_offset" in columns else None
    if offsets is not None and len(offsets) != len(lengths):
        raise ValueError(f"ep_offset must have one row per episode, {len(lengths)}, got {len(offsets)}.")

    if offsets is not None and _is_indexed_by_offsets(lengths, offsets, row_counts):
        return dict.fromkeys(row_counts, _make_slices(offsets, lengths))
    column_lengths = _align_lengths(lengths, row_counts, action_key)
    column_offsets = {key: _compute_offsets(column_lengths[key]) for key in row_counts}
    if offsets is not None and not any(np.array_equal(offsets, start_rows) for start_rows in column_offsets.values()):
        raise ValueError(
            f"ep_offset must be the first row of each episode in one of the columns {list(row_counts)}, "
            f"such as {column_offsets[action_key][:3]} for the first episodes, got {offsets[:3]}."
        )
    return {key: _make_slices(column_offsets[key], column_lengths[key]) for key in row_counts}


def _read_episode_lengths(columns: Mapping[str, Any], step_row_counts: set[int]) -> np.ndarray:
    if "ep_len" in columns:
        return _read_integers(columns["ep_len"])
    if "episode_ends" in columns:
        return np.diff(_read_integers(columns["episode_ends"]), prepend=0)
    for key in LENGTH_KEYS:
        if key in columns and columns[key].shape[0] not in step_row_counts:
            return _read_integers(columns[key])
    marker_keys = [key for key in END_FLAG_KEYS if key in columns]
    # Some datasets use these names for a column with one row per episode, which marks no step.
    marker_keys += [
        key
        for key in (*START_FLAG_KEYS, *EPISODE_INDEX_KEYS, *STEP_INDEX_KEYS)
        if key in columns and columns[key].shape[0] in step_row_counts
    ]
    if not marker_keys:
        raise ValueError(
            "It has no episode boundaries; expected one of the columns ep_len, episode_ends, terminals or timeouts, "
            f"got {list(columns)}."
        )
    markers = {key: columns[key][:].ravel() for key in marker_keys}
    row_counts = {key: len(values) for key, values in markers.items()}
    if len(set(row_counts.values())) > 1:
        raise ValueError(f"The columns that mark its episodes must have equal row counts, got {row_counts}.")
    is_last_row = np.zeros(row_counts[marker_keys[0]], bool)
    for key, values in markers.items():
        if key in END_FLAG_KEYS:
            is_last_row |= values != 0
        elif key in START_FLAG_KEYS:
            is_last_row[:-1] |= values[1:] != 0
        elif key in STEP_INDEX_KEYS:
            is_last_row[:-1] |= values[1:] <= values[:-1]
        else:
            is_last_row[:-1] |= values[1:] != values[:-1]
    is_last_row[-1:] = True
    episode_count = int(is_last_row.sum())
    for key in (*START_FLAG_KEYS, *EPISODE_INDEX_KEYS):
        if key in columns and columns[key].shape[0] not in (episode_count, *step_row_counts):
            raise ValueError(
                f"{key} has {columns[key].shape[0]} rows; expected one per step, or one for each of the "
                f"{episode_count} episodes that {marker_keys} mark. Store each episode's length in ep_len."
            )
    return np.diff(np.flatnonzero(is_last_row), prepend=-1)


def _is_indexed_by_offsets(lengths: np.ndarray, offsets: np.ndarray, row_counts: Mapping[str, int]) -> bool:
    """Return whether `offsets` apply to every column as they are. They may skip rows, and have any order."""
    row_count = max(row_counts.values())
    if min(row_counts.values()) != row_count or (offsets < 0).any() or (offsets + lengths > row_count).any():
        return False
    # One unindexed row per episode may follow each episode, or all such rows may follow the last one.
    is_contiguous = np.array_equal(offsets, _compute_offsets(lengths))
    return not (is_contiguous and len(lengths) > 1 and row_count == lengths.sum() + len(lengths))


def _align_lengths(lengths: np.ndarray, row_counts: Mapping[str, int], action_key: str) -> dict[str, np.ndarray]:
    """Return the number of rows that each episode has in each column."""
    for action_lengths in (lengths, lengths - 1):
        layouts = {int(layout.sum()): layout for layout in (action_lengths, action_lengths + 1)}
        fits_columns = row_counts[action_key] == action_lengths.sum() and set(row_counts.values()) <= set(layouts)
        if fits_columns and lengths.sum() in row_counts.values():
            return {key: layouts[row_count] for key, row_count in row_counts.items()}
    raise ValueError(
        f"Its row counts, {row_counts}, do not fit its {len(lengths)} episodes with a total length of {lengths.sum()}. "
        "Store each episode as T actions with T or T + 1 observations, and its length as either of the two counts."
    )


def _read_integers(column: Any) -> np.ndarray:
    return np.asarray(column[:], np.int64).ravel()


def _compute_offsets(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _make_slices(offsets: np.ndarray, lengths: np.ndarray) -> list[slice]:
    return [slice(start, stop) for start, stop in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)]
