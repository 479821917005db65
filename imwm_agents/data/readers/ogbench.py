"""The reader of npz files with flat columns, as OGBench writes them."""

import math
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.columns import read_columns
from imwm_agents.data.readers.context import ReadContext

DEFAULT_IMAGE_KEYS = ("observations", "pixels")


def can_read(source: Any) -> bool:
    if not isinstance(source, Path) or not zipfile.is_zipfile(source):
        return False
    with zipfile.ZipFile(source) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def read(path: Path, context: ReadContext) -> Demonstrations:
    archive = context.exit_stack.enter_context(zipfile.ZipFile(path))
    columns = {
        name.removesuffix(".npy"): NpzColumn(context.exit_stack.enter_context(archive.open(name)))
        for name in archive.namelist()
        if name.endswith(".npy")
    }
    return read_columns(columns, DEFAULT_IMAGE_KEYS, context)


class NpzColumn:
    """An array in an npz file that reads only the requested rows. `np.load` would decompress all of them."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        self.shape, self._is_fortran_order, self._dtype = read_header(stream)
        self._data_offset = stream.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._dtype.hasobject:
            raise ValueError(f"{self._stream.name} holds pickled objects; expected a numeric array.")
        if self._is_fortran_order:
            return self._fortran_array[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row_size = math.prod(self.shape[1:])
        return self._read_elements(start * row_size, stop * row_size).reshape(stop - start, *self.shape[1:])

    @cached_property
    def _fortran_array(self) -> np.ndarray:
        """The entire array, because its rows are not contiguous in the file."""
        return self._read_elements(0, math.prod(self.shape)).reshape(self.shape, order="F")

    def _read_elements(self, start: int, stop: int) -> np.ndarray:
        try:
            self._stream.seek(self._data_offset + start * self._dtype.itemsize)
            content = self._stream.read((stop - start) * self._dtype.itemsize)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{self._stream.name} in the npz file is corrupt: {error}") from error
        return np.frombuffer(content, self._dtype)
