"""Cube: OGBench's UR5e arm carries a cube."""

import copy
import logging
import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from imwm_envs.rendering.opengl import Camera
from imwm_envs.rendering.pinhole import NEAR_DISTANCE
from imwm_envs.simulator import REFERENCE_SIZE, Challenge
from imwm_envs.tasks.cube_demonstrator import plan_pick_and_place, sample_placement
from imwm_envs.tasks.cube_renderer import WRIST_BODY, WRIST_FIELD_OF_VIEW, WRIST_POSITION, WRIST_ROTATION, CubeRenderer
from imwm_envs.tasks.mujoco_simulator import MujocoSimulator

SUBSTEPS = 25
OGBENCH_STEP_LIMIT = 200
CUBE_POSE = slice(14, 21)
CUBE_SYMMETRIES = Rotation.create_group("O")  # the 24 rotations
ARM_JOINTS = slice(0, 6)
GRIPPER_JOINT = 6
CLOSED_GRIPPER_ANGLE = 0.8


class Cube(MujocoSimulator):
    action_size = 5
    state_size = 41
    episode_length = 200
    steps_per_second = 20
    goal_coordinates = slice(14, 17)
    strict_step_count = 3
    max_thread_count = 2  # MuJoCo's physics releases the GIL, but OGBench's controller holds it

    def __init__(self) -> None:
        template, self._renderer = _load_scene()
        super().__init__(template.model)
        # Compiling the meshes is slow and large, so instances share them and own only their mutable state.
        self._robot = copy.copy(template)
        self._robot._data = self.data
        self._robot._ik = type(template._ik)(model=template._ik._model, sites=["attachment_site"])
        self._render_data = mujoco.MjData(self.model)

    def step(self, action: np.ndarray) -> list[np.ndarray]:
        self._robot.set_control(action)
        mujoco.mj_step(self.model, self.data, SUBSTEPS)
        return [self.get_state()]

    def randomize(self, rng: np.random.Generator) -> None:
        self._robot.np_random = rng
        self._robot.reset()

    def demonstrate(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        while True:
            cube_qpos = self.data.joint("object_joint_0").qpos
            w, x, y, z = cube_qpos[3:]
            yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
            cube_pose = np.array([*cube_qpos[:3], yaw])
            target_pose = sample_placement(rng)
            for waypoint in plan_pick_and_place(self._get_effector_state()[:4], cube_pose, target_pose, rng):
                yield self._robot.normalize_action(waypoint - self._get_effector_state())

    def _get_effector_state(self) -> np.ndarray:
        """Return the gripper's position, yaw and closure from 0 to 1."""
        pinch = self.data.site("ur5e/robotiq/pinch")
        closure = self.data.qpos[GRIPPER_JOINT] / CLOSED_GRIPPER_ANGLE
        return np.array([*pinch.xpos, np.arctan2(pinch.xmat[3], pinch.xmat[0]), min(max(closure, 0), 1)])

    def is_goal_reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.linalg.norm(achieved - desired, axis=-1) <= 0.04

    def meets_strict_rule(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        pose, goal_pose = state[CUBE_POSE], goal_state[CUBE_POSE]
        if np.linalg.norm(pose[:3] - goal_pose[:3]) > 0.03:
            return False
        rotation, goal_rotation = (Rotation.from_quat(values[3:], scalar_first=True) for values in (pose, goal_pose))
        return bool((goal_rotation.inv() * rotation * CUBE_SYMMETRIES).magnitude().min() <= np.radians(15))

    def get_challenges(self) -> dict[str, Challenge]:
        tasks = self._robot.task_infos
        tasks_by_name = {"ogbench": tasks}
        for task_id, task in enumerate(tasks, start=1):
            tasks_by_name[f"ogbench-{task_id}"] = [task]
        return {
            name: Challenge(partial(self._sample_ogbench_episode, challenge_tasks), OGBENCH_STEP_LIMIT)
            for name, challenge_tasks in tasks_by_name.items()
        }

    def _sample_ogbench_episode(self, tasks: list[Any], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sample as OGBench's reset does, but from `rng` alone. The arm is random in both the start and the goal."""
        task = tasks[rng.integers(len(tasks))]
        self.randomize(rng)
        goal = self.get_state()
        goal[CUBE_POSE] = *task["goal_xyzs"][0], 1, 0, 0, 0
        self.set_state(goal)
        for action in rng.uniform(-1, 1, (2, self.action_size)):
            goal = self.step(action)[-1]
        goal[self.goal_coordinates] = task["goal_xyzs"][0]  # undoes the cube's slight settling
        self.randomize(rng)
        start = self.get_state()
        start[self.goal_coordinates] = task["init_xyzs"][0] + np.append(rng.uniform(-0.01, 0.01, 2), 0)
        return start, goal

    def compute_proprio(self, state: np.ndarray) -> np.ndarray:
        opening = np.clip(1 - state[GRIPPER_JOINT] / CLOSED_GRIPPER_ANGLE, 0, 1)
        return np.append(state[ARM_JOINTS], opening).astype(np.float32)

    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        return self.render_camera(state, "front", size)

    def render_camera(self, state: np.ndarray, camera: str, size: int) -> np.ndarray:
        self._render_data.qpos = state[: self.model.nq]
        mujoco.mj_kinematics(self.model, self._render_data)
        if camera == "wrist":
            return self._renderer.render_wrist_view(self._render_data, size)
        return self._renderer.render_state(self._render_data, size)


class ReferenceCube(Cube):
    image_size = REFERENCE_SIZE

    def render_camera(self, state: np.ndarray, camera: str, size: int) -> np.ndarray:
        return _create_camera(camera).render_state(state[: self.model.nq], size)


@cache
def _create_camera(camera_name: str) -> Camera:
    """Create a camera in the benchmark's scene: an opaque arm, a purple gripper and a brighter light."""
    robot, _ = _load_scene()
    model = copy.copy(robot.model)
    for name in ("black", "pad_gray"):
        model.material(f"ur5e/robotiq/{name}").rgba[:3] = (0.61, 0.28, 0.82)
    model.light("global").diffuse = 0.7
    if camera_name == "wrist":
        # A compiled model cannot gain a camera, so this copy's front camera moves to the gripper.
        camera = model.camera("front_pixels")
        camera.bodyid = model.body(WRIST_BODY).id
        camera.pos = WRIST_POSITION
        mujoco.mju_mat2Quat(camera.quat, WRIST_ROTATION.ravel())
        camera.fovy = WRIST_FIELD_OF_VIEW
        model.vis.map.znear = NEAR_DISTANCE / model.stat.extent
    return Camera(model, "front_pixels")


@cache
def _load_scene() -> tuple[Any, CubeRenderer]:
    # OGBench imports dm_control, whose search for a display warns, and sets up root logging if it has no handler.
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    try:
        with warnings.catch_warnings(action="ignore"):
            from ogbench.manipspace.envs.cube_env import CubeEnv

            robot = CubeEnv("single", mode="data_collection", visualize_info=False, terminate_at_goal=False)
            robot.reset()
            robot.set_tasks()
    finally:
        logging.root.removeHandler(null_handler)
    return robot, CubeRenderer(robot.model, robot.data)
