"""Rendering without OpenGL. Edges are antialiased: the encoder reads positions to a fraction of a pixel."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

OVERSAMPLING = 4
FRACTION_BITS = 8

type Color = Sequence[float]


class Canvas:
    """An image that is rasterized oversampled and then downsampled. Coordinates run from 0 to 1, with y down."""

    def __init__(self, size: int, color: Color) -> None:
        self._pixels = np.full((size * OVERSAMPLING, size * OVERSAMPLING, 3), color, np.uint8)

    def copy(self) -> Canvas:
        duplicate = object.__new__(Canvas)
        duplicate._pixels = self._pixels.copy()
        return duplicate

    def fill(self, points: np.ndarray, color: Color) -> None:
        """Fill the convex hull of (N, 2) points."""
        cv2.fillConvexPoly(self._pixels, self._compute_hull(points), color, cv2.LINE_AA, FRACTION_BITS)

    def paste(self, source: Canvas, regions: Iterable[np.ndarray]) -> None:
        """Copy the pixels of `source` within the convex hull of each region's (N, 2) points."""
        mask = np.zeros(self._pixels.shape[:2], np.uint8)
        for points in regions:
            cv2.fillConvexPoly(mask, self._compute_hull(points), (1,), cv2.LINE_8, FRACTION_BITS)
        cv2.copyTo(source._pixels, mask, self._pixels)

    def _compute_hull(self, points: np.ndarray) -> np.ndarray:
        fixed_point_vertices = ((points * len(self._pixels) - 0.5) * 2**FRACTION_BITS).astype(np.int32)
        return cv2.convexHull(fixed_point_vertices)

    def to_image(self) -> np.ndarray:
        image: np.ndarray = self._pixels
        while len(image) * OVERSAMPLING > len(self._pixels):  # OpenCV has a fast path for a factor of 2
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return image


CIRCLE = np.array([(np.cos(angle), np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 24, endpoint=False)])


def make_rectangle(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float64)
