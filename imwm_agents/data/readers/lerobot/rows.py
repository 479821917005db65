"""The numeric columns of a LeRobot dataset's Parquet files, split into episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from imwm_agents.data.readers.lerobot.metadata import Metadata, add_error_context, get_episode_index
from imwm_agents.data.readers.tables import import_pyarrow, open_parquet, to_matrix


class EpisodeRows(NamedTuple):
    path: Path
    first_row: int
    """The episode's first row in the file."""
    timestamps: np.ndarray
    """Each frame's time since the start of the episode, in seconds."""
    vectors: dict[str, np.ndarray]
    """float32 (frames, size) by key, without the columns that are absent or whose rows differ in size."""


def read_episode_rows(metadata: Metadata, keys: Sequence[str]) -> list[EpisodeRows]:
    """Return the rows of each episode in `metadata`, reading each file once."""
    import_pyarrow()
    listed_paths = [metadata.get_data_path(episode) for episode in metadata.episodes]
    files: dict[Path, dict[int, EpisodeRows]] = {}
    for episode, path in zip(metadata.episodes, listed_paths, strict=True):
        if path not in files:
            with add_error_context(f"Episode {get_episode_index(episode)}, file {path}"):
                files[path] = _read_file(path, keys)

    episode_rows = []
    for episode, path in zip(metadata.episodes, listed_paths, strict=True):
        episode_index = get_episode_index(episode)
        with add_error_context(f"Episode {episode_index}, file {path}"):
            rows = files[path].get(episode_index) or _search_files(metadata, keys, files, episode_index)
            if len(rows.timestamps) != episode["length"]:
                raise ValueError(f"It has {len(rows.timestamps)} rows; expected its length, {episode['length']}.")
            if not (np.isfinite(rows.timestamps).all() and (np.diff(rows.timestamps) > 0).all()):
                raise ValueError("Its timestamps must increase from row to row.")
        episode_rows.append(rows)
    return episode_rows


def _search_files(
    metadata: Metadata, keys: Sequence[str], files: dict[Path, dict[int, EpisodeRows]], episode_index: int
) -> EpisodeRows:
    """Find an episode that is not in its listed file. LeRobot loads all files, so it accepts a wrong file index."""
    for path in metadata.find_data_paths():
        if path not in files:
            with add_error_context(f"Searching {path}"):
                files[path] = _read_file(path, keys)
        if episode_index in files[path]:
            return files[path][episode_index]
    raise ValueError("No data file has rows with this episode_index.")


def _read_file(path: Path, keys: Sequence[str]) -> dict[int, EpisodeRows]:
    with open_parquet(path) as file:
        if not file.metadata.num_rows:
            return {}
        names = [name for name in ("episode_index", "timestamp", *keys) if name in file.schema_arrow.names]
        table = file.read(names, use_threads=False)
        columns = {name: matrix for name in names if (matrix := to_matrix(table[name])) is not None}
    if missing_names := [name for name in ("episode_index", "timestamp") if name not in columns]:
        raise ValueError(f"The file lacks the numeric columns {missing_names}.")
    episode_indices = columns.pop("episode_index")[:, 0]
    timestamps = columns.pop("timestamp")[:, 0].astype(np.float64)
    starts = [0, *(np.flatnonzero(np.diff(episode_indices)) + 1).tolist()]
    episodes = {}
    for start, stop in zip(starts, [*starts[1:], len(timestamps)], strict=True):
        episode_index = int(episode_indices[start])
        if episode_index in episodes:
            raise ValueError(f"The rows of episode {episode_index} must be consecutive.")
        vectors = {name: matrix[start:stop].astype(np.float32) for name, matrix in columns.items()}
        episodes[episode_index] = EpisodeRows(path, start, timestamps[start:stop], vectors)
    return episodes
