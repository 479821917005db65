"""The in-memory view of a dataset, which is the same for every file format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from imwm_envs.spaces import FRAME_KEY

HELD_OUT_FRACTION = 0.05
MIN_HELD_OUT_COUNT = 2  # one episode with action noise and one without


class Episode(NamedTuple):
    """One episode, as it is recorded and written."""

    frames: np.ndarray
    """uint8 (frames, height, width, channels): one before every `stride` actions, and one after the last action."""
    actions: np.ndarray
    """float32 (steps, action size)."""
    noise: float
    """The standard deviation of the action noise, in units of half the action range."""
    states: np.ndarray | None = None
    """The simulator state at each frame."""
    is_truncated: bool = False
    """Whether the environment truncated the episode before the requested length. Files do not store this."""
    inputs: Mapping[str, np.ndarray] = {}
    """Further cameras and vectors by key, with one row per frame."""


class EpisodeData(NamedTuple):
    """One episode, as it is read."""

    observations: dict[str, np.ndarray]
    """One row per frame, by key. The first camera's key is "observation"."""
    actions: np.ndarray
    """float32 (steps, action size)."""


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """The frames and actions of consecutive episodes. Frames stay on disk until they are indexed."""

    frames: Any
    """uint8 (frames, height, width, channels), indexed like an array. None from `open_without_images`."""
    actions: np.ndarray
    """(steps, action size)."""
    episode_lengths: np.ndarray
    """The number of steps in each episode."""
    episode_noise: np.ndarray
    """Each episode's `Episode.noise`; 0 without action noise."""
    stride: int
    """The number of steps from one frame to the next."""
    task: str | None = None
    """The built-in task that the episodes come from."""
    visuals: str | None = None
    """The built-in task's render style."""
    read_states: Callable[[int], np.ndarray] | None = None
    """Returns an episode's simulator state at each frame; some datasets lack the last. No network trains on them."""
    held_out_count: int | None = None
    """The number of held-out episodes. None means `HELD_OUT_FRACTION` of them."""
    collection_seed: int | None = None
    """The seed of `collect`, if a built-in demonstrator generated the episodes."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """Further inputs by key, with one row per frame: cameras like `frames`, and float32 arrays (frames, size)."""
    default_keys: tuple[str, ...] = ()
    """The keys of `inputs` that `imwm train` takes by default: cameras and the robot's own state, never an object's."""
    frame_name: str = FRAME_KEY
    """The dataset's own name for the first camera."""
    steps_per_second: float | None = None
    """The control frequency, if the dataset states it."""
    cameras: tuple[str, ...] | None = None
    """The built-in task's cameras, of which `frames` is the first. None means its default camera alone."""
    copy_count: int = 1
    """How many consecutive episodes are resampled from each recorded one."""

    def __post_init__(self) -> None:
        if (remainders := self.episode_lengths % self.stride).any():
            length = self.episode_lengths[remainders > 0][0]
            raise ValueError(f"episode_lengths must be multiples of stride={self.stride}, got {length}.")
        if self.frames is not None:
            if self.frames.dtype != np.uint8:
                raise ValueError(f"frames must have dtype uint8, got {self.frames.dtype}.")
            if len(self.frames.shape) != 4:
                raise ValueError(f"frames must have shape (frames, height, width, channels), got {self.frames.shape}.")
            validate_row_count("frames", self.frames.shape[0], self.frame_offsets[-1])
        for key, column in self.inputs.items():
            self._validate_input(key, column)
        validate_row_count("actions", len(self.actions), self.action_offsets[-1])
        validate_row_count("episode_noise", len(self.episode_noise), len(self))
        if not np.isfinite(self.actions).all():
            episode_index, step = _locate_row(self.action_offsets, np.argwhere(~np.isfinite(self.actions))[0, 0])
            raise ValueError(f"Action {step} of episode {episode_index} is NaN or infinite; expected finite values.")

    def _validate_input(self, key: str, column: Any) -> None:
        if (len(column.shape), column.dtype) not in ((4, np.uint8), (2, np.float32)):
            raise ValueError(
                f"{key!r} must be uint8 (frames, height, width, channels) or float32 (frames, size), "
                f"got {column.dtype} {column.shape}."
            )
        validate_row_count(repr(key), column.shape[0], self.frame_offsets[-1])

    def __len__(self) -> int:
        return len(self.episode_lengths)

    @cached_property
    def frame_offsets(self) -> np.ndarray:
        """Each episode's first index in `frames`, followed by the number of frames."""
        return np.append(0, np.cumsum(self.episode_lengths // self.stride + 1))

    @cached_property
    def action_offsets(self) -> np.ndarray:
        """Each episode's first index in `actions`, followed by the number of actions."""
        return np.append(0, np.cumsum(self.episode_lengths))

    @property
    def columns(self) -> dict[str, Any]:
        """`frames` under the key "observation", followed by `inputs`."""
        return {FRAME_KEY: self.frames, **self.inputs}

    @property
    def image_columns(self) -> dict[str, Any]:
        return {key: column for key, column in self.columns.items() if key not in self.vector_columns}

    @property
    def vector_columns(self) -> dict[str, Any]:
        return {key: column for key, column in self.inputs.items() if len(column.shape) == 2}

    def select_inputs(self, keys: Sequence[str]) -> Demonstrations:
        """Return a view with only these further inputs, in this order. Their values must be finite."""
        if missing_keys := [key for key in keys if key not in self.inputs]:
            raise ValueError(f"demos lack the inputs {missing_keys}; they have {list(self.columns)}.")
        for key in keys:
            if key in self.vector_columns and not (is_finite := np.isfinite(self.inputs[key][:])).all():
                episode_index, row = _locate_row(self.frame_offsets, np.argwhere(~is_finite)[0, 0])
                raise ValueError(
                    f"{key!r} is NaN or infinite at frame {row} of episode {episode_index}; expected finite values."
                )
        default_keys = tuple(key for key in self.default_keys if key in keys)
        return replace(self, inputs={key: self.inputs[key] for key in keys}, default_keys=default_keys)

    def get_episode(self, episode_index: int) -> EpisodeData:
        """Read every input of one episode, and its actions. A negative index counts from the end."""
        if not -len(self) <= episode_index < len(self):
            raise IndexError(f"episode_index must be from {-len(self)} to {len(self) - 1}, got {episode_index}.")
        episode_index %= len(self)
        rows = self.get_frame_slice(episode_index)
        observations = {key: column[rows] for key, column in self.columns.items()}
        return EpisodeData(observations, self.get_episode_actions(episode_index))

    def get_frame_slice(self, episode_index: int) -> slice:
        """Return one episode's rows in `frames` and `inputs`."""
        return slice(*self.frame_offsets[episode_index : episode_index + 2].tolist())

    def get_episode_actions(self, episode_index: int) -> np.ndarray:
        start, stop = self.action_offsets[episode_index : episode_index + 2]
        return self.actions[start:stop]

    def get_actions(self, episode_indices: np.ndarray) -> np.ndarray:
        """Return the concatenated actions of these episodes, in the dataset's order."""
        is_selected = np.isin(np.arange(len(self)), episode_indices)
        return self.actions[np.repeat(is_selected, self.episode_lengths)]

    def split_episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training episodes and of the held-out episodes, which are the last."""
        episode_indices = np.arange(len(self))
        held_out_count = self.held_out_count or max(MIN_HELD_OUT_COUNT, round(HELD_OUT_FRACTION * len(self)))
        return episode_indices[:-held_out_count], episode_indices[-held_out_count:]


def _locate_row(offsets: np.ndarray, row: np.integer) -> tuple[int, int]:
    """Return the index of the episode that holds `row`, and the row's index within it."""
    episode_index = int(np.searchsorted(offsets, row, side="right")) - 1
    return episode_index, int(row - offsets[episode_index])


def validate_row_count(name: str, row_count: int, expected_row_count: int) -> None:
    if row_count != expected_row_count:
        raise ValueError(f"{name} has {row_count} rows, but episode_lengths requires {expected_row_count}.")
