"""Chroma keying: the fraction of each pixel that shows the backdrop, estimated from colors alone."""

from functools import reduce

import cv2
import numpy as np

# In levels, as the largest difference in any channel.
KEY_TOLERANCE = 8
MAX_KEY_DISTANCE = 26  # from a further key color to an earlier one
MAX_KEY_HUE_CHANGE = 12  # the range of that difference over the channels
FLAT_TOLERANCE = 3
HISTOGRAM_BIN_WIDTH = 8

MAX_KEY_COUNT = 8
MIN_KEY_AREA = 0.02  # of the image
EDGE_RADIUS = 3  # in pixels of a 64 px image


def find_key_colors(frame: np.ndarray) -> np.ndarray:
    """Return the frame's most frequent color, then frequent colors near it, such as a checkerboard's second tone.

    :param frame: uint8 (height, width, channels).
    :return: float32 (keys, channels).
    """
    pixels = frame.reshape(-1, frame.shape[2])
    bin_counts = (256 // HISTOGRAM_BIN_WIDTH,) * frame.shape[2]
    bin_indices = np.ravel_multi_index(tuple(pixels.T // HISTOGRAM_BIN_WIDTH), bin_counts)
    keys: list[np.ndarray] = []
    is_candidate = np.ones(len(pixels), bool)
    is_keyed = np.zeros(len(pixels), bool)
    is_similar = np.zeros(len(pixels), bool)
    planes = pixels.T.astype(np.float32, order="C")
    while len(keys) < MAX_KEY_COUNT and is_candidate.any():
        is_in_mode = is_candidate & (bin_indices == np.bincount(bin_indices[is_candidate]).argmax())
        key = np.median(pixels[is_in_mode], axis=0).astype(np.float32)
        offsets = planes - key[:, None]
        distance = np.abs(offsets).max(axis=0)
        if keys and (is_candidate & (distance <= KEY_TOLERANCE)).mean() < MIN_KEY_AREA:
            break
        keys.append(key)
        is_keyed |= distance <= KEY_TOLERANCE
        is_similar |= (distance <= MAX_KEY_DISTANCE) & (np.ptp(offsets, axis=0) <= MAX_KEY_HUE_CHANGE)
        is_candidate = is_similar & ~is_keyed
    return np.array(keys)


def compute_backdrop_coverage(image: np.ndarray, key_colors: np.ndarray, pixel_scale: float) -> np.ndarray:
    """Return the backdrop's fraction of each pixel of a float32 image, as (height, width, 1).

    An antialiased pixel lies between the backdrop and an adjacent object, so the object's fraction is the ratio of
    their distances from the key colors. A threshold would leave a halo of the old backdrop.
    """
    distance = np.maximum(_compute_key_distance(image, key_colors) - KEY_TOLERANCE, 0)
    edge_window = _make_window(EDGE_RADIUS * pixel_scale)
    coverage = 1 - distance / np.maximum(cv2.dilate(distance, edge_window), KEY_TOLERANCE)
    is_near_backdrop = cv2.erode(distance, edge_window) == 0
    # A uniform area is an object's interior, even if an object of higher contrast is adjacent.
    flat_window = _make_window(pixel_scale)
    local_range = cv2.morphologyEx(distance, cv2.MORPH_GRADIENT, flat_window)
    is_uniform = cv2.erode(local_range, flat_window) <= FLAT_TOLERANCE
    is_interior = (distance > KEY_TOLERANCE) & (is_uniform | ~is_near_backdrop)
    coverage[is_interior] = 0
    return coverage[..., None]


def _compute_key_distance(image: np.ndarray, key_colors: np.ndarray) -> np.ndarray:
    planes = np.ascontiguousarray(np.moveaxis(image, 2, 0))
    return reduce(np.minimum, (np.abs(planes - key[:, None, None]).max(axis=0) for key in key_colors))


def _make_window(radius: float) -> np.ndarray:
    side = 2 * max(round(radius), 1) + 1
    return np.ones((side, side), np.uint8)
