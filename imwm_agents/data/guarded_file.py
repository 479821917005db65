"""An HDF5 file that defers write errors and SIGINT. libhdf5 crashes the process after a write that raises."""

import io
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py


@contextmanager
def open_for_writing(
    path: Path, *, create: bool
) -> Iterator[tuple[h5py.File, Callable[[], AbstractContextManager[None]]]]:
    """Yield the file and a `defer_errors` context manager, which must enclose every write.

    A full disk or Ctrl-C raises at the end of the `defer_errors` block.

    :param create: True for a new file, False to modify an existing one.
    """
    with _ErrorDeferringFile(path, "w+" if create else "r+") as raw_file:
        exit_stack = ExitStack()
        try:
            with raw_file.defer_errors():
                file = exit_stack.enter_context(h5py.File(raw_file, "w" if create else "r+"))
            yield file, raw_file.defer_errors
        finally:
            with raw_file.defer_errors():
                exit_stack.close()


class _ErrorDeferringFile(io.FileIO):
    """Reports every write as successful, and records the first error."""

    _error: OSError | None = None

    def write(self, data: Any) -> int:
        content = memoryview(data).cast("B")
        written_count = 0
        try:
            while written_count < len(content):
                written_count += super().write(content[written_count:])
        except OSError as error:
            self._record_error(error)
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._record_error(error)
        return size or 0

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        received_signals: list[int] = []
        # KeyboardInterrupt would be raised inside `write`. Only the main thread receives it.
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous_handler = signal.getsignal(signal.SIGINT) if is_main_thread else None
        if previous_handler:
            signal.signal(signal.SIGINT, lambda signal_number, _: received_signals.append(signal_number))
        try:
            yield
        finally:
            if previous_handler:
                signal.signal(signal.SIGINT, previous_handler)
            if received_signals:
                signal.raise_signal(signal.SIGINT)
            if self._error:
                raise self._error

    def _record_error(self, error: OSError) -> None:
        # A copy without the traceback, which would keep h5py objects alive until a later write collects them.
        if self._error is None:
            self._error = OSError(error.errno, error.strerror, str(self.name))
