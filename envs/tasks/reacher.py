"""Reacher: dm_control's two-link arm must match a pose."""

import copy
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution

import mujoco
import numpy as np

from imwm_envs.rendering.canvas import CIRCLE, Canvas, make_rectangle
from imwm_envs.rendering.opengl import Camera
from imwm_envs.simulator import REFERENCE_SIZE, wrap_angle
from imwm_envs.tasks.mujoco_simulator import MujocoSimulator

ACTION_REPEAT = 2
TOLERANCE = 0.05
LINK_LENGTH = 0.12
HAND_LENGTH = 0.10
LINK_RADIUS = 0.01
VIEW_WIDTH = 2 * 0.74 * np.tan(np.radians(22.5))  # meters across the benchmark's camera, at the arm's height


class Reacher(MujocoSimulator):
    action_size = 2
    state_size = 4
    episode_length = 200
    steps_per_second = 25
    goal_coordinates = slice(2)
    strict_step_count = 2

    def __init__(self) -> None:
        super().__init__(_load_model())

    def step(self, action: np.ndarray) -> list[np.ndarray]:
        self.data.ctrl = action  # MuJoCo clips it
        visited_states = []
        for _ in range(ACTION_REPEAT):
            mujoco.mj_step(self.model, self.data)
            visited_states.append(self.get_state())
        return visited_states

    def randomize(self, rng: np.random.Generator) -> None:
        shoulder_angle = rng.uniform(-np.pi, np.pi)
        wrist_angle = rng.uniform(*self.model.joint("wrist").range)
        self.set_state(np.array([shoulder_angle, wrist_angle, 0, 0]))

    def demonstrate(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        while True:
            yield rng.uniform(-1, 1, 2)

    def is_goal_reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        error = achieved - desired
        # The shoulder wraps, because an image cannot show a full rotation.
        return (np.abs(wrap_angle(error[..., 0])) < TOLERANCE) & (np.abs(error[..., 1]) < TOLERANCE)

    def meets_strict_rule(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        return bool(abs(_locate_fingertip(state) - _locate_fingertip(goal_state)) <= 0.01)

    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        angles = np.cumsum(state[:2])
        upper_direction, lower_direction = np.stack([np.cos(angles), -np.sin(angles)], axis=1) / VIEW_WIDTH
        shoulder = 0.5 + CIRCLE * LINK_RADIUS / VIEW_WIDTH
        elbow = shoulder + LINK_LENGTH * upper_direction
        canvas = _render_background(size).copy()
        canvas.fill(np.concatenate([shoulder, elbow]), (214, 153, 92))
        canvas.fill(np.concatenate([elbow, elbow + HAND_LENGTH * lower_direction]), (214, 153, 92))
        canvas.fill(elbow + LINK_LENGTH * lower_direction, (214, 122, 61))
        canvas.fill(0.5 + CIRCLE * 0.011 / VIEW_WIDTH, (92, 153, 214))
        return canvas.to_image()


class ReferenceReacher(Reacher):
    image_size = REFERENCE_SIZE

    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        return _create_camera().render_state(state[:2], size)


def _locate_fingertip(state: np.ndarray) -> complex:
    return LINK_LENGTH * np.exp(1j * np.cumsum(state[:2])).sum()


@cache
def _create_camera() -> Camera:
    model = copy.copy(_load_model())
    model.material("target").rgba[3] = 0
    model.light("light").diffuse = 0.7
    return Camera(model, "fixed")


@cache
def _load_model() -> mujoco.MjModel:
    # Located without an import, because importing dm_control's suite searches for an OpenGL backend.
    return mujoco.MjModel.from_xml_path(str(distribution("dm_control").locate_file("dm_control/suite/reacher.xml")))


@cache
def _render_background(size: int) -> Canvas:
    canvas = Canvas(size, (46, 77, 107))
    canvas.fill(0.5 + make_rectangle(-0.3, -0.3, 0.3, 0.3) / VIEW_WIDTH, (41, 66, 92))
    return canvas
