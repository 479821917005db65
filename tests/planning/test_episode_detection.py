from functools import cache
from itertools import cycle, islice

import numpy as np
import pytest
from helpers import make_first_observations
from planning_helpers import load_policy

from imwm_agents.planning.episode_detection import GOAL_MOTION_RADIUS, InterleavingDetector, detect_changes
from imwm_envs import GoalEnv


@cache
def get_goals(task):
    return make_first_observations(task, range(20))["desired_goal"]


def convert_to_uint8(values):
    return values.round().clip(0, 255).astype(np.uint8)


def add_noise(images, seed):
    return convert_to_uint8(np.random.default_rng(seed).normal(images, 4))


def count_steps(task, goals, episode_starts=None):
    """The `step` of each environment after one call per batch of `goals`, with frames that never change."""
    policy = load_policy(task=task, num_iterations=0)
    state = None
    for goal, episode_start in zip(goals, episode_starts or [None] * len(goals), strict=True):
        _, state = policy.predict({"observation": get_goals(task), "desired_goal": goal}, state, episode_start)
    return state.step.tolist()


@pytest.mark.slow
def test_noisy_goal_starts_no_episode(task):
    assert count_steps(task, [add_noise(get_goals(task), seed) for seed in range(10)]) == [10] * 20


@pytest.mark.slow
def test_changed_exposure_starts_no_episode(task):
    goals = [convert_to_uint8(gain * get_goals(task)) for gain in (1.0, 0.85, 1.0, 1.2, 1.0)]
    assert count_steps(task, goals) == [5] * 20


@pytest.mark.slow
def test_slowly_moving_goal_seldom_starts_episode(task):
    """Each goal advances along a demonstration at a quarter of its speed. An occlusion can still change it abruptly."""
    env = GoalEnv(task)
    trajectories = []
    for seed in range(5):
        simulator = env.simulator
        rng = np.random.default_rng(seed)
        simulator.randomize(rng)
        actions = simulator.demonstrate(rng)
        states = np.array([simulator.step(next(actions))[-1] for _ in range(16)])
        interpolated = np.linspace(states[:-1], states[1:], 4, endpoint=False, axis=1).reshape(60, -1)
        trajectories.append([simulator.render_state(state, 64) for state in interpolated])
    policy = load_policy(task=task, num_iterations=0)
    frames = get_goals(task)[:5]
    steps = [
        policy.predict({"observation": frames, "desired_goal": goals})[1].step
        for goals in np.swapaxes(trajectories, 0, 1)
    ]
    assert np.mean(np.equal(steps[1:], 1)) <= 0.02


@pytest.mark.slow
def test_different_goal_starts_episode(task):
    goals = get_goals(task)
    assert count_steps(task, [goals, np.roll(goals, 1, axis=0)]) == [1] * 20


@pytest.mark.slow
def test_different_noisy_goal_starts_episode(task):
    goals = get_goals(task)
    assert count_steps(task, [add_noise(goals, 0), add_noise(np.roll(goals, 1, axis=0), 1)]) == [1] * 20


def test_episode_start_is_trusted():
    goals = get_goals("tworoom")
    other_goals = np.roll(goals, 1, axis=0)
    assert count_steps("tworoom", [goals, other_goals], [[True] * 20, [False] * 20]) == [2] * 20
    assert count_steps("tworoom", [goals, goals], [[True] * 20, [True, False] * 10]) == [1, 2] * 10


@pytest.mark.parametrize("shape", [(12, 50, 1), (100, 90, 3), (224, 224, 4), (100, 100, 6), (64, 64, 12)])
def test_detect_changes_supports_any_image_shape(shape):
    image = np.full(shape, 100, np.uint8)
    changed = image.copy()
    changed[: shape[0] // 3, : shape[1] // 3, -1] = 200
    changes = detect_changes(np.stack([image, image]), np.stack([add_noise(image, 0), changed]), GOAL_MOTION_RADIUS)
    assert changes.tolist() == [False, True]


def run_alternating_envs(task, env_count, has_equal_goals=False, turn_length=1, has_state=False):
    """Return how many environments succeed."""
    policy = load_policy("fast", task)
    envs = [GoalEnv(task) for _ in range(env_count)]
    observations = []
    for seed, env in enumerate(envs):
        observation, info = env.reset(seed=seed)
        if seed == 0:
            goal_state = info["goal_state"]
        if has_equal_goals:
            observation, _ = env.reset(options={"state": info["state"], "goal_state": goal_state})
        observations.append(observation)
    states = [None] * env_count
    successful_indices = set()
    for turn, index in enumerate(islice(cycle(range(env_count)), env_count * 50 // turn_length)):
        for _ in range(turn_length):
            arguments = (states[index], [turn < env_count]) if has_state else ()
            action, states[index] = policy.predict(observations[index], *arguments)
            observations[index], _, is_success, _, _ = envs[index].step(action)
            if is_success:
                successful_indices.add(index)
    return len(successful_indices)


@pytest.mark.slow
@pytest.mark.parametrize("has_equal_goals", [False, True])
@pytest.mark.parametrize("env_count", [2, 3, 10])
def test_alternating_envs_without_state_raises(task, env_count, has_equal_goals):
    with pytest.raises(ValueError, match="state=None"):
        run_alternating_envs(task, env_count, has_equal_goals)


def test_alternating_envs_in_turns_of_several_steps_raises():
    with pytest.raises(ValueError, match="state=None"):
        run_alternating_envs("tworoom", 2, turn_length=3)


def test_alternating_envs_with_state_succeeds():
    assert run_alternating_envs("tworoom", 3, has_state=True) == 3


@pytest.mark.slow
@pytest.mark.parametrize("has_noise", [False, True])
@pytest.mark.parametrize("seeds", [range(10), [0, 1] * 3 + [2, 3, 4] * 3], ids=["distinct", "repeated"])
def test_stateless_episodes_without_reset_restart_and_never_raise(task, seeds, has_noise):
    policy = load_policy("fast", task)
    env = GoalEnv(task)
    rng = np.random.default_rng(0)
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        for step in range(1, 51):
            if has_noise:
                observation = {key: add_noise(image, rng) for key, image in observation.items()}
            action, state = policy.predict(observation)
            assert state.step.tolist() == [step]
            observation, _, is_success, _, _ = env.step(action)
            if is_success:
                break


def test_interleaving_detector_allows_repeated_short_episodes():
    """Each episode's last frame is similar to its first, with which the next repetition starts."""
    goals = get_goals("tworoom")
    detector = InterleavingDetector()
    for index in [0, 1] * 10:
        for shift in range(4):
            detector.record_call(np.roll(goals[[index + 3]], shift, axis=1), goals[[index]])
    assert detector._goal_return_count == 0


def test_interleaving_detector_allows_repeated_first_observations():
    goals = get_goals("tworoom")
    detector = InterleavingDetector()
    for index in [0, 1, 2] * 10:
        detector.record_call(goals[[index + 3]], goals[[index]])
    with pytest.raises(ValueError, match="state=None"):  # but not frames that progress
        for call_index, index in enumerate([0, 1, 2] * 10):
            detector.record_call(add_noise(goals[[index + 3]], call_index), goals[[index]])
