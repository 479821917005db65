"""Conversion of images to the layout, type and size of an observation."""

from typing import Any

import cv2
import numpy as np

from imwm_envs.validation import validate_integer

MAX_IMAGE_SIZE = 2048
MAX_CHANNEL_COUNT = 4
UNIT_RANGE_TOLERANCE = 1e-3  # for the rounding errors of resized float images
MIN_BYTE_RANGE_PEAK = 32  # a smaller fractional maximum could be an overexposed [0, 1] image

type Size = int | tuple[int, int]


class RenderConverter:
    """Converts an environment's renders to one shape. The first render determines whether they have a depth channel.

    :param size: the side length, or (height, width).
    """

    def __init__(self, first_render: Any, size: Size, grey: bool) -> None:
        first_image = to_uint8_image(first_render)
        self._size = parse_image_size(size)
        self._grey = grey
        self._has_depth = has_depth_channel(first_image)
        self.shape = resize_image(first_image, size, grey).shape

    def convert_render(self, render: Any) -> np.ndarray:
        """Return a uint8 image of `shape`, or raise ValueError if `render` has gained or lost a depth channel."""
        image = to_uint8_image(render)
        resized = resize_image(image, self._size, self._grey, keep_depth=self._has_depth or has_depth_channel(image))
        if resized.shape != self.shape:
            raise ValueError(
                f"env.render() gave {resized.shape[2]} channels, expected {self.shape[2]} as at first. A last channel "
                "that is 255 everywhere counts as alpha; scale depth to [0, 254] to keep it, or render without alpha."
            )
        return resized

    def convert_goal_image(self, image: Any) -> np.ndarray:
        """Return a uint8 image of `shape`, without any depth channel that the renders lack."""
        resized = resize_image(image, self._size, self._grey, keep_depth=self._has_depth)
        if resized.shape != self.shape:
            raise ValueError(f"A goal image must have a depth channel, as env renders, got shape {np.shape(image)}.")
        return resized


def resize_image(image: Any, size: Size, grey: bool, keep_depth: bool | None = None) -> np.ndarray:
    """Convert a rendered image to uint8 (height, width, channels): RGB or gray, then any depth channel.

    :param image: anything that `to_uint8_image` accepts.
    :param size: the side length, or (height, width).
    :param keep_depth: whether to keep the channel after the color channels. None means `has_depth_channel(image)`.
    """
    height, width = parse_image_size(size)
    image = to_uint8_image(image)
    if keep_depth is None:
        keep_depth = has_depth_channel(image)
    image = np.atleast_3d(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
    color, depth = split_color_channels(image)
    if grey and color.shape[2] == 3:
        color = cv2.cvtColor(color, cv2.COLOR_RGB2GRAY)[..., None]
    color = np.broadcast_to(color, (height, width, 1 if grey else 3))
    return np.concatenate([color, depth], axis=2) if keep_depth else color.copy()


def parse_image_size(size: Size) -> tuple[int, int]:
    """Return (height, width) for a side length or a pair."""
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"image_size must be an integer or (height, width), got {size!r}.")
    height, width = np.broadcast_to(size, 2).tolist()
    return validate_integer("image_size", height, MAX_IMAGE_SIZE), validate_integer("image_size", width, MAX_IMAGE_SIZE)


def to_uint8_image(image: Any) -> np.ndarray:
    """Convert an image with values in [0, 1] or [0, 255] to uint8 (height, width, channels).

    :param image: (height, width), or with 1 to 4 channels on the last or the first axis.
    """
    image = _move_channels_last(np.asarray(image))
    if image.dtype == np.uint8:
        return image
    values = image.astype(np.float64)
    if has_unit_range(values):
        return (values * 255).round().astype(np.uint8)
    minimum = values.min()
    maximum = values.max()
    # Fractional values beside a depth channel may be in other units than the colors, such as meters.
    is_bright_color = image.shape[2] in (1, 3) and minimum >= 0 and MIN_BYTE_RANGE_PEAK <= maximum <= 255
    if is_bright_color or has_byte_values(values):
        return values.round().astype(np.uint8)
    raise ValueError(
        f"A {image.dtype} image must have all channels in [0, 1] or all in [0, 255], got values from {minimum:g} to "
        f"{maximum:g}, whose scale is unknown. Convert it to uint8 in render()."
    )


def has_unit_range(images: np.ndarray) -> bool:
    """Whether all values are in [0, 1], within `UNIT_RANGE_TOLERANCE`."""
    return bool(images.min() >= -UNIT_RANGE_TOLERANCE and images.max() <= 1 + UNIT_RANGE_TOLERANCE)


def has_byte_values(images: np.ndarray) -> bool:
    """Whether all values are integers in [0, 255], whatever their dtype."""
    return bool(images.min() >= 0 and images.max() <= 255 and np.array_equal(images, images.round()))


def is_channel_first(image_shape: tuple[int, ...]) -> bool:
    """Return whether one image has the layout (channels, height, width), by its first axis being the shortest."""
    return len(image_shape) == 3 and image_shape[0] < min(image_shape[1:])


def to_channel_last(images: np.ndarray) -> np.ndarray:
    """View a batch of images, with their channel axis first, last or absent, as (B, height, width, channels)."""
    if images.ndim == 3:
        return images[..., None]
    return np.moveaxis(images, 1, -1) if is_channel_first(images.shape[1:]) else images


def has_depth_channel(image: np.ndarray) -> bool:
    """Whether a result of `to_uint8_image` has a channel after its colors, other than an opaque alpha channel."""
    _, depth = split_color_channels(image)
    return bool((depth != 255).any())


def split_color_channels(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a channel-last image's gray or RGB channels, and of the rest."""
    color_count = 3 if image.shape[2] >= 3 else 1
    return image[..., :color_count], image[..., color_count:]


def _move_channels_last(image: np.ndarray) -> np.ndarray:
    if image.size and image.ndim in (2, 3):
        # Unlike a dataset, a render has a channel limit, which also identifies a channel-last image of 1 or 2 rows.
        for candidate in (np.atleast_3d(image), to_channel_last(image[None])[0]):
            if candidate.shape[2] <= MAX_CHANNEL_COUNT:
                return candidate
    raise ValueError(
        f"An image must be (height, width), or have 1 to {MAX_CHANNEL_COUNT} channels on its first or last axis, got "
        f"shape {image.shape}. An environment renders such images when it is made with render_mode='rgb_array'."
    )
