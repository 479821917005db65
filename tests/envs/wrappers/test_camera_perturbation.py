"""`CameraPerturbation`."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import TWOROOM

from imwm_envs import CAMERA_PRESETS, CameraConfig, CameraPerturbation, GoalEnv
from imwm_envs.spaces import make_observation, make_pixel_goal_space

ACTION = np.array([1, 0.5], np.float32)


class ConstantImageEnv(gym.Env):
    def __init__(self, image):
        self.observation_space = make_pixel_goal_space(image.shape)
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        self.observation = make_observation(image, image.copy()) | {"proprio": np.ones(2)}

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


def record_episodes(env, seed):
    """Return the first two observations and infos of a seeded episode, and of the episode after it."""
    transitions = []
    for episode_seed in (seed, None):
        transitions.append(env.reset(seed=episode_seed))
        observation, *_, info = env.step(ACTION)
        transitions.append((observation, info))
    return tuple(zip(*transitions, strict=True))


def perturb_image(image, camera):
    return CameraPerturbation(ConstantImageEnv(image), camera).reset(seed=0)[0]["observation"]


@pytest.mark.parametrize("preset", CAMERA_PRESETS)
def test_seed_reproduces_images_and_preserves_episodes(preset):
    env = CameraPerturbation(GoalEnv("tworoom"), preset)
    observations, infos = record_episodes(env, 3)
    clean_observations, clean_infos = record_episodes(GoalEnv("tworoom"), 3)
    np.testing.assert_equal(record_episodes(env, 3)[0], observations)
    np.testing.assert_equal(infos, clean_infos)
    for observation, clean_observation in zip(observations, clean_observations, strict=True):
        assert env.observation_space.contains(observation)
        assert all((observation[key] != clean_observation[key]).any() for key in observation)


def test_reset_with_options_matches_seeded_episode():
    env = CameraPerturbation(GoalEnv("tworoom"), "all")
    expected, info = env.reset(seed=3)
    options = {key: info[key] for key in ("state", "goal_state")}
    np.testing.assert_equal(env.reset(seed=3, options=options)[0], expected)
    for seed in (None, 4):
        assert (env.reset(seed=seed, options=options)[0]["desired_goal"] != expected["desired_goal"]).any()


def test_goal_is_perturbed_again_only_when_it_changes():
    base_env = ConstantImageEnv(np.full((64, 64, 3), 100, np.uint8))
    env = CameraPerturbation(base_env, "noise")
    first_observation, _ = env.reset(seed=0)
    expected_goal = first_observation["desired_goal"].astype(int)
    first_observation["desired_goal"][:] = 0
    observation = env.step(ACTION)[0]
    np.testing.assert_array_equal(observation["desired_goal"], expected_goal)
    assert (observation["observation"] != first_observation["observation"]).any()
    assert observation["proprio"] is base_env.observation["proprio"]
    base_env.observation["desired_goal"] += 50
    np.testing.assert_allclose(env.step(ACTION)[0]["desired_goal"], expected_goal + 50, atol=1)


@pytest.mark.parametrize("preset", CAMERA_PRESETS)
def test_image_layouts_give_equal_results(preset):
    image = np.random.default_rng(0).integers(256, size=(30, 40, 4), dtype=np.uint8)
    expected = perturb_image(image[..., :3], preset)
    np.testing.assert_array_equal(perturb_image(image[..., :3].transpose(2, 0, 1), preset), expected.transpose(2, 0, 1))
    np.testing.assert_array_equal(perturb_image(image[..., 0], preset), perturb_image(image[..., :1], preset)[..., 0])
    with_depth = perturb_image(image, preset)
    np.testing.assert_array_equal(with_depth[..., :3], expected)
    assert (with_depth[..., 3] != image[..., 3]).any() == (preset in ("shift", "lens-distortion", "all"))


def test_default_config_changes_nothing():
    env = CameraPerturbation(GoalEnv("tworoom"), CameraConfig())
    np.testing.assert_equal(record_episodes(env, 0), record_episodes(GoalEnv("tworoom"), 0))


def test_spec_recreates_wrapper():
    env = CameraPerturbation(gym.make(TWOROOM), "all")
    np.testing.assert_equal(record_episodes(gym.make(env.spec), 0), record_episodes(env, 0))


def test_unsupported_observations_raise():
    with pytest.raises(ValueError, match="uint8 image spaces"):
        CameraPerturbation(GoalEnv("tworoom", obs_type="state"), "all")
    with pytest.raises(ValueError, match=r"1 to 4 channels, got shape \(64, 64, 9\)"):
        perturb_image(np.zeros((64, 64, 9), np.uint8), "all")


def test_step_before_reset_raises():
    with pytest.raises(gym.error.ResetNeeded):
        CameraPerturbation(GoalEnv("tworoom"), "all").step(ACTION)
