"""The reader of HDF5 files with flat columns, as stable-worldmodel writes them."""

from pathlib import Path
from typing import Any

import h5py

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.columns import read_columns
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.hdf5 import is_hdf5_file, open_hdf5

DEFAULT_IMAGE_KEYS = ("pixels", "observations")


def can_read(source: Any) -> bool:
    return is_hdf5_file(source)


def read(path: Path, context: ReadContext) -> Demonstrations:
    file = context.exit_stack.enter_context(open_hdf5(path))
    columns = {name: entry for name, entry in file.items() if isinstance(entry, h5py.Dataset)}
    return read_columns(columns, DEFAULT_IMAGE_KEYS, context)
