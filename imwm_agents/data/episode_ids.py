"""Episode identifiers, by which evaluation recognizes the episodes that an agent was trained on.

Agent files store these identifiers, so their values must never change.
"""

import hashlib
from collections import Counter

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations

HASHED_ACTION_COUNT = 10  # a prefix, because conversion between formats can drop an episode's last actions
MIN_DISTINCT_ACTION_COUNT = 5  # a prefix with fewer can recur in unrelated episodes


def compute_collection_ids(task: str, seed: int, indices: np.ndarray) -> np.ndarray:
    """Identify the episodes with these indices in `collect(task, seed=seed)`, for any visuals and stride.

    :return: int64, with the shape of `indices`.
    """
    return np.asarray(indices, np.int64) + _hash_bytes(f"{task}/{seed}".encode())


def compute_episode_ids(demos: Demonstrations, episode_indices: np.ndarray) -> np.ndarray:
    """Identify episodes by their content and by their origin.

    The content id is a hash of the first actions. If those do not identify the episode, because they are nearly
    constant or another episode of `demos` has them too, the hash also covers the start state, or without states
    all actions.

    :return: int64 (episodes, 2): the content id, and the collection id of a built-in demonstrator's episode. For any
        other episode, the second column repeats the first.
    """
    prefix_counts = Counter(_get_action_prefix(demos, index).tobytes() for index in range(len(demos)))
    episode_ids = np.empty((len(episode_indices), 2), np.int64)
    for position, index in enumerate(episode_indices):
        prefix = _get_action_prefix(demos, index)
        distinct_count = len({action.tobytes() for action in prefix})
        if prefix_counts[prefix.tobytes()] == 1 and distinct_count >= MIN_DISTINCT_ACTION_COUNT:
            episode_ids[position] = _hash_actions(demos, index)
        elif demos.read_states:
            episode_ids[position] = _hash_actions_and_start(demos, index)
        else:  # a real robot rests in the same pose at the start of many episodes
            episode_ids[position] = _hash_all_actions(demos, index)
    if demos.task is not None and demos.collection_seed is not None:
        episode_ids[:, 1] = compute_collection_ids(demos.task, demos.collection_seed, episode_indices)
    return episode_ids


def match_episode_ids(demos: Demonstrations, episode_indices: np.ndarray, known_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the episodes that have one of `known_ids`, which may come from another dataset."""
    # Which of the hashes became the content id depended on the other episodes of that dataset.
    functions = [_hash_actions, _hash_actions_and_start] + ([] if demos.read_states else [_hash_all_actions])
    hashes = [[function(demos, index) for function in functions] for index in episode_indices]
    candidate_ids = np.column_stack([np.array(hashes, np.int64), compute_episode_ids(demos, episode_indices)])
    return np.isin(candidate_ids, known_ids).any(axis=1)


def _get_action_prefix(demos: Demonstrations, episode_index: int) -> np.ndarray:
    return demos.get_episode_actions(episode_index)[:HASHED_ACTION_COUNT].astype("<f4")


def _hash_actions(demos: Demonstrations, episode_index: int) -> int:
    return _hash_bytes(_get_action_prefix(demos, episode_index).tobytes())


def _hash_actions_and_start(demos: Demonstrations, episode_index: int) -> int:
    start_state = demos.read_states(int(episode_index))[0] if demos.read_states else np.empty(0)
    prefix = _get_action_prefix(demos, episode_index)
    return _hash_bytes(prefix.tobytes() + b"/" + start_state.astype("<f4").tobytes())


def _hash_all_actions(demos: Demonstrations, episode_index: int) -> int:
    return _hash_bytes(demos.get_episode_actions(episode_index).astype("<f4").tobytes() + b"/all")


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)
