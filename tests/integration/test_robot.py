"""From a robot's dataset to closed-loop control."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, TINY_MODEL, run_python
from joint_robot import (
    EAGER_FAST,
    HIGH,
    KEYS,
    LOW,
    RANGE,
    JointRobot,
    create_robot_agent,
    make_demonstrations,
    record_episodes,
)
from lerobot_writer import write_lerobot
from stable_baselines3.common.callbacks import ConvertCallback

from imwm_agents import IMWMAgent, Protocol, TrainingConfig, evaluate
from imwm_agents.cli import main
from imwm_agents.models.networks import hash_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]

SMALL_BATCHES = {
    f"{name}_batch_size": 64 for name in ("predictor", "proposal", "scorer", "retrieval", "distance", "moves")
}


def write_dataset(fps=30):
    episodes = [
        {
            "observation.images.wrist": episode["observation"][:, ::-1].copy(),
            "observation.images.top": episode["observation"],
            "observation.state": episode["robot.joints"],
            "observation.environment_state": episode["robot.joints"][:, :2].copy(),
            "action": episode["action"],
        }
        for episode in record_episodes(6, step_count=80)
    ]
    write_lerobot(Path("dataset"), episodes, fps=fps)


def test_trained_agent_reaches_joint_goal_and_image_goal():
    training = TrainingConfig(subgoal_step_limit=0, fusion_fraction=0.75, **SMALL_BATCHES)
    agent = create_robot_agent(make_demonstrations(record_episodes(60)), training=training).learn(
        1500, log_interval=None
    )
    agent.policy.planner = replace(EAGER_FAST, subgoals=False)
    rng = np.random.default_rng(1)
    for goal_keys, tolerance in ((KEYS, 0.03), (KEYS[:1], 0.08)):
        errors = []
        for _ in range(8):
            robot = JointRobot(rng)
            goal = (LOW + (HIGH - LOW) * rng.uniform(0.1, 0.9, 3)).astype(np.float32)
            for step in range(50):
                robot.step(agent.predict(robot.observe() | robot.observe_goal(goal, goal_keys), None, step == 0)[0])
            errors.append(np.abs((robot.joints - goal) / RANGE).max())
        assert np.mean(errors) < tolerance


def test_resumed_run_with_early_stopping_equals_uninterrupted_run(robot_demos, monkeypatch):
    monkeypatch.setattr("imwm_agents.training.resume.CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("imwm_agents.training.early_stopping.MIN_CHECK_INTERVAL", 2)
    monkeypatch.setattr("imwm_agents.training.early_stopping.MAX_LOSS_RATIO", 0)  # every stage restores weights
    training = TrainingConfig(subgoal_step_limit=10, **SMALL_BATCHES)
    expected = create_robot_agent(robot_demos, training=training).learn(40, log_interval=None).policy
    for stop_step in (6, 20):  # in the first stage, and in a later one
        agent = create_robot_agent(robot_demos, training=training)
        callback = ConvertCallback(lambda *_, agent=agent, stop_step=stop_step: agent.num_timesteps < stop_step)
        agent.learn(40, callback, workspace="workspace")
    resumed = create_robot_agent(robot_demos, training=training).learn(40, workspace="workspace").policy
    assert "fusion" in expected.metadata.training[0].selected_steps
    assert resumed.metadata == expected.metadata
    assert hash_weights(resumed) == hash_weights(expected)


def test_train_and_validate_commands_on_lerobot_dataset(capsys):
    write_dataset(fps=60)
    main(["train", "--demos", "dataset", "--steps", "20", "--output", "agent.zip"])
    output = capsys.readouterr().out
    assert "Input 'observation' (the dataset's 'observation.images.top'): 16 x 16 x 3 images" in output
    assert "can add: 'observation.environment_state'" in output
    assert "3 values, 1 of them constant; absolute targets" in output
    assert "5 blocks of 10 steps" in output
    agent = IMWMAgent.load("agent.zip", planner=EAGER_FAST)
    assert agent.observation_keys == ("observation", "observation.images.wrist", "observation.state")

    main(["validate", "agent.zip", "--demos", "dataset", "--output", "report"])
    result = json.loads(Path("report/validation.json").read_text())
    assert (result["episode_indices"], result["step_count"]) == ([4, 5], 50)
    report = Path("report/README.md").read_text()
    for name, error in result["last_action_errors"].items():
        assert f"| {name} | {error['value']:.2f} [" in report
    figure_names = sorted(path.name for path in Path("report").glob("*.png"))
    assert figure_names == ["action-errors.png", "plans.png", "predicted-images.png", "prediction-errors.png"]
    assert all(f"]({name})" in report for name in figure_names)


def test_train_command_selects_first_camera_and_inputs():
    write_dataset()
    options = ["--image-key", "observation.images.wrist", "--observation-keys", "observation.state"]
    main(["train", "--demos", "dataset", "--steps", "10", "--output", "agent", "--setpoint-actions", "False", *options])
    policy = IMWMAgent.load("agent", planner=EAGER_FAST).policy
    assert policy.observation_keys == ("observation", "observation.state")
    assert policy.metadata.image_key == "observation.images.wrist"
    assert policy.networks.setpoints is None


def test_lerobot_example_runs_its_control_loop():
    write_dataset()
    process = run_python(REPOSITORY_ROOT / "examples/lerobot_agent.py", "dataset", "--steps", "10")
    assert process.returncode == 0, process.stderr
    assert "Repeat the previous action: " in process.stdout
    assert "40 steps; the slowest predict" in process.stdout


@pytest.mark.parametrize(("cameras", "is_predictive"), [(("front", "wrist"), False), (("wrist",), True)])
def test_cube_with_wrist_camera_collects_trains_and_evaluates(cameras, is_predictive, monkeypatch):
    monkeypatch.setattr("imwm_agents.training.config.MIN_EPISODE_COUNT", 6)
    monkeypatch.setattr("imwm_agents.training.preparation.SMALL_DATASET_EPISODE_COUNT", 4)
    keys = ("observation", *cameras[1:], "proprio")
    env = gym.make("imwm/Cube-v0", cameras=cameras, proprio=True)
    IMWMAgent(env, observation_keys=keys, model=TINY_MODEL, planner=EAGER_FAST).learn(20).save("agent")
    agent = IMWMAgent.load("agent", planner=EAGER_FAST)
    config = agent.policy.networks.config
    assert (config.predictive_encoder, config.setpoint_actions) == (is_predictive, False)
    result = evaluate(agent, Protocol("cube", image_goal_only=True, floors=False), 1, workers=1)
    assert (tuple(result.protocol["cameras"]), result.protocol["proprio"]) == (cameras, True)
    assert agent.compute_plan(env.reset(seed=0)[0]).render().shape[1:] == (64, 64, 3)
