"""Access to HDF5 files, shared by the formats that use them."""

from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401 (registers the Blosc filter)

CHUNK_CACHE_BYTES = 2**26  # stable-worldmodel's released files have chunks of 100 frames, which span episodes


def is_hdf5_file(source: Any) -> bool:
    return isinstance(source, Path) and h5py.is_hdf5(source)


def open_hdf5(path: Path) -> h5py.File:
    return h5py.File(path, rdcc_nbytes=CHUNK_CACHE_BYTES)
