"""Lazy access to an external dataset's images, converted to uint8 (frames, height, width, channels)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_envs.images import UNIT_RANGE_TOLERANCE, has_byte_values, has_unit_range, to_channel_last

FRAMES_PER_READ = 64  # so that a long episode is never in memory at its original size


def read_episodes(
    read_frames: Callable[[int], Any] | None,
    actions: Sequence[np.ndarray],
    read_states: Callable[[int], np.ndarray] | None = None,
) -> Demonstrations:
    """Build `Demonstrations` from episodes with one frame per step.

    :param read_frames: returns the T + 1 images of the episode with an index, in any layout and dtype. See
        `EpisodeFrames`.
    :param actions: each episode's T actions.
    """
    episode_lengths = np.array([len(episode_actions) for episode_actions in actions], np.int64)
    if not episode_lengths.sum():
        raise ValueError(f"The dataset has 0 steps in {len(actions)} episodes; expected at least 1.")
    for dtype in {np.asarray(episode_actions).dtype for episode_actions in actions}:
        if not np.can_cast(dtype, np.float32, "same_kind"):
            raise ValueError(f"The actions must be real numbers, got dtype {dtype}. Store them as float32.")
    return Demonstrations(
        frames=EpisodeFrames(read_frames, episode_lengths + 1) if read_frames else None,
        actions=np.concatenate(actions, dtype=np.float32).reshape(episode_lengths.sum(), -1),
        episode_lengths=episode_lengths,
        episode_noise=np.zeros(len(episode_lengths)),
        stride=1,
        read_states=read_states,
    )


def select_image_key(columns: Mapping[str, Any], image_key: str | None, default_keys: Sequence[str]) -> str:
    """Return `image_key`, or else one of the format's default names, or else the name of the only image column."""
    dimension_counts = {name: len(getattr(column, "shape", None) or ()) for name, column in columns.items()}
    candidates = [name for name, dimension_count in dimension_counts.items() if dimension_count >= 3]
    if not candidates:
        raise ValueError(f"IMWM learns from images, but the dataset has none; its columns are {list(columns)}.")
    hint = f"Choose one of {candidates} with --image-key, or with open_demonstrations(path, image_key)."
    if image_key:
        if image_key not in candidates:
            raise ValueError(f"The dataset has no images under image_key={image_key!r}. {hint}")
        return image_key
    if defaults := [name for name in default_keys if name in candidates]:
        return min(defaults, key=lambda name: dimension_counts[name] != 4)  # 3 dimensions may also be keypoints
    if len(candidates) > 1:
        raise ValueError(f"The dataset has {len(candidates)} image columns. {hint}")
    return candidates[0]


class RowRange:
    """A view of one episode's rows in a flat column, which reads only the rows that it is indexed with."""

    def __init__(self, column: Any, rows: slice) -> None:
        self._column = column
        self._rows = range(rows.start, rows.stop)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice) -> np.ndarray:
        column_rows = self._rows[rows]
        return self._column[column_rows.start : column_rows.stop]


class EpisodeFrames:
    """The frames of all episodes, indexed like one array. Sequential access is the fastest.

    :param read_frames: returns the images of the episode with an index, as an array or as a lazy object with a length
        that is indexed with a slice of rows. The last result is cached.
    :param image_shape: (height, width, channels). None reads it from the first frame.
    """

    dtype = np.dtype(np.uint8)

    def __init__(
        self, read_frames: Callable[[int], Any], frame_counts: np.ndarray, image_shape: Sequence[int] | None = None
    ) -> None:
        self._read_frames = lru_cache(maxsize=1)(read_frames)
        self._frame_counts = frame_counts
        self._offsets = np.append(0, np.cumsum(frame_counts))
        image_shape = image_shape or self._convert_images(self._read_images(0, slice(0, 1))).shape[1:]
        self.shape = (int(self._offsets[-1]), *image_shape)

    def __getitem__(self, frame_indices: int | slice) -> np.ndarray:
        indices = range(self.shape[0])[frame_indices]
        if isinstance(indices, int):
            return self[indices : indices + 1][0]
        if not indices:
            return np.empty((0, *self.shape[1:]), np.uint8)
        start, last = sorted((indices[0], indices[-1]))
        batches = []
        for episode_index, rows in split_rows(self._offsets, slice(start, last + 1)):
            images = self._read_images(episode_index, rows)
            if images.shape[1:] != self.shape[1:]:
                raise ValueError(
                    f"Episode {episode_index} has frames of shape {images.shape[1:]}; expected {self.shape[1:]}."
                )
            batches.append(self._convert_images(images))
        frames = batches[0] if len(batches) == 1 else np.concatenate(batches)
        return frames[:: indices.step]

    def _read_images(self, episode_index: int, rows: slice) -> np.ndarray:
        episode = self._read_frames(episode_index)
        if len(episode) != (expected_count := self._frame_counts[episode_index]):
            raise ValueError(f"Episode {episode_index} has {len(episode)} frames; expected {expected_count}.")
        images = np.asarray(episode[rows])
        if images.ndim not in (3, 4):
            raise ValueError(f"The observations have shape {images.shape[1:]}; expected images with 2 or 3 dimensions.")
        return to_channel_last(images)

    def _convert_images(self, images: np.ndarray) -> np.ndarray:
        return images if images.dtype == np.uint8 else _to_uint8_images(images, self._multiplier)

    @cached_property
    def _multiplier(self) -> int:
        """255 for a dataset with values from 0 to 1, and 1 for one with values from 0 to 255.

        One multiplier serves all episodes. Images with only the values 0 and 1 fit both ranges, so they do not decide.
        """
        for episode_index, frame_count in enumerate(self._frame_counts):
            for start in range(0, frame_count, FRAMES_PER_READ):
                images = self._read_images(episode_index, slice(start, start + FRAMES_PER_READ))
                if images.dtype == np.uint8 or images.max() > 1 + UNIT_RANGE_TOLERANCE:
                    return 1
                if ((images != 0) & (images != 1)).any():
                    return 255
        return 255


def split_rows(offsets: np.ndarray, rows: slice) -> Iterator[tuple[int, slice]]:
    """Yield the index of each segment that `rows` overlap, with the overlap's rows within that segment.

    :param offsets: each segment's first row, followed by the number of rows.
    """
    first_index, last_index = np.searchsorted(offsets, [rows.start, rows.stop - 1], side="right") - 1
    for index in range(first_index, last_index + 1):
        start, stop = offsets[index : index + 2].tolist()
        yield index, slice(max(rows.start, start) - start, min(rows.stop, stop) - start)


def _to_uint8_images(images: np.ndarray, multiplier: int) -> np.ndarray:
    is_valid = has_byte_values(images) if multiplier == 1 else has_unit_range(images)
    if not is_valid:
        raise ValueError(
            f"The {images.dtype} images have values from {images.min()} to {images.max()}; expected all episodes to "
            "have either integers from 0 to 255 or values from 0 to 1. Store them as uint8."
        )
    return (images if multiplier == 1 else np.round(images * np.float32(multiplier))).astype(np.uint8)
