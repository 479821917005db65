"""The reader of Diffusion Policy's zarr replay buffers, as a directory or a zip file."""

import json
import zipfile
from functools import cached_property
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.columns import read_columns
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.utils.imports import import_optional

DEFAULT_IMAGE_KEYS = ("img", "pixels")
ARRAY_METADATA_NAMES = (".zarray", "zarr.json")  # of zarr formats 2 and 3
EPISODE_ENDS_PATH = "meta/episode_ends"


def can_read(source: Any) -> bool:
    if not isinstance(source, Path):
        return False
    if not zipfile.is_zipfile(source):
        return (source / EPISODE_ENDS_PATH).is_dir()
    with zipfile.ZipFile(source) as archive:
        return bool(_find_root_prefixes(archive))


def read(path: Path, context: ReadContext) -> Demonstrations:
    zarr = import_optional("zarr", "Reading a zarr dataset")
    root: Traversable
    if path.is_dir():
        prefix = ""
        root = path
        store = zarr.storage.LocalStore(path, read_only=True)
    else:
        archive = context.exit_stack.enter_context(zipfile.ZipFile(path))
        prefixes = _find_root_prefixes(archive)
        if len(prefixes) > 1:
            raise ValueError(f"It holds {len(prefixes)} datasets, {prefixes}; expected 1. Extract the one to use.")
        prefix = prefixes[0]
        root = zipfile.Path(archive, prefix)
        store = context.exit_stack.enter_context(zarr.storage.ZipStore(path))

    columns = {}
    for array_path in [*(f"data/{entry.name}" for entry in (root / "data").iterdir()), EPISODE_ENDS_PATH]:
        if (shape := _read_array_shape(root / array_path)) is not None:
            columns[array_path.partition("/")[2]] = ZarrColumn(store, prefix + array_path, shape)
    return read_columns(columns, DEFAULT_IMAGE_KEYS, context)


class ZarrColumn:
    """An array that is opened on first use, because opening requires its codec, which an unused camera may lack."""

    def __init__(self, store: Any, array_path: str, shape: tuple[int, ...]) -> None:
        self._store = store
        self._array_path = array_path
        self.shape = shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._array[rows]

    @cached_property
    def _array(self) -> Any:
        zarr = import_optional("zarr", "Reading a zarr dataset")
        try:
            return zarr.open_array(self._store, path=self._array_path, mode="r")
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"zarr cannot open {self._array_path}: {error}. If it needs a codec, install and register that, "
                "or select another camera with --image-key."
            ) from error


def _find_root_prefixes(archive: zipfile.ZipFile) -> list[str]:
    """Return the directory of each replay buffer in a zip file: "" at its top level, or else a name ending in "/"."""
    suffixes = [f"{EPISODE_ENDS_PATH}/{metadata_name}" for metadata_name in ARRAY_METADATA_NAMES]
    prefixes: set[str] = set()
    for suffix in suffixes:
        prefixes.update(name.removesuffix(suffix) for name in archive.namelist() if name.endswith(suffix))
    return sorted(prefixes)


def _read_array_shape(directory: Traversable) -> tuple[int, ...] | None:
    """Return the shape in an array's metadata, or None if `directory` is not an array."""
    for metadata_name in ARRAY_METADATA_NAMES:
        if (directory / metadata_name).is_file():
            shape = json.loads((directory / metadata_name).read_bytes()).get("shape")
            return None if shape is None else tuple(shape)
    return None
