from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from helpers import make_first_observations
from planning_helpers import load_policy
from stable_worldmodel_world import run_world

from imwm_agents import Protocol
from imwm_agents.evaluation.protocol import sample_episode_starts
from imwm_agents.integrations import StableWorldModelPolicy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")  # about stable-worldmodel's spaces


def make_infos(seeds):
    """Only the images, so that reading any other key fails."""
    observation = make_first_observations("tworoom", seeds)
    return {"pixels": observation["observation"][:, None], "goal": observation["desired_goal"][:, None]}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tworoom", "pusht"])
def test_world_evaluate_from_dataset_succeeds(task):
    starts = sample_episode_starts(Protocol(task), range(6))
    assert sum(run_world(load_policy("fast", task), task, starts)) >= 5


@pytest.mark.slow
def test_world_evaluate_with_automatic_resets_succeeds():
    import stable_worldmodel

    world = stable_worldmodel.World("swm/PushT-v1", 2, image_shape=(96, 96), max_episode_steps=200)
    world.set_policy(StableWorldModelPolicy(load_policy("fast", "pusht")))
    assert world.evaluate(episodes=5, seed=0)["success_rate"] >= 60


def test_reset_flag_restarts_only_its_environment_once():
    policy = StableWorldModelPolicy(load_policy())
    infos = make_infos([0, 1])
    first_actions, second_actions = (policy.get_action(infos) for _ in range(2))
    policy.reset()
    policy.get_action(infos)
    infos["_needs_flush"] = np.array([True, False])
    np.testing.assert_allclose(policy.get_action(infos), [first_actions[0], second_actions[1]], atol=1e-4)
    np.testing.assert_allclose(policy.get_action(infos)[0], second_actions[0], atol=1e-4)


@pytest.mark.parametrize("seeds", [[0, 1], [0, 1, 2]])
def test_new_goals_start_new_episodes(seeds):
    policy = StableWorldModelPolicy(load_policy())
    earlier_infos = make_infos([0, 1])
    earlier_infos["goal"] ^= 1  # too small a change for the policy's own detection
    policy.get_action(earlier_infos)
    expected = StableWorldModelPolicy(load_policy()).get_action(make_infos(seeds))
    np.testing.assert_array_equal(policy.get_action(make_infos(seeds)), expected)


def test_invalid_use_raises(robot_agent):
    with pytest.raises(ValueError, match="one camera"):
        StableWorldModelPolicy(robot_agent)
    policy = StableWorldModelPolicy(load_policy())
    with pytest.raises(ValueError, match=r"shape \(2,\), got \(5,\)"):
        policy.set_env(SimpleNamespace(single_action_space=spaces.Box(-1, 1, (5,))))
    with pytest.raises(ValueError, match=r"lacks \['goal'\]"):
        policy.get_action({"pixels": np.zeros((1, 1, 64, 64, 3), np.uint8)})
