"""The reader of Lance tables with flat columns, as stable-worldmodel writes them."""

from pathlib import Path
from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.columns import read_columns
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.image_decoding import decode_image
from imwm_agents.data.readers.stable_worldmodel import DEFAULT_IMAGE_KEYS
from imwm_agents.data.readers.tables import import_pyarrow, to_matrix
from imwm_agents.utils.imports import import_optional

EPISODE_INDEX_KEY = "episode_idx"


def can_read(source: Any) -> bool:
    return isinstance(source, Path) and (source / "_versions").is_dir()


def read(path: Path, context: ReadContext) -> Demonstrations:
    table = import_optional("lance", "Reading a Lance dataset").dataset(path.absolute())
    types = import_pyarrow().types
    if EPISODE_INDEX_KEY not in table.schema.names:
        raise ValueError(f"It has no column {EPISODE_INDEX_KEY}; its columns are {table.schema.names}.")
    episode_indices = table.to_table([EPISODE_INDEX_KEY])[EPISODE_INDEX_KEY].to_numpy()
    if not len(episode_indices):
        raise ValueError("The table has 0 rows; expected at least 1 episode.")
    if (is_decrease := np.diff(episode_indices) < 0).any():
        raise ValueError(f"{EPISODE_INDEX_KEY} must not decrease, but does at row {is_decrease.argmax() + 1}.")

    columns: dict[str, Any] = {}
    for field in table.schema:
        if types.is_binary(field.type) or types.is_large_binary(field.type):
            if context.with_images:
                columns[field.name] = ImageColumn(table, field.name, episode_indices)
        elif types.is_fixed_size_list(field.type) or types.is_list(field.type) or types.is_floating(field.type):
            columns[field.name] = NumericColumn(table, field.name, len(episode_indices))
    # Explicit lengths take precedence over the `terminated` and `truncated` columns, which do not delimit episodes.
    columns["ep_len"] = np.unique(episode_indices, return_counts=True)[1]
    return read_columns(columns, DEFAULT_IMAGE_KEYS, context)


class NumericColumn:
    def __init__(self, table: Any, key: str, row_count: int) -> None:
        self._table = table
        self._key = key
        self.shape = (row_count, -1)  # the size is known only once rows are read

    def __getitem__(self, rows: slice) -> np.ndarray:
        matrix = to_matrix(_read_rows(self._table, self._key, range(self.shape[0])[rows]))
        if matrix is None:
            raise ValueError(f"The column {self._key!r} must be numeric, with one size in all rows.")
        return matrix


class ImageColumn:
    def __init__(self, table: Any, key: str, episode_indices: np.ndarray) -> None:
        self._table = table
        self._key = key
        self._episode_indices = episode_indices
        self.shape = (len(episode_indices), -1, -1, -1)  # an unused camera is never decoded

    def __getitem__(self, rows: slice) -> np.ndarray:
        row_range = range(self.shape[0])[rows]
        try:
            contents = _read_rows(self._table, self._key, row_range).to_pylist()
            return np.stack([decode_image(content) for content in contents])
        except (OSError, ValueError) as error:
            episode_index = self._episode_indices[row_range.start]
            raise ValueError(
                f"Episode {episode_index}, camera {self._key!r}, table {self._table.uri}: {error}"
            ) from error


def _read_rows(table: Any, key: str, rows: range) -> Any:
    return table.take(list(rows), [key]).column(0)
