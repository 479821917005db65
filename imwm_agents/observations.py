"""Validation of observations, and conversion of their images to the layout and size that an agent takes."""

import operator
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from gymnasium import spaces

from imwm_envs.images import is_channel_first
from imwm_envs.spaces import (
    FRAME_KEY,
    GOAL_PREFIX,
    OBSERVATION_KEYS,
    get_goal_key,
    get_image_space,
    holds_images,
    validate_input_key,
)

MAX_RESIZE_CHANNEL_COUNT = 4  # in one call of OpenCV's area filter


class FurtherInputs(NamedTuple):
    """A batch of the inputs beside the first camera, in the agent's order."""

    pairs: tuple[np.ndarray, ...] = ()
    """Each input's present value and goal, (B, 2, ...). The present value stands in for an absent goal."""
    has_goal: tuple[bool, ...] = ()


def get_channel_last_shape(image_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return one image's shape with its channel axis, if it has one, last."""
    return (*image_shape[1:], image_shape[0]) if is_channel_first(image_shape) else tuple(image_shape)


def ensure_channel_axis(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Return (height, width, channels) for a shape that is either that or (height, width)."""
    return shape[0], shape[1], shape[2] if len(shape) == 3 else 1


def get_image_shape(space: spaces.Space) -> tuple[int, ...]:
    """Return the (height, width) or (height, width, channels) of a pixel goal task's images."""
    return get_channel_last_shape(get_image_space(space).shape)


def get_input_shapes(space: spaces.Space, observation_keys: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the inputs beside the first camera, by key. An image's channel axis is last."""
    if isinstance(observation_keys, str) or FRAME_KEY not in observation_keys:
        raise ValueError(f"observation_keys must be a tuple that contains {FRAME_KEY!r}, got {observation_keys!r}.")
    if len(set(observation_keys)) < len(observation_keys):
        raise ValueError(f"observation_keys must be distinct, got {observation_keys!r}.")
    subspaces = space.spaces if isinstance(space, spaces.Dict) else {}
    shapes = {}
    for key in observation_keys:
        if key == FRAME_KEY:
            continue
        validate_input_key(key)
        if key not in subspaces:
            raise ValueError(f"The observation space of env lacks the input {key!r}; it has {list(subspaces)}.")
        subspace = subspaces[key]
        if not (isinstance(subspace, spaces.Box) and (len(subspace.shape) == 1 or holds_images(subspace))):
            raise ValueError(f"The space of {key!r} must be a Box of vectors or of uint8 images, got {subspace}.")
        shapes[key] = get_channel_last_shape(subspace.shape)
    return shapes


def read_inputs(
    observation: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], batch_size: int
) -> FurtherInputs:
    """Validate the further inputs of an observation that `read_observation` has accepted.

    :param shapes: from `get_input_shapes`.
    """
    if not shapes:
        return FurtherInputs()
    if missing_keys := [key for key in shapes if observation.get(key) is None]:
        raise ValueError(f"observation lacks the agent's inputs {missing_keys}; it has {list(observation)}.")
    known_keys = {get_goal_key(key) for key in observation}
    if unknown_keys := [key for key in observation if key.startswith(GOAL_PREFIX) and key not in known_keys]:
        raise ValueError(  # goals are optional, so a misspelled one would be ignored
            f"observation has the goals {unknown_keys} without their inputs; expected any of "
            f"{[get_goal_key(key) for key in (FRAME_KEY, *shapes)]}."
        )
    pairs = []
    has_goal = []
    for key, shape in shapes.items():
        goal_key = get_goal_key(key)
        has_goal.append(observation.get(goal_key) is not None)
        current = _read_input(key, observation[key], shape, batch_size)
        goal = _read_input(goal_key, observation[goal_key], shape, batch_size) if has_goal[-1] else current
        pairs.append(np.stack([current, goal], axis=1))
    return FurtherInputs(tuple(pairs), tuple(has_goal))


def _read_input(key: str, value: Any, shape: tuple[int, ...], batch_size: int) -> np.ndarray:
    if len(shape) == 1:
        values = _read_vectors(key, value, shape[0])
    else:
        images = _read_images(key, value, shape)
        values = resize_images(images if images.ndim == 4 else images[None], shape[:2])
    if len(values) != batch_size:
        raise ValueError(f"{key!r} must have the batch size of {FRAME_KEY!r}, {batch_size}, got {len(values)}.")
    return values


def _read_vectors(key: str, value: Any, size: int) -> np.ndarray:
    vectors = _convert_to_array(value)
    if vectors.dtype.kind not in "fiub" or vectors.ndim not in (1, 2) or vectors.shape[-1] != size:
        raise ValueError(
            f"{key!r} must be {size} real numbers, alone or in a batch, got {vectors.dtype} of shape {vectors.shape}."
        )
    if not (np.abs(vectors) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{key!r} must be finite, got {vectors}. Omit the key of a goal that is unknown.")
    return vectors.reshape(-1, size).astype(np.float32)


def _convert_to_array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)  # a tensor on any device


def read_observation(
    observation: Any, shape: tuple[int, ...], bilinear: bool = False
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Validate one observation or a batch of them, and resize its images to `shape`.

    :param shape: the expected image shape, from `get_image_shape`.
    :param bilinear: see `resize_images`.
    :return: the frames and the goals as uint8 (B, height, width, channels), and whether `observation` is a batch.
    """
    if not isinstance(observation, Mapping):
        hint = " Unpack `obs, info = env.reset()` first." if isinstance(observation, tuple) else ""
        raise ValueError(
            f"observation must be a dict with the keys {OBSERVATION_KEYS}, got {type(observation).__name__}.{hint}"
        )
    if missing_keys := [key for key in OBSERVATION_KEYS if key not in observation]:
        raise ValueError(f"observation lacks the keys {missing_keys}; it has {list(observation)}.")
    frame_key, goal_key = OBSERVATION_KEYS
    frames = _read_images(frame_key, observation[frame_key], shape)
    goals = _read_images(goal_key, observation[goal_key], shape)
    if frames.shape[:-3] != goals.shape[:-3]:
        raise ValueError(
            f"{frame_key!r} and {goal_key!r} must form pairs of images, got shapes {frames.shape} and {goals.shape}."
        )
    if not frames.size:
        raise ValueError(
            f"observation must hold 1 or more pairs of images, got an empty batch of shape {frames.shape}."
        )
    is_batch = frames.ndim == 4
    frames, goals = (
        resize_images(images if is_batch else images[None], shape[:2], bilinear) for images in (frames, goals)
    )
    return frames, goals, is_batch


def resize_images(images: np.ndarray, size: tuple[int, ...], bilinear: bool = False) -> np.ndarray:
    """Resize uint8 (B, height, width, channels) to a contiguous array with the height and width `size`.

    :param bilinear: use the antialiased bilinear filter of LeWM's training. The default is area averaging, which is
        what `collect` and `PixelGoal` apply to renders.
    """
    if images.shape[1:3] == size:
        return np.ascontiguousarray(images)
    if bilinear:
        import torch  # collection workers import this module, and start faster without torch

        planes = torch.from_numpy(np.require(images, requirements=["C", "W"])).permute(0, 3, 1, 2)
        planes = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)
        return planes.permute(0, 2, 3, 1).contiguous().numpy()
    interpolation = cv2.INTER_AREA if images.shape[1] >= size[0] else cv2.INTER_LINEAR
    # OpenCV would copy a channel-first image, but not its single planes.
    group_size = 1 if images.strides[3] > images.strides[2] > 0 else MAX_RESIZE_CHANNEL_COUNT
    resized = np.empty((len(images), *size, images.shape[3]), np.uint8)
    for index, start in product(range(len(images)), range(0, images.shape[3], group_size)):
        channels = slice(start, start + group_size)
        group = cv2.resize(images[index, ..., channels], size[::-1], interpolation=interpolation)
        resized[index, ..., channels] = np.atleast_3d(group)
    return resized


def is_resizable(actual_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether two channel-last shapes have equal channels and aspect ratios, within one pixel of the smaller image."""
    if len(actual_shape) != len(shape) or actual_shape[2:] != shape[2:] or 0 in actual_shape:
        return False
    return abs(actual_shape[0] * shape[1] - actual_shape[1] * shape[0]) <= max(*actual_shape[:2], *shape[:2])


def describe_shape_mismatch(name: str, actual_shape: tuple[int, ...], shape: tuple[int, ...]) -> str:
    return (
        f"{name} has shape {actual_shape}, but this agent takes {shape} or another size with the same aspect ratio "
        f"and channels, alone or in a batch. Crop the images to a height and width of {shape[0]}:{shape[1]}, and "
        "convert their channels if those differ."
    )


def _read_images(key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return a view of one image or a batch, at its own size, with its channel axis last."""
    images = _convert_to_array(value)
    if images.dtype != np.uint8:
        raise ValueError(f"{key!r} must be a uint8 image with values from 0 to 255, got dtype {images.dtype}.")
    # The agent's number of axes tells a batch from one image, and its channel count locates the channel axis.
    if images.ndim in (len(shape), len(shape) + 1):
        if images.shape[-3:] == shape and len(shape) == 3:  # the usual case, which runs at every step
            return images
        layouts = [images[..., None]] if len(shape) == 2 else [images, np.moveaxis(images, -3, -1)]
        expected_shape = ensure_channel_axis(shape)
        for is_match in (operator.eq, is_resizable):
            for layout in layouts:
                if is_match(layout.shape[-3:], expected_shape):
                    return layout
    raise ValueError(describe_shape_mismatch(repr(key), images.shape, shape))
