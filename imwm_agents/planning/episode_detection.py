"""Telling episodes apart by their images, for `predict` calls that pass no `episode_start` or no `state`."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from imwm_agents.observations import MAX_RESIZE_CHANNEL_COUNT

WORKING_SIZE = 64
GOAL_MOTION_RADIUS = 2  # pixels at the working size that a goal may move between two calls
FRAME_MOTION_RADIUS = 8
CONTRAST_FRACTION = 0.12  # of an image's intensity range: smaller differences are noise
MIN_DIFFERENCE = 6  # intensity levels
NOISE_FACTOR = 4  # times the median difference, which is added to MIN_DIFFERENCE
MAX_NOISE_LIMIT = 12  # intensity levels
NOISE_STRIDE = 61  # a prime, so that every column and channel is sampled
MAX_GAIN = 1.25
MIN_CHANGED_COUNT = 4
BORDER_WIDTH = 2  # pixels that are ignored, because objects enter the image there
MAX_COMPARED_ENV_COUNT = 2  # of a batch, which bounds the time and the memory
MAX_INTERRUPTED_COUNT = 128
# Returns to an interrupted episode that prove interleaving. A blinking light can imitate a few without a new goal.
MAX_GOAL_RETURN_COUNT = 3
MAX_FRAME_RETURN_COUNT = 8
# Comparing every frame would slow the fast planner by half. While they are similar, one pair in this many is compared.
FRAME_CHECK_PERIOD = 7


def detect_changes(previous: np.ndarray, current: np.ndarray, radius: int) -> np.ndarray:
    """For uint8 images (B, height, width, channels), a mask (B,) of those that differ clearly.

    Sensor noise, a change of exposure and motion of up to `radius` pixels are not clear differences.
    """
    return np.array([_is_changed(first, second, radius) for first, second in zip(previous, current, strict=True)])


def _is_changed(previous: np.ndarray, current: np.ndarray, radius: int) -> bool:
    if previous.tobytes() == current.tobytes():
        return False
    first, second = (cv2.blur(image, (3, 3)) for image in _match_exposure(*map(_resize_image, (previous, current))))
    difference = cv2.absdiff(first, second)
    # Most pixels differ only by noise.
    noise_limit = min(NOISE_FACTOR * float(np.median(difference.ravel()[::NOISE_STRIDE])), MAX_NOISE_LIMIT)
    contrast = int(max(first.max(), second.max())) - int(min(first.min(), second.min()))
    threshold = max(CONTRAST_FRACTION * contrast, MIN_DIFFERENCE + noise_limit)
    return any(
        _count_changed_values(image, other, radius, threshold) >= MIN_CHANGED_COUNT
        for image, other in ((first, second), (second, first))
    )


def _count_changed_values(image: np.ndarray, other: np.ndarray, radius: int, threshold: float) -> int:
    """Count the values of `image` that are more than `threshold` outside the range of `other`'s within `radius`."""
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    excess = cv2.absdiff(image, np.minimum(np.maximum(image, cv2.erode(other, kernel)), cv2.dilate(other, kernel)))
    return int(np.count_nonzero(excess[BORDER_WIDTH:-BORDER_WIDTH, BORDER_WIDTH:-BORDER_WIDTH] > threshold))


def _match_exposure(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Brighten the darker image, so that it saturates where the other does. The order of the two may change."""
    is_unsaturated = np.maximum(first, second) < 255
    first_sum, second_sum = (cv2.norm(image * is_unsaturated, cv2.NORM_L1) + 1 for image in (first, second))
    darker, brighter = (first, second) if first_sum < second_sum else (second, first)
    gain = min(max(first_sum / second_sum, second_sum / first_sum), MAX_GAIN)
    return cv2.convertScaleAbs(darker, alpha=gain), brighter.squeeze()


def _resize_image(image: np.ndarray) -> np.ndarray:
    if image.shape[:2] == (WORKING_SIZE, WORKING_SIZE):
        return image
    size = (WORKING_SIZE, WORKING_SIZE)
    channel_groups = np.dsplit(image, range(MAX_RESIZE_CHANNEL_COUNT, image.shape[2], MAX_RESIZE_CHANNEL_COUNT))
    return np.dstack([cv2.resize(group, size, interpolation=cv2.INTER_AREA) for group in channel_groups])


class _Segment(NamedTuple):
    """Successive calls that appear to come from one environment or batch. The images have the working size."""

    first_frames: np.ndarray
    frames: np.ndarray
    goals: np.ndarray


class InterleavingDetector:
    """Raises if successive calls without `state` come from different environments, whose plans would be mixed up."""

    def __init__(self) -> None:
        self._segment: _Segment | None = None
        self._interrupted: deque[_Segment] = deque(maxlen=MAX_INTERRUPTED_COUNT)
        self._goal_return_count = 0
        self._frame_return_count = 0
        self._similar_frame_count = 0

    def record_call(self, frames: np.ndarray, goals: np.ndarray) -> None:
        frames = np.array([_resize_image(frame) for frame in frames[:MAX_COMPARED_ENV_COUNT]])
        goals = np.array([_resize_image(goal) for goal in goals[:MAX_COMPARED_ENV_COUNT]])
        previous = self._segment
        self._segment = _Segment(frames, frames, goals)
        if previous is None:
            return
        has_same_goals = _is_similar(previous.goals, goals, GOAL_MOTION_RADIUS)
        if has_same_goals and self._compare_frames(previous.frames, frames):
            self._segment = _Segment(previous.first_frames, frames, goals)
            self._frame_return_count = max(self._frame_return_count - 1, 0)
            return
        self._interrupted.appendleft(previous)
        # Other evidence lowers a count without clearing it, since a few of many environments may be alike.
        count_change = 1 if self._is_return(frames, goals) else -1
        if has_same_goals:
            self._frame_return_count = max(self._frame_return_count + count_change, 0)
        else:
            self._goal_return_count = max(self._goal_return_count + count_change, 0)
        if self._goal_return_count >= MAX_GOAL_RETURN_COUNT or self._frame_return_count >= MAX_FRAME_RETURN_COUNT:
            raise ValueError(
                "predict got state=None with observations that alternate between environments; expected those of one "
                "environment or batch. Keep one state per environment, and flag each episode's first step: "
                "`action, state = agent.predict(obs, state, episode_start)`. "
                "If each observation starts a new episode, call agent.reset() before it."
            )

    def _compare_frames(self, previous: np.ndarray, current: np.ndarray) -> bool:
        """Return whether the frames are similar, or are assumed to be because all recent ones were."""
        check_index, skip_index = divmod(self._similar_frame_count, FRAME_CHECK_PERIOD)
        is_similar = (check_index > 0 and skip_index > 0) or _is_similar(previous, current, FRAME_MOTION_RADIUS)
        self._similar_frame_count = self._similar_frame_count + 1 if is_similar else 0
        return is_similar

    def _is_return(self, frames: np.ndarray, goals: np.ndarray) -> bool:
        """Whether the images continue an interrupted segment. Only the nearest is compared, which bounds the time."""
        segments = [segment for segment in self._interrupted if segment.frames.shape == frames.shape]
        if not segments:
            return False
        nearest = min(
            segments,
            key=lambda segment: _compute_distance(segment.frames, frames) + _compute_distance(segment.goals, goals),
        )
        # A frame that is equal, or nearer to the segment's first frame, repeats an episode from its start.
        return (
            0 < _compute_distance(nearest.frames, frames) <= _compute_distance(nearest.first_frames, frames)
            and _is_similar(nearest.goals, goals, GOAL_MOTION_RADIUS)
            and _is_similar(nearest.frames, frames, FRAME_MOTION_RADIUS)
        )


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    return cv2.norm(first.reshape(1, -1), second.reshape(1, -1), cv2.NORM_L1)


def _is_similar(previous: np.ndarray, current: np.ndarray, radius: int) -> bool:
    return previous.shape == current.shape and not detect_changes(previous, current, radius).any()
