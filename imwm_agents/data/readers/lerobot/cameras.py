"""The cameras of a LeRobot dataset, stored as videos or as images in the Parquet files."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imwm_agents.data.readers.image_decoding import decode_image
from imwm_agents.data.readers.lerobot.metadata import (
    INFO_PATH,
    Metadata,
    add_error_context,
    get_episode_index,
    get_field,
)
from imwm_agents.data.readers.lerobot.rows import EpisodeRows
from imwm_agents.data.readers.robot_data import to_channel_last_shape
from imwm_agents.data.readers.tables import ParquetImageReader
from imwm_agents.data.readers.video import VideoDecoder, import_av, read_video_header


class Camera(ABC):
    """Opens no file until a frame is read. A `position` is an index into `metadata.episodes`."""

    def __init__(self, key: str, metadata: Metadata, episode_rows: Sequence[EpisodeRows]) -> None:
        self._key = key
        self._metadata = metadata
        self._episode_rows = episode_rows
        self.image_shape = _get_image_shape(key, metadata.features[key])

    def get_episode(self, position: int) -> EpisodeView:
        return EpisodeView(self, position, len(self._episode_rows[position].timestamps))

    def read_frames(self, position: int, frame_indices: range) -> np.ndarray:
        path = self._get_path(position)
        frames = np.empty((len(frame_indices), *self.image_shape), np.uint8)
        with self._add_error_context(position, path):
            for frame, frame_index in zip(frames, frame_indices, strict=True):
                image = self._read_image(position, frame_index)
                self._validate_size(image.shape[:2])
                frame[:] = image
        return frames

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _get_path(self, position: int) -> Path: ...

    @abstractmethod
    def _read_image(self, position: int, frame_index: int) -> np.ndarray: ...

    def _validate_size(self, size: tuple[int, ...]) -> None:
        if size != self.image_shape[:2]:
            raise ValueError(f"Its frames have (height, width) {size}, but {INFO_PATH} states {self.image_shape[:2]}.")

    def _add_error_context(self, position: int, path: Path) -> AbstractContextManager[None]:
        episode_index = get_episode_index(self._metadata.episodes[position])
        return add_error_context(f"Episode {episode_index}, camera {self._key!r}, file {path}")


@dataclass(frozen=True)
class EpisodeView:
    """One camera's frames in one episode, which are decoded when they are indexed."""

    camera: Camera
    position: int
    frame_count: int

    def __len__(self) -> int:
        return self.frame_count

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.camera.read_frames(self.position, range(self.frame_count)[rows])


class ImageCamera(Camera):
    def __init__(self, key: str, metadata: Metadata, episode_rows: Sequence[EpisodeRows]) -> None:
        super().__init__(key, metadata, episode_rows)
        self._reader = ParquetImageReader(key)

    def close(self) -> None:
        self._reader.close()

    def _get_path(self, position: int) -> Path:
        return self._episode_rows[position].path

    def _read_image(self, position: int, frame_index: int) -> np.ndarray:
        rows = self._episode_rows[position]
        return decode_image(self._reader.read_content(rows.path, rows.first_row + frame_index), self.image_shape[2])


class Clip(NamedTuple):
    """An episode's interval in a video, in seconds."""

    position: int
    path: Path
    start_time: float
    last_frame_time: float
    frame_count: int


class VideoCamera(Camera):
    def __init__(self, key: str, metadata: Metadata, episode_rows: Sequence[EpisodeRows]) -> None:
        super().__init__(key, metadata, episode_rows)
        self._decoder = VideoDecoder(metadata.fps, self.image_shape[2])

    def close(self) -> None:
        self._decoder.close()

    def _get_path(self, position: int) -> Path:
        return self._clips[position].path

    def _read_image(self, position: int, frame_index: int) -> np.ndarray:
        clip = self._clips[position]
        timestamp = clip.start_time + self._episode_rows[position].timestamps[frame_index]
        return self._decoder.read_frame(clip.path, timestamp)

    @cached_property
    def _clips(self) -> list[Clip]:
        """Each episode's clip. The first access validates the header of every video, before any long decoding."""
        import_av()
        clips = [self._make_clip(position) for position in range(len(self._episode_rows))]
        clips_by_path = defaultdict(list)
        for clip in clips:
            clips_by_path[clip.path].append(clip)
        for path, file_clips in clips_by_path.items():
            self._validate_video(path, sorted(file_clips, key=lambda clip: clip.start_time))
        return clips

    def _make_clip(self, position: int) -> Clip:
        episode = self._metadata.episodes[position]
        path = self._metadata.get_video_path(episode, self._key)
        timestamps = self._episode_rows[position].timestamps
        start_time = 0.0
        if not self._metadata.is_version_2:
            start_time = get_field(episode, f"videos/{self._key}/from_timestamp")
            end_time = get_field(episode, f"videos/{self._key}/to_timestamp")
            # LeRobot stores the end of the last frame, and some converters store its start.
            interval_count = round((end_time - start_time) * self._metadata.fps)
            if interval_count - round(timestamps[-1] * self._metadata.fps) not in (0, 1):
                with self._add_error_context(position, path):
                    raise ValueError(
                        f"from_timestamp={start_time:.3f} and to_timestamp={end_time:.3f} span {interval_count} "
                        f"frames, but the episode has {len(timestamps)} rows over {timestamps[-1]:.3f} s."
                    )
        return Clip(position, path, start_time, start_time + timestamps[-1], len(timestamps))

    def _validate_video(self, path: Path, clips: Sequence[Clip]) -> None:
        fps = self._metadata.fps
        with self._add_error_context(clips[0].position, path):
            header = read_video_header(path)
            self._validate_size(header.size)
        for clip, next_clip in pairwise(clips):
            if next_clip.start_time < clip.last_frame_time + 0.5 / fps:
                with self._add_error_context(clip.position, path):
                    raise ValueError(
                        f"Its {clip.frame_count} frames last until {clip.last_frame_time:.3f} s, "
                        f"but the next episode starts at {next_clip.start_time:.3f} s."
                    )

        # A video may have several frames per row, and intervals that belong to no listed episode.
        frame_count = math.ceil(header.frame_count / max(1, round(header.frame_rate / fps)))
        row_count = sum(clip.frame_count for clip in clips)
        end_counts = [round(clip.last_frame_time * fps) + 1 for clip in clips]
        if frame_count in (row_count, end_counts[-1]):
            return
        next_index = get_episode_index(self._metadata.episodes[clips[-1].position]) + 1
        may_continue = not self._metadata.is_version_2 and self._metadata.is_episode_removed(next_index)
        if may_continue and frame_count > end_counts[-1]:
            return
        first_incomplete = min(int(np.searchsorted(end_counts, frame_count, side="right")), len(clips) - 1)
        with self._add_error_context(clips[first_incomplete].position, path):
            raise ValueError(
                f"The video has {header.frame_count} frames; expected {end_counts[-1]} for the timestamps of its "
                f"{len(clips)} episode(s)."
            )


def is_depth_map(feature: dict[str, Any]) -> bool:
    video_info = _get_video_info(feature)
    return bool(video_info.get("is_depth_map") or video_info.get("video.is_depth_map"))


def _get_video_info(feature: dict[str, Any]) -> dict[str, Any]:
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def _get_image_shape(key: str, feature: dict[str, Any]) -> tuple[int, int, int]:
    """Return (height, width, 1 or 3). The writer measures the size in `info`, whereas its user declares `shape`."""
    if len(feature["shape"]) not in (2, 3):
        raise ValueError(f"The shape of {key!r} in {INFO_PATH} must have 2 or 3 axes, got {feature['shape']}.")
    height, width, channel_count = to_channel_last_shape(feature["shape"])
    video_info = _get_video_info(feature)
    return video_info.get("video.height", height), video_info.get("video.width", width), 1 if channel_count == 1 else 3
