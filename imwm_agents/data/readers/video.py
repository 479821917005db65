"""Decoding of MP4 frames by timestamp."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imwm_agents.data.readers.hub import reject_lfs_pointer
from imwm_agents.utils.imports import import_optional

MAX_SKIPPED_FRAMES = 16  # a longer forward jump seeks


class VideoHeader(NamedTuple):
    frame_count: int
    """The number of frames whose data is in the file. A truncated file lists more."""
    frame_rate: float
    size: tuple[int, int]
    """(height, width)."""


def import_av() -> Any:
    return import_optional("av", "Reading videos", extra="lerobot")


def read_video_header(path: Path) -> VideoHeader:
    file_size = path.stat().st_size
    with _translate_errors(), _open_container(path) as container:
        stream = container.streams.video[0]
        frame_count = sum(
            entry.pos + entry.size <= file_size and not entry.is_discard for entry in stream.index_entries
        )
        return VideoHeader(frame_count, float(stream.average_rate or 0), (stream.cctx.height, stream.cctx.width))


class VideoDecoder:
    """Keeps one file open, so that consecutive timestamps decode each frame once.

    :param frame_rate: the dataset's frames per second, which limits the distance from a timestamp to its frame.
    :param channel_count: 1 for gray or 3 for RGB.
    """

    def __init__(self, frame_rate: float, channel_count: int) -> None:
        self._frame_rate = frame_rate
        self._pixel_format = "gray" if channel_count == 1 else "rgb24"
        self._path: Path | None = None
        self._container: Any = None

    def read_frame(self, path: Path, timestamp: float) -> np.ndarray:
        """Return the frame within half a frame interval of `timestamp`, as uint8 (height, width, channels)."""
        try:
            with _translate_errors():
                if path != self._path:
                    self._open(path)
                self._advance(path, timestamp)
                return np.atleast_3d(self._reformatter.reformat(self._frame, format=self._pixel_format).to_ndarray())
        except BaseException:
            self.close()  # an exception ends the frame iterator
            raise

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._container = None
        self._path = None

    def _open(self, path: Path) -> None:
        self.close()
        self._container = _open_container(path)
        self._path = path
        self._stream = self._container.streams.video[0]
        self._stream.cctx.thread_type = "AUTO"
        self._tolerance = 0.5 / max(self._frame_rate, float(self._stream.average_rate or 0))
        self._reformatter = import_av().video.reformatter.VideoReformatter()
        self._start_decoding()

    def _start_decoding(self) -> None:
        self._frames = self._container.decode(self._stream)
        self._frame = next(self._frames, None)

    def _advance(self, path: Path, timestamp: float) -> None:
        earliest_time = timestamp - self._tolerance
        latest_time = timestamp + self._tolerance
        skip_limit = timestamp - MAX_SKIPPED_FRAMES / self._frame_rate
        if self._frame is not None and not skip_limit <= self._frame.time <= latest_time:
            self._container.seek(max(0, int(earliest_time / self._stream.time_base)), stream=self._stream)
            self._start_decoding()
            # MP4 indexes keyframes by decoding time, so with B-frames a seek can pass the timestamp.
            if self._frame is None or self._frame.time > latest_time:
                self._open(path)
        while self._frame is not None and self._frame.time < earliest_time:
            self._frame = next(self._frames, None)
        if self._frame is None:
            raise ValueError(f"The video ends before the frame at {timestamp:.3f} s.")
        if self._frame.time > latest_time:
            raise ValueError(f"The video has no frame at {timestamp:.3f} s; the next is at {self._frame.time:.3f} s.")
        if self._frame.is_corrupt:
            raise ValueError(f"The frame at {timestamp:.3f} s is corrupt.")


def _open_container(path: Path) -> Any:
    reject_lfs_pointer(path)
    # Without the format, FFmpeg would follow a playlist to other files. A relative path could name a protocol.
    container = import_av().open(str(path.absolute()), format="mp4")
    if not container.streams.video or container.streams.video[0].cctx is None:
        container.close()
        raise ValueError("The file has no decodable video stream.")
    return container


@contextmanager
def _translate_errors() -> Iterator[None]:
    av = import_av()
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"The video is truncated, corrupt or not MP4: {error.strerror}.") from error
