"""`validate`."""

from dataclasses import replace

import numpy as np
import pytest
from joint_robot import KEYS, make_demonstrations, record_episodes

from imwm_agents import collect, validate
from imwm_agents.evaluation.validation.baselines import REPEAT_NAME, RIDGE_NAME
from imwm_agents.evaluation.validation.validator import FULL_GOAL_NAME, IMAGE_GOAL_NAME
from imwm_envs.spaces import get_goal_key


def test_validate_errors_equal_those_of_plans_made_one_by_one(robot_agent, robot_demos):
    validation = validate(robot_agent, robot_demos, min_std=0)
    assert (validation.episode_indices, validation.window_count, validation.coordinates) == ([6, 7], 12, [0, 2])
    differences = {FULL_GOAL_NAME: [], IMAGE_GOAL_NAME: [], REPEAT_NAME: []}
    for observations, actions in map(robot_demos.get_episode, (6, 7)):
        for step in range(5, 35, 5):
            differences[REPEAT_NAME].append(actions[step - 1] - actions[step + 24])
            for name, goal_keys in ((FULL_GOAL_NAME, KEYS), (IMAGE_GOAL_NAME, KEYS[:1])):
                observation = {key: observations[key][step] for key in KEYS}
                observation |= {get_goal_key(key): observations[key][step + 25] for key in goal_keys}
                differences[name].append(robot_agent.compute_plan(observation).actions[-1] - actions[step + 24])
    std = robot_demos.actions.std(axis=0)[::2]
    for name, values in differences.items():
        value, (low, high) = validation.last_action_errors[name]
        assert value == pytest.approx(np.sqrt(np.mean((np.array(values)[:, ::2] / std) ** 2)), rel=0.02)
        assert low <= value <= high
    assert validation.last_action_errors[RIDGE_NAME].value < 0.15  # the joints follow their targets closely


def test_validate_uses_exactly_the_episodes_that_were_not_trained_on(robot_agent):
    episodes = [*record_episodes(2, seed=1), *record_episodes(8)[::-1]]
    assert validate(robot_agent, make_demonstrations(episodes), windows=8).episode_indices == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="it was trained on 6 of the 6"):
        validate(robot_agent, make_demonstrations(episodes[4:]))


def test_validate_omits_coordinates_that_hardly_vary(robot_agent, robot_demos):
    validation = validate(robot_agent, robot_demos, windows=1, min_std=2)
    assert (validation.coordinates, list(validation.unscored_stds)) == ([2], [0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda demos: demos.select_inputs(KEYS[1:2]), "demos lack the inputs"),
        (lambda demos: replace(demos, actions=demos.actions[:, :2]), "actions of size 3, the agent's, got 2"),
        (lambda demos: replace(demos, frames=demos.frames[:, :4]), "'observation' in demos has shape"),
    ],
)
def test_validate_incompatible_demos_raise(robot_agent, robot_demos, change, message):
    with pytest.raises(ValueError, match=message):
        validate(robot_agent, change(robot_demos))


def test_validate_pretrained_agent_beats_chance_and_no_change(agent, tmp_path):
    collect("tworoom", tmp_path / "demos.h5", 6, seed=1000, workers=1)
    validation = validate(agent, tmp_path / "demos.h5", windows=30)
    assert validation.episode_indices == [0, 2, 4]  # the others have action noise
    assert list(validation.last_action_errors) == [IMAGE_GOAL_NAME, REPEAT_NAME, "The mean action"]
    assert validation.prediction_errors["observation"][-1] < 0.3 * validation.no_change_errors["observation"][-1]
    assert validation.ranks["World model"].value < 0.05
    assert validation.ranks["Intuition model"].value < 0.3
    example = validation.examples[0]
    errors = [np.abs(example.predicted_frames[-1].astype(int) - example.frames[index]).mean() for index in (0, -1)]
    assert errors[1] < errors[0]
