"""SB3's contract for `predict`, and the plans that the policy keeps between calls."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, TWOROOM, make_first_observations, stack_observations
from planning_helpers import TEST_PLANNERS, compute_first_plans, load_policy, run_stateless_episode
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecTransposeImage

from imwm_agents import IMWMPolicy
from imwm_envs.spaces import make_pixel_goal_space


@pytest.fixture(params=TEST_PLANNERS)
def policy(request):
    return load_policy(request.param)


def test_predict_layouts_and_containers_give_equal_actions(policy):
    batch = make_first_observations("tworoom", [0])
    single = {key: images[0] for key, images in batch.items()}
    expected = policy.predict(single)[0]
    assert expected.dtype == np.float32
    assert policy.action_space.contains(expected)
    for observation, shape in [
        (batch, (1, 2)),
        ({key: images.transpose(0, 3, 1, 2) for key, images in batch.items()}, (1, 2)),
        ({key: image.transpose(2, 0, 1) for key, image in single.items()}, (2,)),
        ({key: torch.from_numpy(image) for key, image in single.items()}, (2,)),
        ({key: np.broadcast_to(image, image.shape) for key, image in single.items()}, (2,)),
    ]:
        policy.reset()
        action = policy.predict(observation, deterministic=True)[0]
        np.testing.assert_array_equal(action, expected.reshape(shape), strict=True)


@pytest.mark.parametrize("has_flags", [True, False])
def test_predict_with_state_equals_stateless_calls(policy, has_flags):
    observations, expected = run_stateless_episode(policy, seed=1)
    for _ in range(2):
        state = None
        for step, observation in enumerate(observations):
            action, state = policy.predict(observation, state, np.array([step == 0]) if has_flags else None)
            np.testing.assert_array_equal(action, expected[step])


def test_predict_detects_episode_start_without_reset(policy):
    _, expected = run_stateless_episode(policy, seed=1, step_count=12)
    np.testing.assert_array_equal(run_stateless_episode(policy, 1, 12)[1], expected)  # the first frame returns
    run_stateless_episode(policy, seed=2, step_count=7)
    np.testing.assert_array_equal(run_stateless_episode(policy, 1, 12)[1], expected)  # the goal changes


def test_predict_with_unchanged_frame_continues_plan(policy):
    observations, expected = run_stateless_episode(policy, seed=1, step_count=5)
    policy.reset()
    np.testing.assert_array_equal([policy.predict(observations[0])[0] for _ in range(5)], expected)


def test_predict_copies_observation_buffers(policy):
    observations, expected = run_stateless_episode(policy, seed=1, step_count=8)
    first_observations, _ = run_stateless_episode(policy, seed=2, step_count=3)
    policy.reset()
    buffers = copy.deepcopy(observations[0])
    actions = []
    for observation in first_observations + observations:
        for key, buffer in buffers.items():
            buffer[:] = observation[key]
        action = policy.predict(buffers)[0]
        actions.append(action.copy())
        action[:] = 9
    np.testing.assert_array_equal(actions[3:], expected)


def test_predict_restarts_environments_independently(policy):
    long_observations, long_actions = run_stateless_episode(policy, seed=1)
    short_observations, short_actions = run_stateless_episode(policy, seed=2, step_count=23)
    restarted_observations = short_observations[:7] + short_observations
    restarted_actions = [*short_actions[:7], *short_actions]
    state = None
    for step, observations in enumerate(zip(restarted_observations, long_observations, strict=True)):
        actions, state = policy.predict(stack_observations(observations), state, np.array([step in (0, 7), step == 0]))
        np.testing.assert_allclose(actions, [restarted_actions[step], long_actions[step]], atol=1e-3)


@pytest.mark.parametrize(
    "convert",
    [lambda state: state, lambda state: pickle.loads(pickle.dumps(state)), lambda state: list(map(np.asarray, state))],
)
def test_predict_can_reuse_old_state(policy, convert):
    observations, expected = run_stateless_episode(policy, seed=1)
    policy.reset()
    first_state = convert(policy.predict(observations[0])[1])
    for _ in range(2):
        state = first_state
        for step in range(1, 30):
            action, state = policy.predict(observations[step], state)
            np.testing.assert_array_equal(action, expected[step])


def test_predict_accepts_sliced_state(policy):
    observation = make_first_observations("tworoom", range(3))
    last_observation = {key: images[2:] for key, images in observation.items()}
    _, state = policy.predict(observation)
    last_state = tuple(values[2:] for values in state)
    for _ in range(6):
        expected, state = policy.predict(observation, state)
        actual, last_state = policy.predict(last_observation, last_state)
        np.testing.assert_allclose(actual, expected[2:], atol=1e-3)


def test_seed_determines_search():
    observation = make_first_observations("tworoom", range(4))
    policy = load_policy()
    first, same, other = (
        compute_first_plans(policy.with_planner(policy.planner, seed=seed), observation) for seed in (1, 1, 2)
    )
    assert first.equal(same)
    assert not first.equal(other)


def test_predict_preserves_global_generator(policy):
    generator_state = torch.get_rng_state()
    run_stateless_episode(policy, seed=0, step_count=6)
    assert torch.get_rng_state().equal(generator_state)


def test_planner_assignment_reaches_next_episode():
    observation = make_first_observations("tworoom", [0])
    policy = load_policy("paper")
    compute_first_plans(policy, observation)
    policy.planner = TEST_PLANNERS["fast"]
    assert compute_first_plans(policy, observation).equal(compute_first_plans(load_policy("fast"), observation))


def test_pickled_policy_continues_episode(policy):
    observations, expected = run_stateless_episode(policy, seed=1, step_count=12)
    run_stateless_episode(policy, seed=1, step_count=3)
    copied_policy = pickle.loads(pickle.dumps(policy))
    np.testing.assert_array_equal(
        [copied_policy.predict(observation)[0] for observation in observations[3:]], expected[3:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda env: env, VecTransposeImage])
@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_sb3_evaluate_policy_reaches_goals(planner, wrap, small_planner):
    policy = IMWMPolicy.load("tworoom", "cpu", planner=small_planner if planner == "paper" else TEST_PLANNERS["fast"])
    success_rate, _ = evaluate_policy(policy, wrap(make_vec_env(TWOROOM, 3, seed=0)), n_eval_episodes=12)
    assert success_rate > 0.8


@pytest.mark.parametrize("image_shape", [(20, 30), (100, 90, 6)])
def test_predict_any_spaces_gives_valid_actions(image_shape):
    action_space = gym.spaces.Box(np.array([[-3.0, 100.0]]), np.array([[-2.0, 512.0]]), dtype=np.float64)
    observation_space = make_pixel_goal_space(image_shape)
    observation_space.seed(0)
    policy = IMWMPolicy(observation_space, action_space, TINY_MODEL, TEST_PLANNERS["fast"])
    for _ in range(7):
        assert action_space.contains(policy.predict(observation_space.sample())[0])


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda observation, _: [(observation, {})], "Unpack"),
        (lambda observation, state: [observation, state], "state has batch size 3, but observation has batch size 2"),
        (lambda observation, _: [observation, True], "state must be None or a value that predict returned, got bool"),
        (lambda observation, _: [observation, None, [True]], "episode_start must have 2 flags, got 1"),
    ],
)
def test_predict_invalid_arguments_raise(make_arguments, message):
    policy = load_policy()
    _, state = policy.predict(make_first_observations("tworoom", range(3)))
    with pytest.raises(ValueError, match=message):
        policy.predict(*make_arguments(make_first_observations("tworoom", range(2)), state))
