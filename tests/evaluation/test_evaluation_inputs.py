"""Evaluation with further cameras and vectors."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import FIXTURE_DIRECTORY, TINY_MODEL
from point_env import make_point_task

from imwm_agents import IMWMAgent, Protocol, Result, evaluate
from imwm_agents.evaluation import animation
from imwm_agents.evaluation.evaluator import resolve_protocol
from imwm_agents.policy import IMWMPolicy
from imwm_envs import GoalEnv

SHORT_CUBE = Protocol("cube", goal_offset=1, allow_solved_start=True, floors=False)
make_proprio_task = partial(make_point_task, inputs={"proprio": lambda _, position: position}, max_steps=2)


def record_observations(protocol, action):
    """Evaluate a constant action on one episode, and return the result and the observations."""
    observations = []

    def predict(observation, state, *_, **__):
        observations.append(observation)
        return action, state

    return evaluate(SimpleNamespace(predict=predict), protocol, 1, workers=1), observations


@pytest.fixture(scope="module")
def wrist_agent(small_planner):
    return IMWMAgent(GoalEnv("cube", cameras=("wrist",)), model=TINY_MODEL, planner=small_planner, device="cpu")


def test_evaluate_inputs_reach_agent_and_result_pairs_with_default_camera(tmp_path):
    protocol = replace(SHORT_CUBE, cameras=("front", "wrist"), proprio=True, image_goal_only=True, floors=True)
    result, observations = record_observations(protocol, np.zeros(5))
    assert observations[0].keys() == {"observation", "desired_goal", "wrist", "proprio"}
    assert result.versus(evaluate("nothing", SHORT_CUBE, 1, workers=1)).ties == 1
    result.save(tmp_path / "result.json")
    assert Result.load(tmp_path / "result.json").protocol == result.protocol


@pytest.mark.parametrize("camera", [None, "gain"])
def test_evaluate_image_goal_only_applies_to_any_environment_and_pairs(camera):
    action = np.array([20, -2.5, 0])
    full_result, full_observations = record_observations(Protocol(make_proprio_task), action)
    result, observations = record_observations(Protocol(make_proprio_task, image_goal_only=True, camera=camera), action)
    assert "desired_proprio" in full_observations[0]
    assert [set(observation) for observation in observations] == [{"observation", "desired_goal", "proprio"}] * 2
    assert result.outcomes[0].start_hash == full_result.outcomes[0].start_hash
    assert result.protocol["image_goal_only"]


def test_resolve_protocol_defaults_to_agent_inputs(wrist_agent, monkeypatch):
    protocol = resolve_protocol(SHORT_CUBE, wrist_agent.policy)
    assert (protocol.cameras, protocol.proprio) == (("wrist",), False)
    monkeypatch.setattr(IMWMPolicy, "observation_keys", ("observation", "proprio"))
    assert resolve_protocol(SHORT_CUBE, wrist_agent.policy).proprio


def test_agent_with_other_first_camera_is_refused(wrist_agent, monkeypatch):
    message = "first camera is 'wrist', but that of the {} is 'front'"
    with pytest.raises(ValueError, match=message.format("evaluation")):
        evaluate(wrist_agent, replace(SHORT_CUBE, cameras=("front",)), 1)
    with pytest.raises(ValueError, match=message.format("environment")):
        wrist_agent.set_env(GoalEnv("cube"))
    monkeypatch.setattr(wrist_agent, "demos", FIXTURE_DIRECTORY / "demonstrations-2.h5")
    with pytest.raises(ValueError, match=message.format("demonstrations")):
        wrist_agent.learn(10)


def test_render_episode_shows_observed_wrist_camera(wrist_agent):
    protocol = replace(SHORT_CUBE, cameras=("wrist",), camera="all")
    result, observations = record_observations(protocol, np.zeros(5))
    frame = animation.render_episode(wrist_agent.policy, result.outcomes[0], "all")[0]
    expected = animation._resize_to_panel(observations[0]["observation"])
    np.testing.assert_array_equal(frame.observation[animation.CAPTION_HEIGHT :], expected)


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("pusht", {"cameras": ("wrist",)}, "has one camera"),
        ("cube", {"cameras": "wrist"}, "non-empty tuple"),
        ("cube", {"proprio": True, "obs_type": "state"}, "require obs_type='pixels'"),
        (make_proprio_task, {"proprio": True}, "require a built-in task's name"),
    ],
)
def test_protocol_unsupported_inputs_raise(task, fields, message):
    with pytest.raises(ValueError, match=message):
        Protocol(task, **fields)
