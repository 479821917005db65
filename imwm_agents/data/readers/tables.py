"""Access to Parquet files, and conversion of Arrow columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from imwm_agents.data.readers.hub import reject_lfs_pointer
from imwm_agents.utils.imports import import_optional

BUFFER_BYTES = 2**20  # without a buffer size, Arrow reads a row group's entire column
IMAGES_PER_BATCH = 16


def import_pyarrow(module_name: str = "pyarrow") -> Any:
    return import_optional(module_name, "Reading a LeRobot dataset", extra="lerobot")


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Yield a `ParquetFile`. Arrow's errors within the block become ValueError."""
    pyarrow = import_pyarrow()
    parquet = import_pyarrow("pyarrow.parquet")
    reject_lfs_pointer(path)
    try:
        with parquet.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"The Parquet file is truncated or corrupt: {error}") from error


def to_matrix(column: Any) -> np.ndarray | None:
    """Convert an Arrow column of numbers or nested lists to (rows, size), or return None if its rows differ in size."""
    pyarrow = import_pyarrow()
    values = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    if isinstance(values, pyarrow.ExtensionArray):
        values = values.storage
    while hasattr(values.type, "value_type"):
        lengths = import_pyarrow("pyarrow.compute").list_value_length(values)
        if values.null_count or len(lengths.unique()) > 1:
            return None
        values = values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    return array.reshape(len(column), -1) if array.size and array.dtype.kind in "biuf" else None


class ParquetImageReader:
    """Keeps its position in one file's image column, so that consecutive rows read the file once."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._position: tuple[Path, int] | None = None
        self._contents: Any = None

    def read_content(self, path: Path, row: int) -> bytes | None:
        """Return the encoded image in a row."""
        if self._position != (path, row):
            self.close()
            self._contents = self._iterate_contents(path, row)
        self._position = None  # an exception ends the iterator
        content = next(self._contents)
        self._position = (path, row + 1)
        return content

    def close(self) -> None:
        if self._contents is not None:
            self._contents.close()
        self._position = None

    def _iterate_contents(self, path: Path, first_row: int) -> Iterator[bytes | None]:
        with open_parquet(path) as file:
            if self._key not in file.schema_arrow.names:
                raise ValueError(f"The file has no column {self._key!r}.")
            skip_count = first_row
            for group_index in range(file.num_row_groups):
                if skip_count >= (row_count := file.metadata.row_group(group_index).num_rows):
                    skip_count -= row_count
                    continue
                for batch in file.iter_batches(IMAGES_PER_BATCH, [group_index], [self._key], use_threads=False):
                    for cell in batch[self._key][skip_count:].to_pylist():
                        yield cell.get("bytes") if isinstance(cell, dict) else cell
                    skip_count = max(0, skip_count - len(batch))
