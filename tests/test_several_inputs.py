"""An agent with further cameras and state vectors: its keys, its observations and its file."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TWOROOM, stack_observations
from joint_robot import EAGER_FAST, HIGH, KEYS, LOW, RANGE, ROBOT_MODEL, JointRobot, create_robot_agent

from imwm_agents import IMWMAgent, ModelConfig
from imwm_agents.data.dataset_env import DatasetEnv
from imwm_agents.models import LeWMConfig
from imwm_agents.models.networks import hash_weights


def make_observation(seed=0, goal_keys=KEYS):
    robot = JointRobot(np.random.default_rng(seed))
    return robot.observe() | robot.observe_goal(LOW + HIGH - robot.joints, goal_keys)


def test_agent_with_env_takes_first_camera_alone_by_default(robot_demos):
    agent = IMWMAgent(DatasetEnv(robot_demos), robot_demos, model=ROBOT_MODEL)
    assert agent.observation_keys == ("observation",)


def test_agent_without_env_takes_default_keys_and_stores_them(robot_agent):
    assert robot_agent.observation_keys == KEYS
    assert robot_agent.observation_space["desired_side.camera"].shape == (1, 8, 16)
    config = robot_agent.policy.networks.config
    assert (config.predictive_encoder, config.setpoint_actions) == (True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observation_keys": "observation"}, "must be a tuple that contains 'observation'"),
        ({"observation_keys": ("robot.joints",)}, "must be a tuple that contains 'observation'"),
        ({"observation_keys": (*KEYS, "robot.joints")}, "must be distinct"),
        ({"observation_keys": ("observation", "wrist")}, "lacks the input 'wrist'"),
        ({"observation_keys": ("observation", "desired_robot.joints")}, "does not start with 'desired_'"),
        ({"world_model": LeWMConfig.small(), "observation_keys": KEYS}, "reads one camera"),
        ({"observation_keys": KEYS[:2], "model": ModelConfig(setpoint_actions=True)}, "with a state vector"),
        ({"observation_keys": KEYS[:1], "model": ModelConfig(predictive_encoder=True)}, "with a further input"),
    ],
)
def test_agent_invalid_inputs_raise(robot_demos, options, message):
    with pytest.raises(ValueError, match=message):
        create_robot_agent(robot_demos, **options)


def test_learn_demos_without_an_input_or_with_nan_raise(robot_demos):
    agent = create_robot_agent(robot_demos)
    agent.demos = robot_demos.select_inputs(KEYS[1:2])
    with pytest.raises(ValueError, match=r"demos lack the inputs \['robot.joints'\]"):
        agent.learn(10)
    joints = robot_demos.inputs["robot.joints"].copy()
    joints[62, 1] = np.nan
    agent.demos = replace(robot_demos, inputs=robot_demos.inputs | {"robot.joints": joints})
    with pytest.raises(ValueError, match="NaN or infinite at frame 2 of episode 1"):
        agent.learn(10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"robot.joints": None}, r"lacks the agent's inputs \['robot.joints'\]"),
        ({"robot.joints": np.zeros(4)}, "'robot.joints' must be 3 real numbers"),
        ({"robot.joints": np.zeros((2, 3))}, "must have the batch size of 'observation', 1, got 2"),
        ({"desired_robot.joints": [0, np.nan, 0]}, "'desired_robot.joints' must be finite"),
        ({"robot.joints": [0, 1e300, 0]}, "'robot.joints' must be finite"),
        ({"desired_joints": np.zeros(3)}, r"goals \['desired_joints'\] without their inputs"),
        ({"side.camera": np.zeros((8, 16, 1))}, "'side.camera' must be a uint8 image"),
        ({"side.camera": np.zeros((16, 16, 1), np.uint8)}, "'side.camera' has shape"),
    ],
)
def test_predict_invalid_input_raises(robot_agent, changes, message):
    with pytest.raises(ValueError, match=message):
        robot_agent.predict(make_observation() | changes)


def test_set_env_without_an_input_raises(robot_agent, robot_demos):
    with pytest.raises(ValueError, match=r"lacks the input 'side\.camera'"):
        robot_agent.set_env(DatasetEnv(robot_demos.select_inputs(KEYS[2:])))


@pytest.mark.parametrize("key", [*KEYS, "desired_goal", "desired_side.camera", "desired_robot.joints"])
def test_compute_plan_reads_every_input_and_goal(robot_agent, key):
    observation = make_observation()
    changed = observation | {key: make_observation(1)[key]}
    assert robot_agent.compute_plan(changed).predicted_error != robot_agent.compute_plan(observation).predicted_error


def test_compute_plan_equivalent_observations_give_equal_plans(robot_agent):
    observation = make_observation(goal_keys=KEYS[:1])
    equivalent = observation | {
        "desired_robot.joints": None,
        "robot.joints": observation["robot.joints"].tolist(),
        "side.camera": torch.tensor(observation["side.camera"])
        .permute(2, 0, 1)
        .repeat_interleave(2, 1)
        .repeat_interleave(2, 2),
        "unused": "text",
    }
    expected = robot_agent.compute_plan(observation).actions
    np.testing.assert_array_equal(robot_agent.compute_plan(equivalent).actions, expected)


@pytest.mark.parametrize("goal_keys", [KEYS, KEYS[:1]])
def test_compute_plan_goal_equal_to_observation_is_reached(robot_agent, goal_keys):
    robot = JointRobot(np.random.default_rng(0))
    assert robot_agent.compute_plan(robot.observe() | robot.observe_goal(robot.joints, goal_keys)).is_goal_reached
    assert not robot_agent.compute_plan(make_observation(0, goal_keys)).is_goal_reached


@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_compute_plan_starts_at_robot_and_keeps_demonstrated_speed(robot_agent, robot_demos, small_planner, planner):
    robot_agent.policy.planner = small_planner if planner == "paper" else EAGER_FAST
    episodes = [robot_demos.get_episode_actions(index) for index in range(len(robot_demos))]
    max_change = np.max([np.abs(np.diff(actions, axis=0)).max(axis=0) for actions in episodes], axis=0)
    observations = [make_observation(seed) for seed in range(6)]
    for observation, plan in zip(observations, robot_agent.compute_plan(stack_observations(observations)), strict=True):
        start = observation["robot.joints"].clip(robot_agent.action_space.low, robot_agent.action_space.high)
        assert (np.abs(np.diff([start, *plan.actions], axis=0)) <= 1.001 * max_change).all()
        assert (plan.actions[:, 1] == 7).all()
        assert plan.render().shape == (len(plan.actions) // 5, 16, 16, 3)


def test_predict_blocked_robot_does_not_accumulate_setpoint(robot_agent):
    robot = JointRobot(np.random.default_rng(0))
    observation = robot.observe(LOW) | robot.observe_goal(HIGH)
    actions = [robot_agent.predict(observation, episode_start=step == 0)[0] for step in range(100)]
    networks = robot_agent.policy.networks
    limit = robot_agent.action_space.low + (networks.setpoints.max_gap + networks.action_normalizer.bounds[1]).numpy()
    assert (limit < LOW + RANGE / 2).all()
    assert (np.max(actions, axis=0) <= limit + 1e-3 * RANGE).all()
    assert (np.max(actions, axis=0) > LOW + 0.05 * RANGE)[[0, 2]].all()


@pytest.mark.parametrize("episode_start", [None, True])
def test_predict_new_goal_continues_from_last_action_unless_episode_start(robot_agent, episode_start):
    observation = make_observation()
    action, state = robot_agent.predict(observation)
    joints = (observation["robot.joints"] + action) / 2  # the robot lags behind its target
    new_goal = observation | {"robot.joints": joints, "desired_robot.joints": joints}
    _, state = robot_agent.predict(new_goal, state, episode_start)
    start = 2 * state.actions[0, 0] - state.actions[0, 1]  # a block's actions are evenly spaced
    assert state.step.tolist() == [1]
    np.testing.assert_allclose(start, joints if episode_start else action, rtol=1e-5)


def test_agent_without_env_takes_task_of_demos(demos):
    assert IMWMAgent(None, demos, model=ROBOT_MODEL).task == "tworoom"


def test_predict_staggered_batch_equals_single_environments(robot_agent):
    observations = [make_observation(seed) for seed in range(2)]
    start_flags = np.array([[step == 0, step in (0, 3)] for step in range(9)])

    def run_episode(observation, flags):
        return [robot_agent.predict(observation, episode_start=flag)[0] for flag in flags]

    expected = np.stack([run_episode(observations[index], start_flags[:, index]) for index in range(2)], axis=1)
    actual = run_episode(stack_observations(observations), start_flags)
    np.testing.assert_allclose(actual / RANGE, expected / RANGE, atol=1e-3)


@pytest.mark.parametrize(
    ("shift", "episode_start", "expected_step"), [(0.01, None, 2), (0.5, None, 1), (0.5, False, 2), (None, None, 2)]
)
def test_predict_clearly_different_goal_vector_starts_episode(robot_agent, shift, episode_start, expected_step):
    observation = make_observation()
    _, state = robot_agent.predict(observation)
    goal = None if shift is None else observation["desired_robot.joints"] + shift * RANGE
    _, state = robot_agent.predict(observation | {"desired_robot.joints": goal}, state, episode_start)
    assert state.step.tolist() == [expected_step]


@pytest.mark.slow
@pytest.mark.parametrize("goal_keys", [KEYS, KEYS[:1]])
def test_compiled_planner_equals_eager_planner(robot_agent_path, robot_agent, goal_keys):
    observation = stack_observations([make_observation(seed, goal_keys) for seed in range(3)])
    compiled_agent = IMWMAgent.load(robot_agent_path, device="cpu", planner="fast")
    for _ in range(11):
        expected, _ = robot_agent.predict(observation)
        np.testing.assert_allclose(compiled_agent.predict(observation)[0] / RANGE, expected / RANGE, atol=1e-3)


@pytest.mark.parametrize("source", ["file", "dict"])
def test_set_parameters_adopts_architecture_chosen_from_data(robot_demos, robot_agent, robot_agent_path, source):
    agent = create_robot_agent(robot_demos)
    agent.set_parameters(robot_agent_path if source == "file" else robot_agent.get_parameters())
    assert hash_weights(agent.policy) == hash_weights(robot_agent.policy)


def test_set_parameters_file_with_other_inputs_raises(robot_agent_path):
    with pytest.raises(ValueError, match="must have the inputs"):
        IMWMAgent(gym.make(TWOROOM), model=ROBOT_MODEL).set_parameters(robot_agent_path)


def test_measure_gate_reads_further_inputs(robot_agent):
    observation = stack_observations([make_observation(seed) for seed in range(8)])
    changed = observation | {"robot.joints": observation["robot.joints"][::-1]}
    assert robot_agent.policy.measure_gate(changed) != robot_agent.policy.measure_gate(observation)
