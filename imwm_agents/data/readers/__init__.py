"""Format detection. Each format is a module with `can_read` and `read`, listed in `READERS` (docs/datasets.md)."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers import (
    arrays,
    hub,
    imwm,
    lance,
    lerobot,
    minari,
    ogbench,
    robomimic,
    stable_worldmodel,
    zarr,
)
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.utils.files import expand_path

type ReadFunction = Callable[[Any, ReadContext], Demonstrations]

# The first reader that accepts a source reads it. A source that is a path arrives as an existing `Path`.
READERS: tuple[tuple[Callable[[Any], bool], ReadFunction], ...] = (
    (arrays.can_read, arrays.read),
    (minari.can_read, minari.read),
    (imwm.can_read, imwm.read),
    (lerobot.can_read, lerobot.read),
    (robomimic.can_read, robomimic.read),
    (stable_worldmodel.can_read, stable_worldmodel.read),
    (lance.can_read, lance.read),
    (zarr.can_read, zarr.read),
    (ogbench.can_read, ogbench.read),
)
FORMATS = (
    "a file from `imwm collect`, a LeRobot directory with meta/info.json, robomimic HDF5, "
    "stable-worldmodel HDF5 or Lance, OGBench npz, a Minari directory or Diffusion Policy zarr"
)


def open_demonstrations(source: Any, image_key: str | None = None) -> AbstractContextManager[Demonstrations]:
    """Open a dataset for the duration of a `with` block.

    :param source: a path, a string `hf://user/name`, a `MinariDataset`, or a pair of lists with each episode's frames
        and actions.
    :param image_key: the name of the first camera, for a dataset with several.
    """
    return _open_source(source, image_key, with_images=True)


def open_without_images(source: Any) -> AbstractContextManager[Demonstrations]:
    """Open a dataset's actions and states. It need not have images, and `frames` may be None."""
    return _open_source(source, None, with_images=False)


@contextmanager
def _open_source(source: Any, image_key: str | None, with_images: bool) -> Iterator[Demonstrations]:
    with ExitStack() as exit_stack:
        context = ReadContext(image_key, with_images, exit_stack)
        if isinstance(source, Demonstrations):
            yield source
        elif hub.is_hub_uri(source):
            yield _read_path(hub.download_dataset(source), context)
        elif isinstance(source, str | os.PathLike):
            yield _read_path(expand_path(source), context)
        elif read := _find_reader(source):
            yield read(source, context)
        else:
            raise ValueError(
                f"Demonstrations must be {FORMATS}, or a pair (frames, actions); got {type(source).__name__}."
            )


def _find_reader(source: Any) -> ReadFunction | None:
    return next((read for can_read, read in READERS if can_read(source)), None)


def _read_path(path: Path, context: ReadContext) -> Demonstrations:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. `imwm collect TASK` writes demonstrations.")
    try:
        if path.is_dir() and _find_reader(path) is None:
            path = _find_only_dataset(path)
        if read := _find_reader(path):
            return read(path, context)
        hub.reject_lfs_pointer(path)
        raise ValueError(f"It is truncated, still compressed, or in an unknown format; expected {FORMATS}.")
    except KeyError as error:
        raise ValueError(f"Cannot read {path}. A required entry is missing: {error}.") from error
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path}. It is corrupt, incomplete or inaccessible: {error}") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error


def _find_only_dataset(directory: Path) -> Path:
    # Hidden entries include the temporary files of unfinished writes.
    paths = [path for path in sorted(directory.glob("[!.]*")) if _find_reader(path)]
    if not paths:
        raise ValueError(f"The directory holds no dataset; expected {FORMATS}.")
    if len(paths) > 1:
        names = [path.name for path in paths]
        raise ValueError(f"The directory holds {len(paths)} datasets, {names}; expected 1. Pass the path of one.")
    return paths[0]
