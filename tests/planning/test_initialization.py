from collections import Counter

import pytest
import torch
from helpers import make_first_observations
from planning_helpers import load_policy, run_stateless_episode

from imwm_agents.models.encoders.robust import RobustEncoder
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.recipe import FALLBACK, TRUSTED_HYBRID
from imwm_agents.planning.state import create_initial_state


@pytest.mark.parametrize(
    ("planner", "recipe", "replan_count", "has_own_encoding"),
    [("paper", TRUSTED_HYBRID, 2, True), ("paper", FALLBACK, 2, False), ("fast", TRUSTED_HYBRID, 6, False)],
)
def test_only_replan_encodes_images(planner, recipe, replan_count, has_own_encoding, monkeypatch):
    policy = load_policy(planner, recipe=recipe)
    image_counts = Counter()
    forward = RobustEncoder.forward

    def count_images(encoder, images):
        image_counts[encoder] += len(images)
        return forward(encoder, images)

    monkeypatch.setattr(RobustEncoder, "forward", count_images)
    run_stateless_episode(policy, seed=1, step_count=30)
    assert image_counts[policy.networks.encoder] == 2 * replan_count  # the frame and the goal
    assert image_counts[policy.networks.intuition.encoder] == 2 * replan_count * has_own_encoding


@pytest.mark.slow
@torch.no_grad()
def test_shared_encoder_replaces_intuition_encoder(task):
    observation = make_first_observations(task, range(8))
    images = [torch.tensor(observation[key]) for key in ("observation", "desired_goal")]

    def compute_query(shared_encoder, offset):
        policy = load_policy("paper", task, recipe=TRUSTED_HYBRID, shared_encoder=shared_encoder)
        policy.networks.intuition.encoder.linear_head.bias.add_(offset)
        initializer = Planner(policy.networks, policy.planner).initializer
        return initializer.encode_observations(*images, create_initial_state(policy.networks, 8), is_start=True).query

    expected = compute_query(shared_encoder=False, offset=0)
    tolerance = 0.1 * (expected - expected.mean(dim=0)).norm()
    assert (compute_query(shared_encoder=True, offset=1) - expected).norm() < tolerance
    assert (compute_query(shared_encoder=False, offset=1) - expected).norm() > tolerance
