"""The reader of LeRobot datasets, versions 2.0, 2.1 and 3.0."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.columns import ACTION_KEYS
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import EpisodeFrames
from imwm_agents.data.readers.lerobot.cameras import ImageCamera, VideoCamera, is_depth_map
from imwm_agents.data.readers.lerobot.metadata import INFO_PATH, Metadata, get_episode_index
from imwm_agents.data.readers.lerobot.rows import EpisodeRows, read_episode_rows
from imwm_agents.data.readers.robot_data import (
    MAX_VECTOR_SIZE,
    make_demonstrations,
    select_robot_positions,
    split_words,
)
from imwm_agents.data.readers.tables import import_pyarrow

CAMERA_TYPES: dict[str, type[VideoCamera | ImageCamera]] = {"video": VideoCamera, "image": ImageCamera}
NUMERIC_DTYPE_PATTERN = re.compile(r"(float|u?int)\d+|bool")
ROBOT_STATE_KEYS = ("observation.state", "state", "observation.robot_state", "observation.proprio", "proprio")
OBJECT_WORDS = frozenset({"ball", "block", "cube", "env", "environment", "goal", "obj", "object", "objects"})
# Actions, outcomes and indices, which are not observations.
NON_STATE_PATTERN = re.compile(
    r"(actions?|next|annotation)([._].*)?|is_(first|last|terminal)|(.*[._])?timestamps?"
    r"|index|.*(frame|episode|task)_index|rewards?|dones?|success|discount|terminated|truncated"
)


def can_read(source: Any) -> bool:
    return isinstance(source, Path) and (source / INFO_PATH).is_file()


def read(path: Path, context: ReadContext) -> Demonstrations:
    import_pyarrow()
    metadata = Metadata(path)
    numeric_keys = [key for key, feature in metadata.features.items() if _is_vector(feature)]
    action_keys = _select_action_keys(numeric_keys)
    vector_keys = [key for key in numeric_keys if not NON_STATE_PATTERN.fullmatch(key)]
    robot_state_keys = _select_robot_state(vector_keys, metadata.features)
    episode_rows = read_episode_rows(metadata, [*action_keys, *vector_keys])

    for key in (*action_keys, *robot_state_keys):
        if (position := _find_invalid_episode(episode_rows, key)) is not None:
            raise ValueError(
                f"Episode {get_episode_index(metadata.episodes[position])}, file {episode_rows[position].path}: "
                f"The column {key!r} must be numeric, with one size in all rows of all episodes."
            )
    # The last action has no successor frame.
    actions = [np.hstack([rows.vectors[key][:-1] for key in action_keys]) for rows in episode_rows]
    vectors = {
        key: np.concatenate([rows.vectors[key] for rows in episode_rows])
        for key in vector_keys
        if _find_invalid_episode(episode_rows, key) is None
    }
    cameras = _open_cameras(metadata, episode_rows, context)
    demos = make_demonstrations(actions, cameras, vectors, robot_state_keys, context)
    return replace(demos, steps_per_second=float(metadata.fps))


def _open_cameras(
    metadata: Metadata, episode_rows: Sequence[EpisodeRows], context: ReadContext
) -> dict[str, EpisodeFrames]:
    frame_counts = np.array([len(rows.timestamps) for rows in episode_rows])
    cameras = {}
    for key, feature in metadata.features.items():
        if feature["dtype"] not in CAMERA_TYPES:
            continue
        if not is_depth_map(feature):
            camera = CAMERA_TYPES[feature["dtype"]](key, metadata, episode_rows)
            context.exit_stack.callback(camera.close)
            cameras[key] = EpisodeFrames(camera.get_episode, frame_counts, camera.image_shape)
        elif key == context.image_key:
            raise ValueError(f"image_key={key!r} is a depth map; expected a color or gray camera.")
    return cameras


def _is_vector(feature: Mapping[str, Any]) -> bool:
    if not NUMERIC_DTYPE_PATTERN.fullmatch(feature["dtype"]):
        return False
    return len(feature["shape"]) <= 2 and math.prod(size or 1 for size in feature["shape"]) <= MAX_VECTOR_SIZE


def _select_action_keys(keys: Sequence[str]) -> list[str]:
    """Return the action column, or else the columns such as `action.left_arm` into which the action is split."""
    for action_key in ACTION_KEYS:
        if action_key in keys:
            return [action_key]
    if action_keys := [key for key in keys if key.partition(".")[0] in ACTION_KEYS]:
        return action_keys
    raise ValueError(f"It has no actions; expected a numeric feature action, actions or action.NAME, got {keys}.")


def _select_robot_state(keys: Sequence[str], features: Mapping[str, Mapping[str, Any]]) -> list[str]:
    # A simulator's `observation.state` may include objects, which only the names of its components reveal.
    robot_keys = [key for key in keys if not split_words(str(features[key].get("names"))) & OBJECT_WORDS]
    return [key for key in ROBOT_STATE_KEYS if key in robot_keys][:1] or select_robot_positions(robot_keys)


def _find_invalid_episode(episode_rows: Sequence[EpisodeRows], key: str) -> int | None:
    """Return the position of the first episode that lacks a column, or has it in another size than the first."""
    for position, rows in enumerate(episode_rows):
        if key not in rows.vectors or rows.vectors[key].shape[1] != episode_rows[0].vectors[key].shape[1]:
            return position
    return None
