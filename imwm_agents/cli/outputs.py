"""Output paths of the commands. An existing file is replaced only with `--overwrite`."""

import hashlib
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from imwm_agents.cli.options import OutputOptions
from imwm_agents.utils.files import make_temporary_path, validate_writable

RUNS_DIRECTORY = Path("runs")
DEFAULT_CACHE_DIRECTORY = RUNS_DIRECTORY / "cache"


@contextmanager
def reserve_output_file(
    options: OutputOptions, default_name: str, work_directory: Path | None = None
) -> Iterator[Path]:
    """Validate the output path before the work starts, and yield a temporary path that is moved there on success.

    :param default_name: the file name in runs/, if `--output` is not set.
    :param work_directory: locked for the block, and removed on success with whatever interrupted runs left in it.
    """
    path = options.output or RUNS_DIRECTORY / default_name
    if path.is_dir():
        raise IsADirectoryError(f"--output must be a file, but {path} is a directory.")
    _validate_overwrite(options, is_occupied=path.exists())
    validate_writable(path)
    with _lock_directory(work_directory) if work_directory else nullcontext():
        temporary_path = make_temporary_path(work_directory / path.name if work_directory else path)
        yield temporary_path
        if not options.overwrite:  # another run may have created `path` in the meantime
            path = _create_unique_path(path, lambda candidate: candidate.touch(exist_ok=False))
        print(f"Wrote {temporary_path.replace(path)}")


@contextmanager
def reserve_output_directory(options: OutputOptions, default_name: str) -> Iterator[Path]:
    """Yield the directory to write into. `--overwrite` replaces files of the same names and keeps the others."""
    path = options.output or RUNS_DIRECTORY / default_name
    _validate_overwrite(options, is_occupied=any(path.glob("*")))
    validate_writable(path / "file")
    if options.output is None and not options.overwrite:
        path = _create_unique_path(path, lambda candidate: candidate.mkdir(parents=True))
    try:
        yield path
        print(f"Wrote {path}")
    finally:
        if options.output is None and path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def get_work_directory(options: OutputOptions, *settings: object) -> Path:
    """Return a hidden directory beside the output. It is the same for every run with equal `settings`."""
    output_name = options.output.name if options.output else None
    parent = options.output.parent if options.output else RUNS_DIRECTORY
    digest = hashlib.sha256(ascii((output_name, settings)).encode()).hexdigest()
    return parent / f".unfinished-{digest[:12]}"


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other runs from `directory`. Remove it afterward, unless the block failed and left work to resume."""
    lock = FileLock(directory / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise FileExistsError(f"The same command is already running in {directory}. Wait for it to end.") from error
    is_finished = False
    try:
        yield
        is_finished = True
    finally:
        lock.release()
        if is_finished or not any(directory.glob("*.*")):
            shutil.rmtree(directory)
        else:
            print(
                f"Unfinished work is in {directory}. Run this command again to resume, or delete it.", file=sys.stderr
            )


def _validate_overwrite(options: OutputOptions, is_occupied: bool) -> None:
    if is_occupied and options.output is not None and not options.overwrite:
        raise FileExistsError(f"{options.output} exists. Choose another --output, or pass --overwrite.")


def _create_unique_path(path: Path, create: Callable[[Path], None]) -> Path:
    """Create the first of "name", "name-2", "name-3"... for which `create` does not raise `FileExistsError`."""
    candidate = path
    suffix_numbers = count(2)
    while True:
        try:
            create(candidate)
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}-{next(suffix_numbers)}")
        else:
            return candidate
