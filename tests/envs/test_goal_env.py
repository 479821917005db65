"""The goal-reaching layer, on all four tasks."""

import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as check_gymnasium_env
from helpers import TWOROOM, run_python
from stable_baselines3.common.env_checker import check_env as check_sb3_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from imwm_envs import GoalEnv

DOWN = np.array([0, 1], np.float32)


def record_steps(env, actions):
    """Return every output of each step, with arrays as bytes."""
    steps = []
    for action in actions:
        observation, *outputs, info = env.step(action)
        observation_bytes = {key: value.tobytes() for key, value in observation.items()}
        steps.append((info["state"].tobytes(), observation_bytes, *outputs))
    return steps


def step_into_contact(env):
    """Follow the demonstrator until the block is being pushed, or the cube is being lifted."""
    previous_state = env.simulator.get_state()
    for step_index, action in enumerate(env.simulator.demonstrate(np.random.default_rng(0))):
        state = env.step(action)[4]["state"]
        if env.task == "pusht":
            is_in_contact = np.linalg.norm((state - previous_state)[2:4]) > 3
        elif env.task == "cube":
            is_in_contact = state[16] > 0.08 > previous_state[16]
        else:
            is_in_contact = True
        if step_index >= 3 and is_in_contact:
            return
        assert step_index < 200
        previous_state = state


def get_global_rng_states():
    return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002


@pytest.mark.slow
@pytest.mark.parametrize("obs_type", ["pixels", "state"])
def test_env_passes_both_checkers(env_id, obs_type):
    env = gym.make(env_id, obs_type=obs_type, render_mode="rgb_array").unwrapped
    check_gymnasium_env(env)
    check_sb3_env(env, skip_render_check=False)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async", DummyVecEnv, SubprocVecEnv])
def test_vector_env_matches_single_env(env_id, mode):
    single_env = gym.make(env_id)
    single_env.reset(seed=6)
    actions = np.full((2, *single_env.action_space.shape), 0.1, np.float32)
    if isinstance(mode, str):
        envs = gym.make_vec(env_id, 2, mode)
        envs.reset(seed=5)
    else:
        envs = make_vec_env(f"imwm_envs:{env_id}", 2, seed=5, vec_env_cls=mode)
        envs.reset()
    try:
        expected = single_env.step(actions[1])[0]["observation"]
        np.testing.assert_array_equal(envs.step(actions)[0]["observation"][1], expected)
        end_counts = sum(np.sum(envs.step(actions)[2:-1], axis=0) for _ in range(52))
        assert end_counts.all()
    finally:
        envs.close()


def test_reset_seed_determines_episode_without_global_rng(task):
    global_states = get_global_rng_states()
    used_env = GoalEnv(task)
    new_env = GoalEnv(task)
    actions = np.random.default_rng(0).uniform(-1, 1, (10, *used_env.action_space.shape))
    first_state = used_env.reset(seed=1)[1]["state"]
    record_steps(used_env, actions)
    assert not np.array_equal(used_env.reset(seed=2)[1]["state"], first_state)
    new_env.reset(seed=2)
    assert record_steps(used_env, actions) == record_steps(new_env, actions)
    assert get_global_rng_states() == global_states


def test_reset_options_reproduce_episode(task):
    expected_observation, expected_info = GoalEnv(task).reset(seed=3)
    goal_state = expected_info["goal_state"]
    env = GoalEnv(task)
    observation, info = env.reset(options={"state": expected_info["state"], "goal_state": goal_state})
    np.testing.assert_allclose(info["state"], expected_info["state"], atol=1e-9)
    np.testing.assert_equal(observation, expected_observation)
    observation, info = env.reset(options={"state": goal_state, "goal_state": goal_state})
    assert info["is_success"]
    np.testing.assert_array_equal(observation["observation"], observation["desired_goal"])


def test_reset_training_stream_differs_from_evaluation_stream():
    training_state = GoalEnv("tworoom", training=True).reset(seed=0)[1]["state"]
    assert not np.array_equal(training_state, GoalEnv("tworoom").reset(seed=0)[1]["state"])


def test_reset_resamples_solved_starts_unless_allowed():
    def count_solved_starts(env):
        return sum(env.reset(seed=seed)[1]["is_success"] for seed in range(200))

    assert count_solved_starts(GoalEnv("tworoom")) == 0
    assert 8 < count_solved_starts(GoalEnv("tworoom", allow_solved_start=True)) < 45


def test_reset_without_goal_offset_gives_farther_goals():
    def compute_mean_distance(env):
        infos = [env.reset(seed=seed)[1] for seed in range(60)]
        return np.mean([np.linalg.norm(info["state"] - info["goal_state"]) for info in infos])

    assert compute_mean_distance(gym.make(TWOROOM, goal_offset=None)) > 1.5 * compute_mean_distance(gym.make(TWOROOM))


@pytest.mark.parametrize(
    ("task", "options", "step_limit"),
    [("tworoom", {"goal_offset": None}, 300), ("pusht", {"challenge": "classic"}, 300), ("reacher", {}, 50)],
)
def test_step_truncates_at_step_limit(task, options, step_limit):
    env = GoalEnv(task, obs_type="state", **options)
    env.reset(seed=0)
    truncations = [env.step(np.zeros(2))[3] for _ in range(step_limit)]
    assert truncations == [False] * (step_limit - 1) + [True]


def test_step_after_truncation_keeps_simulating():
    env = gym.make(TWOROOM, goal_offset=7)
    env.reset(options={"state": [30, 100], "goal_state": [200, 200]})
    steps = [env.step(DOWN) for _ in range(16)]
    assert [step[3] for step in steps] == [False] * 13 + [True] * 3
    assert steps[-1][4]["state"].tolist() == [30, 180]


def test_step_success_gives_reward_and_terminates():
    env = gym.make(TWOROOM)
    env.reset(options={"state": [30, 100], "goal_state": [30, 121]})
    assert [env.step(DOWN)[1:4] for _ in range(2)] == [(0, False, False), (1, True, False)]


@pytest.mark.slow
def test_restore_is_exact_across_instances_and_processes(task, tmp_path):
    env = GoalEnv(task)
    second_env = GoalEnv(task)
    cases = []
    for seed in range(6):
        env.reset(seed=seed)
        step_into_contact(env)
        snapshot = env.snapshot()
        assert len(pickle.dumps(snapshot)) < 5000
        actions = np.random.default_rng(seed).uniform(-0.3, 0.3, (50, *env.action_space.shape))
        expected_steps = record_steps(env, actions)
        expected_next_start = env.reset()[1]["state"]
        for restored_env in (env, second_env):
            restored_env.restore(snapshot)
            assert record_steps(restored_env, actions) == expected_steps
            np.testing.assert_array_equal(restored_env.reset()[1]["state"], expected_next_start)
        cases.append((snapshot, actions, [step[0] for step in expected_steps]))

    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    program = f"""
import pickle, imwm_envs
env = imwm_envs.GoalEnv({task!r})
for snapshot, actions, states in pickle.load(open("cases", "rb")):
    env.restore(snapshot)
    print([env.step(action)[4]["state"].tobytes() for action in actions] == states)
"""
    assert run_python("-c", program, cwd=tmp_path, check=True).stdout.split() == ["True"] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "pong"}, "Unknown task 'pong'"),
        ({"goal_offset": 0}, "goal_offset must be an integer from 1 to 10000, got 0"),
        ({"goal_offset": 10**9}, "goal_offset must be .*, got 1000000000"),
        ({"goal_offset": 2.5}, "goal_offset must be .*, got 2.5"),
        ({"goal_offset": True}, "goal_offset must be .*, got True"),
        ({"visuals": "fancy"}, "visuals must be .*, got 'fancy'"),
        ({"obs_type": "depth"}, "obs_type must be .*, got 'depth'"),
        ({"render_mode": "human"}, "render_mode must be .*, got 'human'"),
        ({"challenge": "classic"}, r"challenge must be one of \[None\] for tworoom"),
        ({"challenge": "classic", "goal_offset": 9}, "Omit goal_offset"),
    ],
)
def test_constructor_rejects_invalid_argument(options, message):
    with pytest.raises(ValueError, match=message):
        GoalEnv(**{"task": "tworoom", **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        pytest.param(
            lambda env: GoalEnv("tworoom", goal_offset=1).reset(seed=0),
            "already met their goal",
            marks=pytest.mark.slow,
        ),
        (lambda env: GoalEnv("reacher").restore(env.snapshot()), "snapshot.task must be 'reacher', got 'tworoom'"),
        (lambda env: env.reset(options={"state": [50, 50]}), "options must have .*goal_state"),
        (lambda env: env.reset(options={"state": [50], "goal_state": [50, 50]}), r"state must have shape \(2,\)"),
        (lambda env: env.step([np.nan, 0]), "action must be finite"),
    ],
)
def test_methods_reject_invalid_input(call, message):
    env = GoalEnv("tworoom")
    env.reset(seed=0)
    with pytest.raises(ValueError, match=message):
        call(env)


def test_snapshot_before_reset_raises():
    with pytest.raises(gym.error.ResetNeeded):
        GoalEnv("tworoom").snapshot()
