from dataclasses import replace

import numpy as np
import pytest
from helpers import FIXTURE_DIRECTORY

from imwm_agents.data import Demonstrations, open_demonstrations
from imwm_agents.data.collection import collect_temporarily
from imwm_agents.data.episode_ids import compute_collection_ids, compute_episode_ids, match_episode_ids

ALL_EPISODES = np.arange(3)
VARIED_ACTIONS = np.random.default_rng(0).normal(size=(20, 2))


def make_demos(episode_actions, start_states):
    episode_count = len(episode_actions)
    return Demonstrations(
        frames=None,
        actions=np.concatenate(episode_actions),
        episode_lengths=np.array([len(actions) for actions in episode_actions]),
        episode_noise=np.zeros(episode_count),
        stride=1,
        read_states=lambda index: np.full((21, 2), start_states[index]),
    )


def test_ids_have_stable_values():
    """Agent files store these values."""
    assert compute_collection_ids("tworoom", 0, np.arange(2)).tolist() == [-9030163200612788089, -9030163200612788088]
    varied = make_demos([np.arange(40.0).reshape(20, 2)], [0])
    constant = make_demos([np.ones((20, 2))], [7])
    assert compute_episode_ids(varied, np.arange(1)).tolist() == [[-8604357873333454168] * 2]
    assert compute_episode_ids(constant, np.arange(1)).tolist() == [[5775230976462068356] * 2]


def test_collection_ids_differ_by_task_seed_and_index():
    ids = [compute_collection_ids(task, seed, np.arange(1000)) for task in ("tworoom", "cube") for seed in (0, 1, 2)]
    assert len(np.unique(ids)) == 6000


@pytest.mark.parametrize("stride", [1, 7])
def test_origin_id_does_not_depend_on_stride(stride):
    with collect_temporarily("tworoom", 3, seed=4, stride=stride, workers=1) as demos:
        origin_ids = compute_episode_ids(demos, ALL_EPISODES)[:, 1]
    np.testing.assert_array_equal(origin_ids, compute_collection_ids("tworoom", 4, ALL_EPISODES))


def test_content_id_survives_conversion_and_reordering():
    with open_demonstrations(FIXTURE_DIRECTORY / "demonstrations-1.h5") as demos:
        expected = compute_episode_ids(demos, ALL_EPISODES)[::-1, 0]
        actions = [demos.get_episode_actions(index).astype(np.float64) for index in (2, 1, 0)]
    with open_demonstrations((np.zeros((3, 100, 2, 2), np.uint8), actions)) as converted:
        assert converted.episode_lengths.tolist() == [99] * 3
        np.testing.assert_array_equal(compute_episode_ids(converted, ALL_EPISODES).T, [expected, expected])


@pytest.mark.parametrize("actions", [VARIED_ACTIONS, np.ones((20, 2))], ids=["open loop", "constant"])
def test_equal_actions_match_only_with_equal_start(actions):
    training_demos = make_demos([actions] * 2, [0, 1])
    known_ids = compute_episode_ids(training_demos, np.arange(2))
    assert match_episode_ids(make_demos([actions] * 3, [2, 1, 3]), ALL_EPISODES, known_ids).tolist() == [0, 1, 0]
    assert match_episode_ids(make_demos([actions], [1]), np.arange(1), known_ids).all()
    stateless_ids = compute_episode_ids(replace(training_demos, read_states=None), np.arange(2))
    assert not match_episode_ids(make_demos([actions], [2]), np.arange(1), stateless_ids).any()


def test_duplicated_episode_matches_its_original():
    known_ids = compute_episode_ids(make_demos([VARIED_ACTIONS], [0]), np.arange(1))
    demos = make_demos([VARIED_ACTIONS, VARIED_ACTIONS, -VARIED_ACTIONS], [0, 0, 0])
    assert match_episode_ids(demos, ALL_EPISODES, known_ids).tolist() == [True, True, False]


def test_stateless_episodes_that_start_at_rest_match_only_themselves():
    episodes = [np.vstack([np.zeros((20, 2)), np.full((5, 2), index)]).astype(np.float32) for index in range(1, 4)]
    demos = Demonstrations(None, np.concatenate(episodes), np.full(3, 25), np.zeros(3), stride=1)
    known_ids = compute_episode_ids(demos, np.array([1]))
    assert match_episode_ids(demos, np.arange(3), known_ids).tolist() == [False, True, False]
