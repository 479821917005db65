"""Path handling and atomic file writes."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

type PathLike = str | os.PathLike[str]
type PathOrBuffer = PathLike | BufferedIOBase


def expand_path(path: PathLike) -> Path:
    """Convert a caller's path, with `~` expanded. Every public function that takes a path starts with this."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises for a name such as "~old.h5"


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    path = expand_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def make_temporary_path(path: Path) -> Path:
    """Return a hidden, unique path in the directory of `path`, with the same suffix."""
    return path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")


def validate_writable(path: Path) -> None:
    """Raise `OSError` now if `atomic_write` could not create `path` later."""
    existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
    tempfile.TemporaryFile(dir=existing_parent).close()


def ensure_zip_suffix(path: PathLike) -> Path:
    """Append ".zip" unless `path` ends with it, as SB3 does."""
    path = expand_path(path)
    return path if path.suffix == ".zip" else path.with_name(path.name + ".zip")
