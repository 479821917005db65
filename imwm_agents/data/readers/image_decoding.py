"""Decoding of the JPEG and PNG images in a table's binary column."""

import cv2
import numpy as np


def decode_image(content: bytes | None, channel_count: int | None = None) -> np.ndarray:
    """Return uint8 (height, width, channels), in gray or RGB.

    :param channel_count: 1 or 3. None keeps a gray image gray.
    """
    color_flag = {None: cv2.IMREAD_ANYCOLOR, 1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}[channel_count]
    if not content:
        raise ValueError("An image is empty; expected an embedded JPEG or PNG file.")
    flags = color_flag | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if image is None:
        raise ValueError("An image is corrupt; expected a JPEG or PNG file.")
    if image.dtype != np.uint8:
        raise ValueError(f"An image has dtype {image.dtype}; expected uint8. Depth maps are not supported.")
    return image[..., None] if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
