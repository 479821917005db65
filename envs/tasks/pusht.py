"""Push-T: a round pusher moves a T-shaped block."""

import cmath
from collections.abc import Iterator
from functools import cache
from typing import Any

import cv2
import numpy as np
import pymunk

from imwm_envs.rendering.canvas import CIRCLE, Canvas, Color, make_rectangle
from imwm_envs.simulator import Challenge, Simulator, wrap_angle

ARENA_SIZE = 512
WALLS = make_rectangle(5, 5, 506, 506)
BLOCK_POLYGONS = (make_rectangle(-60, 0, 60, 30), make_rectangle(-15, 30, 15, 120))
CENTER_OF_GRAVITY = (0, 45)
PUSHER_RADIUS = 15
ACTION_SCALE = 100
STIFFNESS = 100
DAMPING = 20
SUBSTEPS = 10
SUBSTEP_SECONDS = 0.01
CLASSIC_STEP_LIMIT = 300
GREEN_POSE = np.array([256, 256, np.pi / 4])  # the benchmark renders a T here, regardless of the goal
CLASSIC_PUSHER = (290, 220)  # the pusher's position in the classic goal image, clear of the block
PUSHER_COLOR = (78, 126, 255)
BLOCK_COLOR = (143, 163, 184)
WALL_COLOR = (211, 211, 211)
GREEN = (144, 238, 144)


class PushT(Simulator):
    action_size = 2
    state_size = 7
    episode_length = 100
    steps_per_second = 10
    goal_coordinates = slice(5)
    strict_step_count = 3

    def get_state(self) -> np.ndarray:
        pusher = self._pusher
        block = self._block
        return np.array([*pusher.position, *block.position, block.angle % (2 * np.pi), *pusher.velocity])

    def set_state(self, state: np.ndarray) -> None:
        self._initial_state = state.copy()
        self._actions: list[list[float]] = []
        self._space = space = pymunk.Space()
        space.damping = 0
        corners = WALLS.tolist()
        for first, second in ((3, 0), (0, 1), (1, 2), (3, 2)):  # the benchmark's order, which affects the solver
            space.add(pymunk.Segment(space.static_body, corners[first], corners[second], 2))
        self._pusher = pusher = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
        pusher.position = state[:2].tolist()
        pusher.velocity = state[5:].tolist()
        space.add(pusher, pymunk.Circle(pusher, PUSHER_RADIUS))
        self._block = block = pymunk.Body(mass=1, moment=3000)
        block.center_of_gravity = CENTER_OF_GRAVITY
        block.angle = state[4]  # first, because rotating about the center of gravity moves the position
        block.position = state[2:4].tolist()
        space.add(block, *(pymunk.Poly(block, polygon.tolist()) for polygon in BLOCK_POLYGONS))

    def snapshot(self) -> tuple[np.ndarray, np.ndarray]:
        # pymunk cannot copy its contact cache exactly, so `restore` replays the episode.
        return self._initial_state.copy(), np.array(self._actions)

    def restore(self, snapshot: tuple[np.ndarray, np.ndarray]) -> None:
        initial_state, actions = snapshot
        self.set_state(initial_state)
        for action in actions:
            self.step(action)

    def step(self, action: np.ndarray) -> list[np.ndarray]:
        self._actions.append(action.tolist())
        pusher = self._pusher
        position = complex(*pusher.position)
        velocity = complex(*pusher.velocity)
        target = position + ACTION_SCALE * complex(*action)
        for _ in range(SUBSTEPS):
            velocity += (STIFFNESS * (target - position) - DAMPING * velocity) * SUBSTEP_SECONDS
            pusher.velocity = velocity.real, velocity.imag
            self._space.step(SUBSTEP_SECONDS)
            position += velocity * SUBSTEP_SECONDS  # nothing can deflect a kinematic body
        return [self.get_state()]

    def randomize(self, rng: np.random.Generator) -> None:
        pose = [*rng.uniform(50, 450, 2), *rng.uniform(100, 400, 2), rng.uniform(0, 2 * np.pi)]
        self.set_state(np.array([*pose, 0, 0]))

    def demonstrate(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        action = 0j
        while True:
            action_norm = rng.uniform(0.2, 0.45)
            for waypoint in self._generate_push_waypoints(rng):
                x = min(max(waypoint.real, 20), ARENA_SIZE - 20)
                y = min(max(waypoint.imag, 20), ARENA_SIZE - 20)
                heading = (complex(x, y) - complex(*self._pusher.position)) / ACTION_SCALE
                desired_action = heading * min(1, action_norm / (abs(heading) + 1e-9))
                action += 0.5 * (desired_action - action) + complex(*rng.normal(0, 0.03, 2))
                yield np.array([action.real, action.imag])

    def _generate_push_waypoints(self, rng: np.random.Generator) -> Iterator[complex]:
        """Yield waypoints that circle the block to a random side, then push through a random point of it."""

        def transform_block_point(point: tuple[float, float]) -> complex:
            return complex(*self._block.local_to_world(point))

        def get_pusher_position() -> complex:
            return complex(*self._pusher.position)

        center = transform_block_point(CENTER_OF_GRAVITY)
        sides = cmath.phase(get_pusher_position() - center) + rng.uniform(-2.5, 2.5, 2)
        # The better of two sides, which keeps the block from ending up in a corner.
        side = min(sides, key=lambda angle: abs(center - cmath.rect(50, angle) - complex(ARENA_SIZE, ARENA_SIZE) / 2))
        radius = rng.uniform(85, 115)
        for _ in range(25):
            center = transform_block_point(CENTER_OF_GRAVITY)
            bearing = cmath.phase(get_pusher_position() - center)
            angle_error = wrap_angle(side - bearing)
            if abs(angle_error) < 0.25 and abs(get_pusher_position() - center) < radius + 30:
                break
            yield center + cmath.rect(radius, bearing + min(max(angle_error, -0.5), 0.5))
        polygon = BLOCK_POLYGONS[rng.integers(2)]
        contact = transform_block_point(tuple(rng.uniform(polygon[0], polygon[2])))
        direction = cmath.rect(1, cmath.phase(contact - get_pusher_position()))
        end = contact + direction * rng.uniform(0, 70)
        for _ in range(20):
            yield get_pusher_position() + direction * ACTION_SCALE
            if ((end - get_pusher_position()) / direction).real < 10:
                break

    def is_goal_reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        error = achieved - desired
        return (np.linalg.norm(error[..., :4], axis=-1) < 20) & (np.abs(wrap_angle(error[..., 4])) < np.pi / 9)

    def meets_strict_rule(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        error = state - goal_state
        return bool(np.linalg.norm(error[2:4]) <= 10 and abs(wrap_angle(error[4])) <= np.radians(10))

    def get_challenges(self) -> dict[str, Challenge]:
        return {"classic": Challenge(self._sample_classic_episode, CLASSIC_STEP_LIMIT, _compute_coverage_info)}

    def _sample_classic_episode(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        self.randomize(rng)
        return self.get_state(), np.array([*CLASSIC_PUSHER, *GREEN_POSE, 0, 0])

    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        canvas = _render_background(size).copy()
        canvas.fill((state[:2] + PUSHER_RADIUS * CIRCLE) / ARENA_SIZE, PUSHER_COLOR)
        _render_block(canvas, state[2:5], BLOCK_COLOR)
        return canvas.to_image()


def get_block_vertices(pose: np.ndarray) -> list[np.ndarray]:
    """Return the vertices of the T's two rectangles, for its x, y and angle."""
    cos = np.cos(pose[2])
    sin = np.sin(pose[2])
    return [pose[:2] + polygon @ np.array([[cos, sin], [-sin, cos]]) for polygon in BLOCK_POLYGONS]


def _compute_coverage_info(state: np.ndarray) -> dict[str, Any]:
    """Apply the classic rule: the block covers more than 95% of the green T."""
    block = np.array(get_block_vertices(state[2:5]), np.float32)
    green = np.array(get_block_vertices(GREEN_POSE), np.float32)
    covered_area = sum(cv2.intersectConvexConvex(polygon, target)[0] for polygon in block for target in green)
    coverage = min(covered_area / sum(map(cv2.contourArea, green)), 1.0)
    return {"is_success": coverage > 0.95, "coverage": coverage}


def _render_block(canvas: Canvas, pose: np.ndarray, color: Color) -> None:
    for polygon in get_block_vertices(pose):
        canvas.fill(polygon / ARENA_SIZE, color)


@cache
def _render_background(size: int) -> Canvas:
    canvas = Canvas(size, (255, 255, 255))
    canvas.fill(make_rectangle(3, 3, 508, 508) / ARENA_SIZE, WALL_COLOR)
    canvas.fill(make_rectangle(8, 8, 503, 503) / ARENA_SIZE, (255, 255, 255))
    _render_block(canvas, GREEN_POSE, GREEN)
    return canvas
