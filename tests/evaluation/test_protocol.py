"""`Protocol` and episode starts."""

import numpy as np
import pytest

from imwm_agents import Protocol, evaluate
from imwm_agents.evaluation.protocol import sample_episode_starts
from imwm_envs import GoalEnv


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"task": 3}, "task must be .* got 3"),
        ({"task": "pong"}, "pong"),
        ({"task": "tworoom", "goal_offset": 10**9}, "goal_offset must be an integer from 1 to 10000"),
        ({"task": "tworoom", "action_noise": -1}, "action_noise .* got -1"),
        ({"task": "tworoom", "action_noise": float("nan")}, "action_noise .* got nan"),
    ],
)
def test_protocol_invalid_field_raises(fields, message):
    with pytest.raises(ValueError, match=message):
        Protocol(**fields)


def test_protocol_challenge_clears_default_goal_offset():
    assert Protocol("Push-T", challenge="classic") == Protocol("pusht", goal_offset=None, challenge="classic")


def test_sample_episode_starts_gives_the_episodes_of_the_seeds():
    starts = sample_episode_starts(Protocol("tworoom"), range(3, 6))
    actual = evaluate("random", "tworoom", starts, workers=1)
    expected = evaluate("random", "tworoom", 3, seed=3, workers=1)
    for actual_outcome, expected_outcome in zip(actual.outcomes, expected.outcomes, strict=True):
        np.testing.assert_array_equal(actual_outcome.states, expected_outcome.states)


def test_evaluation_episodes_differ_from_training_episodes():
    _, evaluation_info = Protocol("tworoom").make_env().reset(seed=0)
    _, training_info = GoalEnv("tworoom", training=True).reset(seed=0)
    assert not np.array_equal(evaluation_info["state"], training_info["state"])
