import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from imwm_agents import IMWMPolicy
from imwm_agents.models import History


@pytest.mark.parametrize("horizon", [1, 5, 8])
def test_rollout_any_horizon_clips_actions(agent, horizon):
    networks = agent.policy.networks
    latent_size = networks.dynamics.latent_size
    generator = torch.Generator().manual_seed(0)
    latent = torch.randn(2, latent_size, generator=generator)
    actions = 3 * torch.randn(2, 7, horizon, 10, generator=generator)
    final_latents = networks.world_model.rollout(latent, actions)
    assert final_latents.shape == (2, 7, latent_size)
    clipped_actions = actions.clamp(*networks.action_normalizer.normalized_bounds)
    assert_close(final_latents, networks.world_model.rollout(latent, clipped_actions))
    assert not torch.allclose(final_latents, networks.world_model.rollout(latent, clipped_actions / 2))


@torch.no_grad()
def test_rollout_history_and_drift_capture_motion():
    """One image cannot show the arm's velocity, but two can."""
    networks = IMWMPolicy.load("reacher", "cpu").networks
    model = networks.world_model
    env = gym.make("imwm/Reacher-v0")
    observation, _ = env.reset(options={"state": [0, 1, 0, 0], "goal_state": [0, 0, 0, 0]})
    images = [observation["observation"]]
    blocks = []
    for action in ([0.6, 0.0], [0.0, 0.0]):
        for _ in range(5):
            observation, *_ = env.step(action)
        images.append(observation["observation"])
        blocks.append(networks.action_normalizer.normalize(torch.tensor(action)).repeat(5).view(1, 1, 1, 10))
    torque_block, zero_block = blocks
    previous_latent, latent, next_latent = model.encode(torch.from_numpy(np.stack(images))).split(1)
    feature_size = networks.config.feature_size

    def compute_error(history):
        return (model.rollout(latent, zero_block, history)[0] - next_latent)[0, :feature_size].norm()

    assert compute_error(History(previous_latent[:, None], torque_block[0])) < 0.4 * compute_error(None)
    predicted_drift = model.rollout(previous_latent, torque_block)[0, 0, feature_size:]
    assert torch.cosine_similarity(predicted_drift, (next_latent - latent)[0, :feature_size], dim=0) > 0.8
