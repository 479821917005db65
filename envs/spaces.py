"""The observation keys and spaces of pixel goal tasks."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

OBSERVATION_KEYS = ("observation", "desired_goal")
FRAME_KEY, GOAL_KEY = OBSERVATION_KEYS  # of the first camera
GOAL_PREFIX = "desired_"
PROPRIO_KEY = "proprio"
MAX_MAGNITUDE = 1e9  # finite, because Gymnasium's checker warns of infinite bounds

type Observation = dict[str, np.ndarray]


def get_goal_key(key: str) -> str:
    """Return the key under which an observation holds the goal for the input `key`."""
    return GOAL_KEY if key == FRAME_KEY else GOAL_PREFIX + key


def validate_input_key(key: object) -> None:
    """Raise ValueError unless `key` can name an input beside the first camera."""
    if not isinstance(key, str) or key in ("", FRAME_KEY, "goal") or key.startswith(GOAL_PREFIX):
        raise ValueError(
            f"A further input's key must be a string other than {FRAME_KEY!r} and 'goal' that does not start with "
            f"{GOAL_PREFIX!r}, got {key!r}."
        )


def make_input_space(shape: tuple[int, ...]) -> spaces.Box:
    """Make the space of a float32 vector, or of a uint8 image if `shape` has several axes."""
    if len(shape) == 1:
        return spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, shape, np.float32)
    return spaces.Box(0, 255, shape, np.uint8)


def make_pixel_goal_space(
    image_shape: tuple[int, ...], input_shapes: Mapping[str, tuple[int, ...]] | None = None
) -> spaces.Dict:
    """:param input_shapes: the shapes of further inputs by key, each of which gets a goal too."""
    shapes = {FRAME_KEY: image_shape, **(input_shapes or {})}
    return spaces.Dict({name: make_input_space(shapes[key]) for key in shapes for name in (key, get_goal_key(key))})


def get_image_space(space: spaces.Space) -> spaces.Box:
    """Return the space of a pixel goal task's frames and goals, or raise ValueError for any other task."""
    subspaces = space.spaces if isinstance(space, spaces.Dict) else {}
    frame_space, goal_space = (subspaces.get(key) for key in OBSERVATION_KEYS)
    if not (isinstance(frame_space, spaces.Box) and holds_images(frame_space) and frame_space == goal_space):
        raise ValueError(
            f"observation_space must be a Dict with equal uint8 image spaces under {OBSERVATION_KEYS}, got {space}. "
            "imwm_envs.PixelGoal creates such a task from any environment that renders images."
        )
    return frame_space


def make_state_goal_space(state_size: int, goal_size: int) -> spaces.Dict:
    """Make the three-key space that SB3's HER expects."""
    state_key, goal_key = OBSERVATION_KEYS
    sizes = {state_key: state_size, "achieved_goal": goal_size, goal_key: goal_size}
    return spaces.Dict(
        {key: spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, (size,), np.float64) for key, size in sizes.items()}
    )


def make_observation(current: np.ndarray, goal: np.ndarray) -> Observation:
    return dict(zip(OBSERVATION_KEYS, (current, goal), strict=True))


def holds_images(space: spaces.Box) -> bool:
    return space.dtype == np.uint8 and len(space.shape) in (2, 3)


def make_goal_observation(inputs: Mapping[str, np.ndarray], goal_inputs: Mapping[str, np.ndarray]) -> Observation:
    """Combine the current inputs with copies of the goal's, which are passed under the inputs' own keys."""
    return {**inputs, **{get_goal_key(key): value.copy() for key, value in goal_inputs.items()}}


def is_input_key(key: object) -> bool:
    """Whether an observation's key names a current input, and neither a goal nor Gymnasium's `achieved_goal`."""
    return isinstance(key, str) and key not in ("", "goal", "achieved_goal") and not key.startswith(GOAL_PREFIX)
