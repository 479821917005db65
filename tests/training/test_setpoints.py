"""Recognizing absolute actions, and relating them to the state."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from joint_robot import KEYS, RANGE, ROBOT_MODEL, create_robot_agent

from imwm_agents.data import Demonstrations
from imwm_agents.training.setpoints import compute_setpoints, fit_setpoint_model, has_setpoint_actions


def replace_state(demos, transform):
    return replace(demos, inputs=demos.inputs | {KEYS[2]: transform(demos.inputs[KEYS[2]]).astype(np.float32)})


def test_compute_setpoints_is_action_before_each_frame():
    actions = np.arange(6, dtype=np.float32)[:, None]
    demos = Demonstrations(None, actions, np.array([4, 2]), np.zeros(2), stride=2)
    assert compute_setpoints(demos).ravel().tolist() == [0, 1, 3, 4, 5]


def test_has_setpoint_actions_only_for_targets_of_the_state(robot_demos):
    assert has_setpoint_actions(robot_demos)
    assert not has_setpoint_actions(robot_demos.select_inputs(KEYS[1:2]))
    velocities = [np.gradient(robot_demos.get_episode_actions(index), axis=0) for index in range(len(robot_demos))]
    assert not has_setpoint_actions(replace(robot_demos, actions=np.concatenate(velocities)))
    assert not has_setpoint_actions(replace(robot_demos, actions=0 * robot_demos.actions))


@pytest.mark.parametrize(
    "transform",
    [
        lambda joints: joints,
        lambda joints: joints[:, ::-1],
        lambda joints: np.radians(joints) * [1, 1, -1] + 5,
        lambda joints: np.hstack([np.random.default_rng(0).normal(size=(len(joints), 2)), joints]),
        lambda joints: joints / 57,
        lambda joints: joints / 2,
        lambda joints: -joints,
        lambda joints: np.add(joints, [0.6, 0, 600]),
    ],
    ids=["same units", "other order", "other units", "further coordinates", "radians", "halved", "negated", "offset"],
)
def test_fit_setpoint_model_estimates_action_from_state(robot_demos, transform):
    demos = replace_state(robot_demos, transform)
    networks = create_robot_agent(demos, model=replace(ROBOT_MODEL, setpoint_actions=True)).policy.networks
    fit_setpoint_model(networks, demos)
    estimates = networks.setpoints.estimate_setpoints(torch.tensor(demos.inputs[KEYS[2]])).numpy()
    assert np.abs((estimates - robot_demos.inputs[KEYS[2]]) / RANGE).max() < 0.02


def test_fit_setpoint_model_starts_action_without_state_as_in_demonstrations(robot_demos):
    actions = robot_demos.actions.copy()
    actions[:, 1] = 0.3 * (np.arange(len(actions)) % 59 > 20)  # a base's velocity, which is zero at each start
    demos = replace(robot_demos, actions=actions)
    networks = create_robot_agent(demos, model=replace(ROBOT_MODEL, setpoint_actions=True)).policy.networks
    fit_setpoint_model(networks, demos)
    assert not networks.setpoints.estimate_setpoints(torch.tensor(demos.inputs[KEYS[2]]))[:, 1].any()
