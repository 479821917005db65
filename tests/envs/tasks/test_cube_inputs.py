"""Cube's wrist camera and proprioception."""

import gymnasium as gym
import numpy as np
import pytest

from imwm_envs import CameraPerturbation, GoalEnv
from imwm_envs.registry import make_simulator
from imwm_envs.rendering.pinhole import PinholeCamera
from imwm_envs.tasks.cube import CUBE_POSE

ALL_INPUTS = {"cameras": ("front", "wrist"), "proprio": True}


@pytest.fixture(scope="module")
def states():
    """The states of one pick and place."""
    simulator = make_simulator("cube")
    rng = np.random.default_rng(0)
    simulator.randomize(rng)
    actions = simulator.demonstrate(rng)
    return [simulator.step(next(actions))[-1] for _ in range(90)]


@pytest.fixture
def options(states):
    return {"state": states[12], "goal_state": states[48]}


def find_cube_pixels(image):
    red, green, blue = np.moveaxis(image.astype(int), 2, 0)
    return (red > 1.8 * green) & (red > 1.8 * blue) & (red > 60)


def test_goal_env_further_inputs_leave_episode_and_first_camera_unchanged():
    default_env = GoalEnv("cube")
    env = gym.make("imwm/Cube-v0", **ALL_INPUTS)
    default_env.reset(seed=3)
    env.reset(seed=3)
    action = np.full(5, 0.5)
    expected, *_, expected_info = default_env.step(action)
    observation, *_, info = env.step(action)
    assert observation in env.observation_space
    assert observation.keys() - expected.keys() == {"wrist", "desired_wrist", "proprio", "desired_proprio"}
    np.testing.assert_equal({key: observation[key] for key in expected}, expected)
    np.testing.assert_equal(info, expected_info)
    goal_inputs = env.unwrapped.simulator.observe_state(info["goal_state"], **ALL_INPUTS)
    np.testing.assert_array_equal(observation["desired_wrist"], goal_inputs["wrist"])
    np.testing.assert_array_equal(observation["desired_proprio"], goal_inputs["proprio"])


def test_goal_env_first_camera_is_observation(options):
    expected, _ = GoalEnv("cube", **ALL_INPUTS).reset(options=options)
    observation, _ = GoalEnv("cube", cameras=("wrist", "front")).reset(options=options)
    keys = {
        "observation": "wrist",
        "desired_goal": "desired_wrist",
        "front": "observation",
        "desired_front": "desired_goal",
    }
    np.testing.assert_equal(observation, {key: expected[expected_key] for key, expected_key in keys.items()})


def test_compute_proprio_reads_arm_and_gripper_but_not_cube(states):
    simulator = make_simulator("cube")
    state = states[48].copy()
    proprio = simulator.compute_proprio(state)
    np.testing.assert_array_equal(proprio[:6], state[:6].astype(np.float32))
    assert proprio[6] < 0.6 < simulator.compute_proprio(states[12])[6]
    state[CUBE_POSE.start :] += 1
    np.testing.assert_array_equal(simulator.compute_proprio(state), proprio)


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("pusht", {"cameras": ("front",)}, "Push-T has one camera"),
        ("reacher", {"proprio": True}, "Reacher has no proprioception"),
        ("cube", {"cameras": "wrist"}, "non-empty tuple"),
        ("cube", {"cameras": ()}, "non-empty tuple"),
        ("cube", {"cameras": ("front", "top")}, "got .'front', 'top'."),
        ("cube", {"cameras": ("wrist", "wrist")}, "must not repeat"),
        ("cube", {"proprio": "no"}, "must be a bool"),
        ("cube", {"proprio": True, "obs_type": "state"}, "require obs_type='pixels'"),
    ],
)
def test_goal_env_invalid_inputs_raise(task, arguments, message):
    with pytest.raises(ValueError, match=message):
        GoalEnv(task, **arguments)


def test_wrist_camera_keeps_held_cube_in_place_while_floor_moves(states):
    simulator = make_simulator("cube")
    first_image, second_image = (simulator.render_camera(states[step], "wrist", 64) for step in (42, 54))
    first_mask = find_cube_pixels(first_image)
    assert first_mask.sum() > 100
    assert (first_mask != find_cube_pixels(second_image)).sum() < 20
    assert (first_image[:24] != second_image[:24]).mean() > 0.1


@pytest.mark.slow
@pytest.mark.parity
def test_wrist_camera_cube_pixels_match_mujoco(states):
    """Step 12 has a finger in front of the cube, and steps 24 to 60 have the cube in front of the fingers."""
    portable = make_simulator("cube")
    reference = make_simulator("cube", "reference")
    for state in states[12:84:12]:
        actual, expected = (
            find_cube_pixels(simulator.render_camera(state, "wrist", 224)) for simulator in (portable, reference)
        )
        assert (actual & expected).sum() / (actual | expected).sum() > 0.75


def test_pinhole_camera_clips_at_near_plane_and_culls():
    camera = PinholeCamera(np.zeros(3), np.eye(3), 90)
    floor = np.array([[-1, -1, -2], [1, -1, -2], [1, -1, 2], [-1, -1, 2]], float)  # extends behind the camera
    behind = floor + np.array([0, 0, 5])
    beside = floor + np.array([9, 0, 0])
    outlines = camera.project_shapes(np.array([floor, behind, beside]))
    assert list(outlines) == [0]
    np.testing.assert_allclose([outlines[0].min(axis=0), outlines[0].max(axis=0)], [[-49.5, 0.75], [50.5, 50.5]])


def test_camera_perturbation_further_camera_leaves_first_camera_and_vectors_unchanged(options):
    expected, _ = CameraPerturbation(GoalEnv("cube"), "all").reset(seed=1, options=options)
    env = CameraPerturbation(GoalEnv("cube", **ALL_INPUTS), "all")
    observation, _ = env.reset(seed=1, options=options)
    np.testing.assert_equal({key: observation[key] for key in expected}, expected)
    unchanged_keys = {key for key in observation if np.array_equal(observation[key], env.clean_observation[key])}
    assert unchanged_keys == {"proprio", "desired_proprio"}


def test_camera_perturbation_gain_differs_by_camera_and_applies_to_its_goal(options):
    env = CameraPerturbation(GoalEnv("cube", **ALL_INPUTS), "gain")
    differences = []
    for seed in range(8):
        observation, _ = env.reset(seed=seed, options=options)
        gains = {key: observation[key].mean() / env.clean_observation[key].mean() for key in observation}
        assert gains["desired_wrist"] == pytest.approx(gains["wrist"], abs=0.02)
        differences.append(abs(gains["wrist"] - gains["observation"]))
    assert max(differences) > 0.3


def test_camera_perturbation_background_on_wrist_camera_changes_floor_but_not_cube(options):
    env = CameraPerturbation(GoalEnv("cube", cameras=("wrist",)), "background-color")
    observation, _ = env.reset(seed=1, options=options)
    clean_goal = env.clean_observation["desired_goal"]  # from another pose than the frame that sets the key colors
    difference = np.abs(observation["desired_goal"].astype(int) - clean_goal).max(axis=2)
    assert difference[:24].min() >= 30
    assert np.median(difference[find_cube_pixels(clean_goal)]) == 0
