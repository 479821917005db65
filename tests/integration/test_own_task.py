"""Training on a user's environment, with unusual spaces."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from point_env import PointEnv, make_point_task

from imwm_agents import IMWMAgent, ModelConfig, collect, evaluate
from imwm_envs.spaces import make_pixel_goal_space

pytestmark = pytest.mark.slow


def test_learn_on_grayscale_wide_images_and_asymmetric_actions_solves_task(tmp_path):
    image_options = {"image_size": (30, 53), "grey": True}
    collect(PointEnv, tmp_path / "demos.h5", 100, policy="random", workers=1, **image_options)
    IMWMAgent(make_point_task(**image_options), tmp_path / "demos.h5", device="cpu").learn(1000).save(
        tmp_path / "agent"
    )
    agent = IMWMAgent.load(tmp_path / "agent", planner="fast")
    result = evaluate(agent, partial(make_point_task, **image_options), 20, workers=1)
    assert result.success.count >= 17
    assert result.rates["random_actions"].count <= 10


@pytest.mark.parametrize("image_shape", [(17, 23), (17, 23, 1), (130, 9, 4)])
def test_learn_and_predict_accept_any_spaces(image_shape, tmp_path):
    env = PointEnv()
    env.observation_space = make_pixel_goal_space(image_shape)
    env.observation_space.seed(0)
    env.action_space = gym.spaces.Box(np.zeros((2, 3)), np.arange(6.0).reshape(2, 3), dtype=np.float64)
    env.reset = lambda **_: (env.observation_space.sample(), {})
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(4, 31, *image_shape), dtype=np.uint8)
    actions = rng.uniform(0, env.action_space.high, (4, 30, 2, 3))
    IMWMAgent(env, (frames, actions), model=ModelConfig(width=32, bank_size=9)).learn(8).save(tmp_path / "agent")
    agent = IMWMAgent.load(tmp_path / "agent", env, planner="fast")
    observation = env.observation_space.sample()
    assert env.action_space.contains(agent.predict(observation)[0])
    assert agent.predict({key: image[None] for key, image in observation.items()})[0].shape == (1, 2, 3)
