"""Two-Room: a dot in two rooms that are joined by a door."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import cv2
import numpy as np

from imwm_envs.simulator import REFERENCE_SIZE, Simulator

ARENA_SIZE = 224
MIN_POSITION = 21.0  # of the dot's center
MAX_POSITION = 203.0
WALL_LEFT = 100.0  # the wall is widened by the dot's radius
WALL_RIGHT = 124.0
DOOR = np.array([112.0, 49.0])
DOOR_HALF_WIDTH = 15.75
SPEED = 5.0
DOT_STD = 7.0


class TwoRoom(Simulator):
    action_size = 2
    state_size = 2
    episode_length = 100
    steps_per_second = 10
    goal_coordinates = slice(2)
    strict_step_count = 1

    def get_state(self) -> np.ndarray:
        return self._position.copy()

    def set_state(self, state: np.ndarray) -> None:
        self._position = state.copy()

    snapshot = get_state

    def restore(self, snapshot: np.ndarray) -> None:
        self.set_state(snapshot)

    def step(self, action: np.ndarray) -> list[np.ndarray]:
        self._position = _step_position(self._position, action)
        return [self.get_state()]

    def simulate_candidates(self, snapshot: np.ndarray, actions: np.ndarray) -> np.ndarray:
        positions = accumulate(actions.transpose(1, 2, 0), _step_position, initial=snapshot[:, None])
        return np.array(list(positions)[1:]).transpose(2, 0, 1)

    def randomize(self, rng: np.random.Generator) -> None:
        self._position = _sample_free_position(rng)

    def demonstrate(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        target = _sample_free_position(rng)
        action = None
        while True:
            while self.is_goal_reached(self._position, target):
                target = _sample_free_position(rng)
            if action is None or rng.random() >= 0.05:
                is_in_other_room = _are_in_opposite_rooms(self._position, target)
                waypoint = DOOR if is_in_other_room and np.hypot(*(DOOR - self._position)) > 10.5 else target
                heading = waypoint - self._position
                action = (heading / np.hypot(*heading) + rng.normal(0, 2, 2)).clip(-1, 1)
            yield action

    def is_goal_reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.linalg.norm(achieved - desired, axis=-1) < 16

    def meets_strict_rule(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        return bool(np.linalg.norm(state - goal_state) <= 8) and not _are_in_opposite_rooms(state, goal_state)

    def is_strict_episode(self, start: np.ndarray, goal_state: np.ndarray) -> bool:
        return _are_in_opposite_rooms(start, goal_state)

    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        background, pixel_centers = _render_background(size)
        horizontal_profile, vertical_profile = np.exp(-0.5 * ((pixel_centers - state[:, None]) / DOT_STD) ** 2).astype(
            np.float32
        )
        dot = vertical_profile[:, None] * horizontal_profile
        masked_background = background * (1 - dot)
        return cv2.convertScaleAbs(cv2.merge([masked_background + 255 * dot, masked_background, masked_background]))


class ReferenceTwoRoom(TwoRoom):
    image_size = REFERENCE_SIZE


def _are_in_opposite_rooms(first: np.ndarray, second: np.ndarray) -> bool:
    return bool((first[0] < DOOR[0]) != (second[0] < DOOR[0]))


def _step_position(position: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Apply one action, for x and y along the first axis and any number of dots along a second."""
    next_position = (position + SPEED * action.clip(-1, 1)).clip(MIN_POSITION, MAX_POSITION)
    x, y = next_position
    at_wall = abs(y - DOOR[1]) > DOOR_HALF_WIDTH
    from_left = at_wall & (position[0] < DOOR[0]) & (x > WALL_LEFT)
    from_right = at_wall & (position[0] >= DOOR[0]) & (x < WALL_RIGHT)
    next_position[0] = np.where(from_left, WALL_LEFT - 0.5, np.where(from_right, WALL_RIGHT + 0.5, x))
    return next_position


def _sample_free_position(rng: np.random.Generator) -> np.ndarray:
    while True:
        point = rng.uniform(MIN_POSITION, MAX_POSITION, 2)
        if not WALL_LEFT <= point[0] <= WALL_RIGHT:
            return point


@cache
def _render_background(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the gray levels of the empty arena, and the arena coordinate of each pixel's center."""
    image = np.full((ARENA_SIZE, ARENA_SIZE), 255, np.float32)
    image[:35, 107:118] = image[64:, 107:118] = 0
    for border in (slice(10, 14), slice(210, 214)):
        image[border] = image[:, border] = 0
    pixel_centers = (np.arange(size) + 0.5) * ARENA_SIZE / size - 0.5
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA), pixel_centers
