"""Perspective projection of convex shapes, for a camera that moves among them."""

import numpy as np

NEAR_DISTANCE = 0.01  # in meters


class PinholeCamera:
    """Projects to `Canvas` coordinates.

    :param rotation: the camera's axes as columns, in MuJoCo's convention: right, up and backward.
    :param field_of_view: in degrees.
    """

    def __init__(self, position: np.ndarray, rotation: np.ndarray, field_of_view: float) -> None:
        self.position = position
        focal_length = 0.5 / np.tan(np.radians(field_of_view) / 2)
        self._projection = rotation * [focal_length, -focal_length, -1]
        right, down, forward = self._projection.T
        # The inward normals of the view frustum's four sides and of its near plane.
        self._normals = np.array(
            [forward / 2 + right, forward / 2 - right, forward / 2 + down, forward / 2 - down, forward]
        )

    def project_shapes(self, shapes: np.ndarray) -> dict[int, np.ndarray]:
        """Project the convex hulls of (shapes, points, 3), clipped at the near plane.

        :return: by index, (N, 2) points whose convex hull is the shape's outline. Culled shapes are absent.
        """
        offsets = shapes - self.position
        plane_distances = (self._normals @ offsets.mT).max(axis=2)
        is_visible = (plane_distances > [0, 0, 0, 0, NEAR_DISTANCE]).all(axis=1)
        outlines = {}
        for index in np.flatnonzero(is_visible).tolist():
            points = _clip_at_near_plane(offsets[index] @ self._projection)
            outlines[index] = 0.5 + points[:, :2] / points[:, 2:]
        return outlines


def _clip_at_near_plane(points: np.ndarray) -> np.ndarray:
    """Return points whose convex hull is the part of the hull of `points` beyond the near plane."""
    is_beyond = points[:, 2] > NEAR_DISTANCE
    if is_beyond.all():
        return points
    far_points = points[is_beyond]
    # The segments between all pairs include the hull's edges, and the others lie inside it.
    segments = points[~is_beyond][:, None] - far_points
    fractions = (NEAR_DISTANCE - far_points[:, 2]) / segments[..., 2]
    return np.vstack([far_points, *(far_points + fractions[..., None] * segments)])
