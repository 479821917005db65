"""Cube's demonstrator: the path of OGBench's plan oracle (noise 0.1, smoothing 0.5).

OGBench's own class samples from NumPy's global generator, so a seed could not determine an episode. A parity test
compares the two. A pose is x, y, z and yaw.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from imwm_envs.simulator import wrap_angle

STEP_SECONDS = 0.05
NOISE_STD = 0.1 * np.array([0.05, 0.05, 0.05, 0.3, 1.0])
KEYFRAME_SECONDS = 0.4 * np.cumsum([0, 1, 1.5, 1, 1, 1, 1, 1.5, 1, 1, 1])
GRIPPER_CLOSURES = [0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 0]


def sample_placement(rng: np.random.Generator) -> np.ndarray:
    return np.array([*rng.uniform([0.3, -0.3], [0.55, 0.3]), 0.02, rng.uniform(0, 2 * np.pi)])


def plan_pick_and_place(hand: np.ndarray, cube: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one waypoint per step: the hand's pose, and the gripper's closure from 0 to 1."""
    rest = np.array([*rng.uniform([0.25, -0.35, 0.2], [0.6, 0.35, 0.35]), rng.uniform(-np.pi, np.pi)])
    pick = _select_nearest_yaw(cube, hand, np.pi / 2)
    place = _select_nearest_yaw(target, pick, np.pi / 2)
    over_pick = _sample_pose_above(pick, rng)
    over_place = _sample_pose_above(place, rng)
    carry = (over_pick + over_place) / 2
    dx, dy, _, rotation = over_place - over_pick
    carry[:2] += np.tan(rotation / 4) * np.array([dy, -dx]) / 2  # halfway along a screw motion, not a straight line
    carry[2] = hand[2]
    carry[:3] += rng.uniform([-0.1, -0.1, 0], [0.1, 0.1, 0.2])
    rest = _select_nearest_yaw(rest, place, 2 * np.pi)
    poses = [hand, over_pick, pick, pick, over_pick, carry, over_place, place, place, over_place, rest]

    keyframe_times = KEYFRAME_SECONDS + np.append(0, 0.08 * rng.uniform(-1, 1, len(poses) - 1))
    step_times = np.arange(0, keyframe_times[-1], STEP_SECONDS)
    path = np.column_stack(
        [np.interp(step_times, keyframe_times, column) for column in (*np.transpose(poses), GRIPPER_CLOSURES)]
    )
    path[:, 3] = wrap_angle(path[:, 3])
    return path + gaussian_filter1d(rng.normal(size=path.shape) * NOISE_STD, sigma=0.5, axis=0)


def _sample_pose_above(pose: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return pose + np.array([0, 0, 0.1 + rng.uniform(0, 0.1), 0])


def _select_nearest_yaw(pose: np.ndarray, previous: np.ndarray, symmetry: float) -> np.ndarray:
    """Return `pose` with the yaw nearest to that of `previous`, among those that are equal modulo `symmetry`."""
    return np.append(pose[:3], previous[3] + wrap_angle(pose[3] - previous[3], symmetry))
