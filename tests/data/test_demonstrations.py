from dataclasses import replace

import numpy as np
import pytest

from imwm_agents.data import Demonstrations

DEMOS = Demonstrations(
    frames=np.arange(9, dtype=np.uint8).reshape(9, 1, 1, 1),
    actions=np.arange(12.0)[:, None],
    episode_lengths=np.array([6, 4, 2]),
    episode_noise=np.zeros(3),
    stride=2,
)


def test_demonstrations_index_episodes():
    observations, actions = DEMOS.get_episode(1)
    frames = observations["observation"]
    assert frames.ravel().tolist() == [4, 5, 6]
    assert actions.ravel().tolist() == [6, 7, 8, 9]
    assert DEMOS.get_actions(np.array([0, 2])).ravel().tolist() == [0, 1, 2, 3, 4, 5, 10, 11]
    assert [indices.tolist() for indices in DEMOS.split_episodes()] == [[0], [1, 2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": DEMOS.actions * np.nan}, "Action 0 of episode 0 is NaN"),
        ({"actions": DEMOS.actions[:-1]}, "actions has 11 rows, but episode_lengths requires 12"),
        ({"frames": DEMOS.frames / 255}, "uint8, got float64"),
        ({"frames": DEMOS.frames[..., 0]}, r"got \(9, 1, 1\)"),
        ({"stride": 3}, "stride=3, got 4"),
    ],
)
def test_demonstrations_reject_inconsistent_fields(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(DEMOS, **changes)
