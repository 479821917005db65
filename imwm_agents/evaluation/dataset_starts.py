"""Starts and goals from a dataset's held-out episodes, as in the paper's evaluation."""

from collections.abc import Iterable
from contextlib import closing
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.episode_ids import match_episode_ids
from imwm_agents.data.readers import open_without_images
from imwm_agents.evaluation.protocol import MAX_EPISODES, EpisodeStart, Protocol
from imwm_envs.simulator import SeedStream, sample_unsolved_start

PUSHT_POSE_SIZE = 5  # Diffusion Policy's state; imwm's continues with the pusher's velocity
PUSHT_VELOCITY_SIZE = 2


def sample_dataset_starts(
    source: Any, protocol: Protocol, seeds: Iterable[int], training_episode_ids: ArrayLike = ()
) -> list[EpisodeStart]:
    """For each seed, sample two states that are `protocol.goal_offset` steps apart in a noise-free held-out episode.

    :param source: anything that `open_demonstrations` accepts. Its images are not read.
    :param training_episode_ids: the ids of the agent's training episodes (`imwm_agents.data.episode_ids`). A dataset
        is rejected if a start could come from one of them.
    """
    if protocol.challenge:
        raise ValueError(f"Starts from a dataset require challenge=None, got {protocol.challenge!r}.")
    if protocol.goal_offset is None:
        raise ValueError("Starts from a dataset require a goal_offset in steps, got None.")
    seeds = list(islice(seeds, MAX_EPISODES + 1))
    if len(seeds) > MAX_EPISODES:
        raise ValueError(f"episodes must be at most {MAX_EPISODES}, got more seeds than that.")

    with closing(protocol.make_env("state")) as env, open_without_images(source) as demos:
        if demos.task not in (None, protocol.task):
            raise ValueError(f"{source} holds no simulator states of {protocol.task}; its task is {demos.task}.")
        if demos.read_states is None:
            raise ValueError(
                f"{source} holds no simulator states, so no episode can start from it. Expected the columns qpos and "
                f"qvel, state or pos_agent, or a file from `imwm collect {protocol.task}`."
            )
        episode_indices, window_counts = _count_windows(demos, protocol.goal_offset, source)
        _validate_unseen(demos, episode_indices[window_counts > 0], training_episode_ids, source, protocol)
        read_states = cache(demos.read_states)
        frame_offset = protocol.goal_offset // demos.stride
        probabilities = window_counts / window_counts.sum()

        def sample_options(rng: np.random.Generator) -> tuple[dict[str, np.ndarray], bool]:
            """Also return whether the start must be sampled again."""
            position = rng.choice(len(episode_indices), p=probabilities)
            start_index = rng.integers(window_counts[position])
            states = read_states(int(episode_indices[position]))
            options = {
                "state": _to_simulator_state(states[start_index], protocol),
                "goal_state": _to_simulator_state(states[start_index + frame_offset], protocol),
            }
            try:
                _, info = env.reset(options=options)
            except ValueError as error:
                raise ValueError(f"The states in {source} are not {protocol.task}'s: {error}") from error
            is_admitted = env.get_wrapper_attr("admits_episode")(options["state"], options["goal_state"])
            return options, not is_admitted or (info["is_success"] and not protocol.allow_solved_start)

        hint = f"Increase goal_offset, or allow solved starts from {source} with allow_solved_start=True."
        starts = []
        for seed in seeds:
            sample = partial(sample_options, SeedStream.EVALUATION.create_generator(seed))
            starts.append(EpisodeStart(seed, sample_unsolved_start(sample, False, hint)))
        return starts


def _count_windows(demos: Demonstrations, goal_offset: int, source: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the held-out episodes, and the number of valid starts in each."""
    if goal_offset % demos.stride:
        raise ValueError(
            f"goal_offset must be a multiple of {demos.stride}, the stride of {source}, got {goal_offset}."
        )
    _, episode_indices = demos.split_episodes()
    window_counts = ((demos.episode_lengths[episode_indices] - goal_offset) // demos.stride + 1).clip(0)
    window_counts[demos.episode_noise[episode_indices] > 0] = 0
    if not window_counts.any():
        raise ValueError(
            f"No held-out episode of {source} has goal_offset={goal_offset} steps without action noise. "
            "Decrease goal_offset."
        )
    return episode_indices, window_counts


def _validate_unseen(
    demos: Demonstrations, episode_indices: np.ndarray, training_episode_ids: ArrayLike, source: Any, protocol: Protocol
) -> None:
    is_training_episode = match_episode_ids(demos, episode_indices, np.asarray(training_episode_ids, np.int64))
    if is_training_episode.any():
        raise ValueError(
            f"The agent was trained on {is_training_episode.sum()} of the {len(episode_indices)} held-out episodes of "
            f"{source} that starts would come from; expected 0. Collect new episodes with a seed that training did "
            f"not use: `imwm collect {protocol.task} --seed N`."
        )


def _to_simulator_state(state: np.ndarray, protocol: Protocol) -> np.ndarray:
    if protocol.task == "pusht" and len(state) == PUSHT_POSE_SIZE:
        return np.append(state, np.zeros(PUSHT_VELOCITY_SIZE))  # at rest, as stable-worldmodel reads such a state
    return np.array(state, np.float64)
