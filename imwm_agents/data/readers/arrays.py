"""The reader of a pair `(frames, actions)` of lists with one array per episode."""

from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import read_episodes


def can_read(source: Any) -> bool:
    return isinstance(source, tuple) and len(source) == 2


def read(source: tuple[Any, Any], context: ReadContext) -> Demonstrations:
    frames, actions = source
    if len(frames) != len(actions):
        raise ValueError(f"frames and actions must have one array per episode, got {len(frames)} and {len(actions)}.")
    trimmed_actions = []
    for episode_index, (episode_frames, episode_actions) in enumerate(zip(frames, actions, strict=True)):
        if np.ndim(episode_actions) < 2:
            raise ValueError(
                "actions must have one array of shape (steps, action size) per episode, "
                f"got shape {np.shape(episode_actions)} for episode {episode_index}."
            )
        action_count = len(episode_actions)
        if len(episode_frames) - action_count not in (0, 1):
            raise ValueError(
                f"Episode {episode_index} has {len(episode_frames)} frames for {action_count} actions; "
                f"expected {action_count} or {action_count + 1} frames."
            )
        trimmed_actions.append(np.asarray(episode_actions)[: len(episode_frames) - 1])
    return read_episodes(frames.__getitem__ if context.with_images else None, trimmed_actions)
