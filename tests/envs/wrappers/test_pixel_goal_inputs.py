"""`PixelGoal` with further cameras and vectors."""

import pickle

import numpy as np
import pytest
from point_env import PointEnv, is_near_target, make_point_task

from imwm_envs import Goal, PixelGoal, reached_by

INPUTS = {"side": lambda env, _: env.render()[::-1], "proprio": lambda _, position: position}
IMAGE = np.zeros((9, 9, 3), np.uint8)
FAR_TARGET = np.array([5, 5])
RIGHT = np.array([20, -2.4, 0])


def test_pixel_goal_reached_by_gives_every_goal_key_and_same_episodes():
    env = make_point_task(inputs=INPUTS, image_size=(25, 45))
    observation, _ = env.reset(seed=0)
    expected, _ = make_point_task(image_size=(25, 45)).reset(seed=0)
    assert observation in env.observation_space
    np.testing.assert_equal({key: observation[key] for key in expected}, expected)
    np.testing.assert_array_equal(observation["side"], observation["observation"][::-1])
    np.testing.assert_array_equal(observation["desired_side"], observation["desired_goal"][::-1])


def test_pixel_goal_vectors_follow_state_and_goal():
    env = PixelGoal(PointEnv(), reached_by(lambda _: RIGHT, 6), is_near_target, inputs=INPUTS)
    start = env.reset(seed=0)[0]["proprio"]
    observation, *_ = env.step(RIGHT)
    np.testing.assert_allclose(observation["proprio"] - start, [0, 0.01], atol=1e-6)
    np.testing.assert_allclose(observation["desired_proprio"] - start, [0, 0.06], atol=1e-6)


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize(
    ("image", "expected_goals"), [(IMAGE, {}), ({"observation": IMAGE, "proprio": [1, 2]}, {"desired_proprio": [1, 2]})]
)
def test_pixel_goal_omits_goal_keys_that_goals_lack(image, expected_goals, is_function):
    goal = Goal(image, FAR_TARGET)
    env = PixelGoal(PointEnv(), (lambda *_: goal) if is_function else [goal], is_near_target, inputs=INPUTS)
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    assert observation.keys() == {"observation", "desired_goal", *INPUTS, *expected_goals}
    assert {key: observation[key].tolist() for key in expected_goals} == expected_goals


def test_pixel_goal_cameras_sharing_a_buffer_stay_distinct():
    buffer = np.zeros((64, 64, 3), np.uint8)

    def render_level(level):
        buffer[:] = level
        return buffer

    env = make_point_task(inputs={"left": lambda *_: render_level(1), "right": lambda *_: render_level(2)})
    observation, _ = env.reset(seed=0)
    assert [observation[key].max() for key in ("left", "right", "desired_left", "desired_right")] == [1, 2, 1, 2]


def test_pixel_goal_snapshot_restores_every_input():
    state_access = {
        "get_state": lambda env: env.position,
        "set_state": lambda env, state: setattr(env, "position", state),
    }
    env = make_point_task(inputs=INPUTS, **state_access)
    env.reset(seed=0)
    expected, *_ = env.step(RIGHT)
    snapshot = pickle.loads(pickle.dumps(env.snapshot()))
    np.testing.assert_equal(make_point_task(inputs=INPUTS, **state_access).restore(snapshot)[0], expected)
    with pytest.raises(ValueError, match=r"snapshot\.goal must have the keys"):
        make_point_task(**state_access).restore(snapshot)


@pytest.mark.parametrize(
    ("inputs", "goals", "message"),
    [
        ({"desired_x": len}, [IMAGE], "got 'desired_x'"),
        ({"x": 1}, [IMAGE], "must be a function"),
        ({"x": lambda *_: None}, [IMAGE], "'x' is invalid.*got None"),
        ({"x": lambda *_: [np.nan]}, [IMAGE], "'x' is invalid.*finite"),
        (INPUTS, [{"proprio": [1, 2]}], "must have 'observation'"),
        (INPUTS, [{"observation": IMAGE, "joints": [1, 2]}], "got .'observation', 'joints'."),
        (INPUTS, [{"observation": IMAGE, "proprio": [1, 2]}, IMAGE], r"goals\[1\] must have the keys"),
        (INPUTS, [{"observation": IMAGE, "proprio": [1, 2, 3]}], r"'proprio' is invalid.*shape \(2,\)"),
        (None, [{"observation": IMAGE, "proprio": [1, 2]}], "requires a function in inputs"),
    ],
)
def test_pixel_goal_invalid_inputs_raise(inputs, goals, message):
    with pytest.raises(ValueError, match=message):
        PixelGoal(PointEnv(), goals, lambda *_: False, inputs=inputs).reset(seed=0)
