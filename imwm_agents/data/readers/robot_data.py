"""The rules that robot datasets share: the first camera, the default inputs and the held-out episodes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from imwm_agents.data.demonstrations import HELD_OUT_FRACTION, MIN_HELD_OUT_COUNT, Demonstrations
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import EpisodeFrames, read_episodes, select_image_key
from imwm_envs.images import is_channel_first
from imwm_envs.spaces import FRAME_KEY, validate_input_key

SMALL_DATASET_HELD_OUT_FRACTION = 0.15
SMALL_DATASET_MAX_HELD_OUT_COUNT = 10
MAX_VECTOR_SIZE = 1024  # vectors are loaded into memory, so point clouds and depth arrays are excluded

WRIST_CAMERA_PATTERN = re.compile(r"wrist|gripper|hand(?!le)", re.IGNORECASE)
NON_CAMERA_WORDS = frozenset({"depth", "disparity", "goal", "mask", "masks", "seg", "segmentation"})
ROBOT_PART_WORDS = frozenset({"arm", "cartesian", "ee", "eef", "effector", "gripper", "joint", "joints", "tcp"})
# An allowlist, so that `door_joint_pos`, `gripper_to_cube_pos` and `joint_vel` are excluded without being listed.
ROBOT_POSITION_WORDS = ROBOT_PART_WORDS | {
    *("end", "follower", "hand", "left", "obs", "observation", "right", "robot", "state", "states"),
    *("angle", "angles", "euler", "ori", "orientation", "pos", "pose", "position", "positions", "qpos"),
    *("quat", "quaternion", "rot", "rotation", "rpy", "width", "xyz"),
}


def make_demonstrations(
    actions: Sequence[np.ndarray],
    cameras: Mapping[str, EpisodeFrames],
    vectors: Mapping[str, np.ndarray],
    robot_state_keys: Sequence[str],
    context: ReadContext,
) -> Demonstrations:
    """Build `Demonstrations` with every camera and vector. Only the first camera is read, to validate it.

    :param actions: each episode's T actions. Cameras and vectors have T + 1 rows per episode.
    :param robot_state_keys: the vectors that are inputs by default.
    """
    demos = read_episodes(None, actions)
    frames = None
    frame_name = FRAME_KEY
    other_cameras = {}
    if context.with_images:
        frame_name = _select_first_camera(cameras, vectors, context.image_key)
        frames = cameras[frame_name]
        frames[:1]
        other_cameras = {key: camera for key, camera in cameras.items() if key != frame_name}
    inputs = {}
    for key, column in (*other_cameras.items(), *vectors.items()):
        with suppress(ValueError):  # a reserved name cannot be an input
            validate_input_key(key)
            inputs[key] = column
    color_keys = [key for key, camera in other_cameras.items() if _is_color_camera(key, camera)]
    return replace(
        demos,
        frames=frames,
        frame_name=frame_name,
        inputs=inputs,
        default_keys=tuple(key for key in (*color_keys, *robot_state_keys) if key in inputs),
        held_out_count=_compute_held_out_count(len(demos)),
    )


def select_robot_positions(keys: Sequence[str]) -> list[str]:
    """Return the keys that clearly name a position of the robot's joints, end effector or gripper."""
    selected_keys = []
    for key in keys:
        angle_key = re.sub(r"[._](sin|cos)$", "", key)
        words = split_words(angle_key)
        is_redundant = angle_key != key and angle_key in keys
        if words & ROBOT_PART_WORDS and words <= ROBOT_POSITION_WORDS and not is_redundant:
            selected_keys.append(key)
    return selected_keys


def split_words(name: str) -> set[str]:
    """Return the lowercase words of a name in snake case, camel case or dotted form, without digits."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def to_channel_last_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return (height, width, channels) for an image whose channel axis is first, last or absent."""
    if len(shape) == 2:
        return (*shape, 1)
    return (*shape[1:], shape[0]) if is_channel_first(tuple(shape)) else tuple(shape)


def _select_first_camera(
    cameras: Mapping[str, EpisodeFrames], vectors: Mapping[str, np.ndarray], image_key: str | None
) -> str:
    def get_rank(key: str) -> tuple[bool, bool]:
        return not _is_color_camera(key, cameras[key]), bool(WRIST_CAMERA_PATTERN.search(key))

    return select_image_key({**cameras, **vectors}, image_key, sorted(cameras, key=get_rank))


def _is_color_camera(key: str, camera: EpisodeFrames) -> bool:
    return camera.shape[3] == 3 and not split_words(key) & NON_CAMERA_WORDS


def _compute_held_out_count(episode_count: int) -> int:
    small_dataset_count = min(round(SMALL_DATASET_HELD_OUT_FRACTION * episode_count), SMALL_DATASET_MAX_HELD_OUT_COUNT)
    return max(MIN_HELD_OUT_COUNT, round(HELD_OUT_FRACTION * episode_count), small_dataset_count)
