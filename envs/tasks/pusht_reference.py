"""Push-T as the benchmark renders it: aliased, outlined shapes at 512 px, resized bilinearly."""

from functools import cache

import cv2
import numpy as np

from imwm_envs.simulator import REFERENCE_SIZE
from imwm_envs.tasks import pusht

PUSHER_OUTLINE_COLOR = (65, 105, 225)
BLOCK_OUTLINE_COLOR = (119, 136, 153)


class ReferencePushT(pusht.PushT):
    image_size = REFERENCE_SIZE

    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        image = _render_background().copy()
        center = _round_to_pixels(state[:2]).tolist()
        cv2.circle(image, center, pusht.PUSHER_RADIUS, PUSHER_OUTLINE_COLOR, cv2.FILLED)
        cv2.circle(image, center, pusht.PUSHER_RADIUS - 4, pusht.PUSHER_COLOR, cv2.FILLED)
        for polygon in map(_round_to_pixels, pusht.get_block_vertices(state[2:5])):
            cv2.fillConvexPoly(image, polygon, pusht.BLOCK_COLOR)
            cv2.polylines(image, [polygon], True, BLOCK_OUTLINE_COLOR, 3)
        return cv2.resize(image, (size, size))


@cache
def _render_background() -> np.ndarray:
    image = np.full((pusht.ARENA_SIZE, pusht.ARENA_SIZE, 3), 255, np.uint8)
    for polygon in pusht.get_block_vertices(pusht.GREEN_POSE):
        cv2.fillConvexPoly(image, _round_to_pixels(polygon), pusht.GREEN)
    cv2.polylines(image, [_round_to_pixels(pusht.WALLS)], True, pusht.WALL_COLOR, 3)
    return image


def _round_to_pixels(points: np.ndarray) -> np.ndarray:
    return points.clip(-(2**14), 2**14).round().astype(np.int32)  # the pusher may be any distance outside
