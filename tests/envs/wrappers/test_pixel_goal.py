"""`PixelGoal` on third-party environments."""

import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env as check_gymnasium_env
from helpers import TWOROOM
from point_env import PointEnv, is_near_target, make_point_task
from stable_baselines3.common.env_checker import check_env as check_sb3_env

from imwm_envs import Goal, GoalEnv, PixelGoal, reached_by
from imwm_envs.wrappers.time_limit import suspend_time_limits

NO_MOTION = np.array([20, -2.5, 0])
RIGHT = np.array([20, -2.4, 0])
DISTANT_GOALS = [Goal(np.zeros((9, 9, 3), np.uint8), np.array([5, 5]))]

ignore_checker_advice = pytest.mark.filterwarnings(
    "ignore:.*(unwrapped version|symmetric and normalized|action space has dtype|minimal resolution)"
)


class CustomStartEnv(PointEnv):
    """Its start comes from `sample_start(env, seed)`."""

    def __init__(self, sample_start):
        super().__init__()
        self.sample_start = sample_start

    def reset(self, *, seed=None, options=None):
        self.position = 0.1 + 0.6 * np.array(self.sample_start(self, seed))
        return self.position.copy(), {}


class TransformRender(gym.Wrapper):
    def __init__(self, env, transform):
        super().__init__(env)
        self.transform = transform

    def render(self):
        return self.transform(self.env.render())


def make_reachable_task(env):
    """The goal is six `RIGHT` actions from the start."""
    return PixelGoal(env, reached_by(lambda _: RIGHT, 6), lambda position, _, target: np.allclose(position, target))


def assert_goal_is_reachable(env, seed):
    env.reset(seed=seed)
    for _ in range(6):
        observation, reward, terminated, _, info = env.step(RIGHT)
    assert (reward, terminated, info["is_success"]) == (1, True, True)
    np.testing.assert_array_equal(observation["observation"], observation["desired_goal"])


def make_tworoom_task(**options):
    def is_success(observation, info, target):
        return np.linalg.norm(observation["observation"] - target["observation"]) < 16

    env = gym.make(TWOROOM, obs_type="state", render_mode="rgb_array")
    return PixelGoal(env, reached_by("random"), is_success, **options)


def make_registered_point_task():
    env = gym.make(EnvSpec("Point-v0", PointEnv, max_episode_steps=7), render_mode="rgb_array")
    env.metadata = {**env.metadata, "render_modes": ["human", "rgb_array"]}
    return PixelGoal(env, reached_by("random"), is_near_target, image_size=(21, 35), grey=True)


@ignore_checker_advice
@pytest.mark.parametrize("make_task", [make_registered_point_task, make_tworoom_task])
def test_wrapper_passes_both_checkers(make_task):
    check_gymnasium_env(make_task())
    check_sb3_env(make_task(), skip_render_check=False)


def test_spec_remakes_equal_task():
    env = make_tworoom_task(image_size=40, grey=True, max_steps=9)
    remade_env = gym.make(env.spec)
    assert remade_env.max_steps == 9
    np.testing.assert_equal(remade_env.reset(seed=3), env.reset(seed=3))


def test_spec_remakes_task_whose_entry_point_applies_wrapper():
    env = gym.make(EnvSpec("PointTask-v0", make_point_task))
    np.testing.assert_equal(gym.make(env.spec).reset(seed=3), env.reset(seed=3))


def test_unwrapped_hides_only_compute_reward():
    env = make_tworoom_task()
    assert isinstance(env.unwrapped, GoalEnv)
    assert not hasattr(env.unwrapped, "compute_reward")
    assert hasattr(env.env.unwrapped, "compute_reward")
    env.unwrapped.goal_offset = 9
    assert env.env.unwrapped.goal_offset == env.unwrapped.goal_offset == 9


def test_step_truncates_at_max_steps():
    env = make_point_task(image_size=(21, 35), grey=True, max_steps=4)
    observation, info = env.reset(seed=0)
    assert observation["observation"].shape == (21, 35, 1)
    assert not info["is_success"]
    assert [env.step(NO_MOTION)[1:4] for _ in range(4)] == [(0, False, False)] * 3 + [(0, False, True)]


def test_max_steps_replaces_time_limit_below_repeated_actions():
    inner_env = gym.wrappers.RepeatAction(gym.wrappers.TimeLimit(CustomStartEnv(lambda *_: [0, 0]), 3), 2)
    env = PixelGoal(inner_env, DISTANT_GOALS, is_near_target, max_steps=5)
    env.reset(seed=0)
    assert [env.step(RIGHT)[3] for _ in range(5)] == [False] * 4 + [True]
    np.testing.assert_allclose(env.unwrapped.position, [0.1, 0.2])
    inner_env.reset()
    assert [inner_env.step(RIGHT)[3] for _ in range(2)] == [False, True]


def test_max_steps_replaces_step_limit_of_builtin_task():
    env = make_tworoom_task(max_steps=60)
    env.reset(seed=0)
    assert [env.step(np.zeros(2, np.float32))[3] for _ in range(60)] == [False] * 59 + [True]


def test_suspend_time_limits_disables_max_steps_temporarily():
    env = make_point_task(max_steps=1)
    env.reset(seed=0)
    with suspend_time_limits(env):
        assert not env.step(NO_MOTION)[3]
    assert env.step(NO_MOTION)[3]


def test_step_reports_other_truncations():
    class TruncateAtBorder(gym.Wrapper):
        def step(self, action):
            position, reward, terminated, _, info = self.env.step(action)
            return position, reward, terminated, position[1] > 0.135, info

    inner_env = gym.wrappers.TimeLimit(TruncateAtBorder(CustomStartEnv(lambda *_: [0, 0])), 2)
    env = make_reachable_task(inner_env)
    env.reset(seed=0)
    assert [env.step(RIGHT)[2] for _ in range(4)] == [False] * 3 + [True]  # the goal function stopped there too
    env.reset(seed=0)
    assert [env.step(np.array([30, -2.4, 0]))[2:4] for _ in range(4)] == [(False, False)] * 3 + [(False, True)]


@pytest.mark.parametrize(
    "sample_start",
    [
        pytest.param(lambda env, seed: np.random.default_rng(seed).random(2), id="Generator"),
        pytest.param(lambda env, seed: np.random.RandomState(seed).rand(2), id="RandomState"),
        pytest.param(lambda env, seed: np.random.rand(2), id="global numpy"),  # noqa: NPY002
        pytest.param(lambda env, seed: [random.random(), random.random()], id="global python"),
        pytest.param(lambda env, seed: env.observation_space.sample(), id="observation space"),
        pytest.param(lambda env, seed: [env.action_space.sample()[0] / 30, 0], id="action space"),
    ],
)
def test_goal_function_goal_is_reachable_from_seeded_start(sample_start):
    env = make_reachable_task(CustomStartEnv(sample_start))
    final_positions = []
    for seed in (0, 1, 2, 0):
        assert_goal_is_reachable(env, seed)
        final_positions.append(tuple(env.unwrapped.position))
    assert len(set(final_positions)) == 3
    assert final_positions[0] == final_positions[3]


def test_wrapper_preserves_callers_generators():
    def get_states():
        action_space_state = inner_env.action_space.np_random.bit_generator.state
        return pickle.dumps((np.random.get_state(), random.getstate(), action_space_state))  # noqa: NPY002

    inner_env = CustomStartEnv(lambda *_: [np.random.rand(), random.random()])  # noqa: NPY002
    expected = get_states()
    assert_goal_is_reachable(make_reachable_task(inner_env), seed=0)
    assert get_states() == expected


@pytest.mark.parametrize("transform", [np.copy, np.zeros_like], ids=["observed start", "only rendered start"])
def test_goal_function_rejects_env_that_ignores_seed(transform):
    rng = np.random.default_rng(0)
    inner_env = gym.wrappers.TransformObservation(CustomStartEnv(lambda *_: rng.random(2)), transform, None)
    with pytest.raises(ValueError, match=r"two different starts.*list of goals"):
        make_reachable_task(inner_env).reset(seed=0)


@pytest.mark.parametrize("has_targets", [False, True])
def test_listed_goals_match_their_targets(has_targets):
    images = [np.full((9, 9, 4), value, np.uint8) for value in range(3)]
    goals = [Goal(image, index) for index, image in enumerate(images)] if has_targets else images
    targets = []
    env = PixelGoal(PointEnv(), goals, lambda _, __, target: targets.append(target))
    assert [env.reset(seed=seed)[0]["desired_goal"].max() for seed in range(12)] == targets
    assert set(targets) == {0, 1, 2}


@pytest.mark.parametrize(
    ("transform", "expected_channels"),
    [
        pytest.param(lambda image: image[..., [0, 1, 2, 1]], [0, 1, 2, 1], id="depth"),
        pytest.param(lambda image: np.dstack([image, np.full_like(image[..., 0], 255)]), [0, 1, 2], id="opaque alpha"),
        pytest.param(lambda image: np.moveaxis(image, -1, 0) / 255, [0, 1, 2], id="channel-first float"),
    ],
)
def test_observation_keeps_rendered_channels(transform, expected_channels):
    env = make_reachable_task(TransformRender(PointEnv(), transform))
    observation, _ = env.reset(seed=2)
    assert observation in env.observation_space
    for key, rgb_image in make_reachable_task(PointEnv()).reset(seed=2)[0].items():
        np.testing.assert_array_equal(observation[key], rgb_image[..., expected_channels])


def test_reset_rejects_goal_without_rendered_depth():
    env = PixelGoal(TransformRender(PointEnv(), lambda image: image[..., [0, 1, 2, 1]]), DISTANT_GOALS, is_near_target)
    with pytest.raises(ValueError, match="goal image must have a depth channel"):
        env.reset(seed=0)


def test_reset_rejects_depth_that_first_image_lacked():
    depths = iter([255, 100])
    inner_env = TransformRender(PointEnv(), lambda image: np.dstack([image, np.full((50, 90), next(depths), np.uint8)]))
    with pytest.raises(ValueError, match="gave 4 channels, expected 3"):
        PixelGoal(inner_env, DISTANT_GOALS, is_near_target).reset(seed=0)


def test_restore_continues_episode_in_another_instance():
    def record_remaining_steps(env):
        return [env.step(np.array([19, -2.5, 0])) for _ in range(50)] + [env.reset()]

    hooks = {"get_state": lambda env: env.position, "set_state": lambda env, state: setattr(env, "position", state)}
    env = make_point_task(**hooks)
    restored_env = make_point_task(**hooks)
    env.reset(seed=0)
    env.step(np.array([30, -2, 0]))
    restored_env.restore(pickle.loads(pickle.dumps(env.snapshot())))
    np.testing.assert_equal(record_remaining_steps(restored_env), record_remaining_steps(env))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PixelGoal(PointEnv(None), DISTANT_GOALS, is_near_target), "render_mode='rgb_array', got None"),
        (lambda: PixelGoal(gym.make("CartPole-v1", render_mode="rgb_array"), [], is_near_target), "must be a Box"),
        (lambda: PixelGoal(PointEnv(), [], is_near_target), "at least one goal"),
        (lambda: PixelGoal(PointEnv(), [np.full((9, 9, 3), -1.0)], is_near_target).reset(seed=0), "uint8"),
        (lambda: PixelGoal(PointEnv(), DISTANT_GOALS, lambda *_: True).reset(seed=0), "already met"),
        (lambda: make_point_task(image_size=0), "image_size must be .*, got 0"),
        (lambda: make_point_task(image_size=10**9), "image_size must be an integer from 1 to 2048"),
        (lambda: make_point_task(max_steps=0), "max_steps must be .*, got 0"),
        (lambda: make_point_task(max_steps=10**9), "max_steps must be an integer from 1 to 1000000"),
        (lambda: reached_by("random", steps=10**9), "steps must be an integer from 1 to 1000000"),
        (lambda: make_point_task(get_state=id), "get_state and set_state must be passed together"),
        (lambda: make_point_task().snapshot(), "requires get_state"),
    ],
)
def test_wrapper_rejects_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
