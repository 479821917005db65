"""Agents of every format version open, and compute the recorded outputs."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import FIXTURE_DIRECTORY, TWOROOM, make_first_observations, stack_observations
from torch.testing import assert_close

from imwm_agents import IMWMPolicy
from imwm_agents.checkpoint.archive import MAX_WEIGHT_BYTES, VERSION, read_description, read_tensors, write_archive
from imwm_agents.checkpoint.migrations import EPISODE_IDS_NAME
from imwm_agents.models import History
from imwm_agents.models.history_features import build_history_features
from imwm_agents.models.networks import WorldModelKind, hash_weights
from imwm_agents.planning.config import PLANNERS
from imwm_agents.planning.recipe import FALLBACK, INTUITION_DOMINANT, TRUSTED_HYBRID
from imwm_agents.planning.state import Mode

AGENT_VERSIONS = {f"agent-{version}": version for version in range(1, VERSION + 1)} | {"agent-3-lewm": 3}
# Format 3's names and today's, written independently of the migration's patterns. The first matching prefix applies.
PREFIX_RENAMES = {
    "world_model.action_box": "action_normalizer.bounds",
    "world_model.action_": "action_normalizer.",
    "world_model.encoder_heads.inverse": "encoder_heads.inverse_dynamics",
    "world_model.encoder_heads.dynamics": "encoder_heads.forward_dynamics",
    "world_model.encoder": "encoder",
    "world_model": "dynamics",
    "guide": "subgoal_model",
    "diagnostics": "gate_statistics",
}
SEGMENT_RENAMES = {
    "reach": "distance_thresholds",
    "moves": "policy",
    "centre": "mean",
    "mixing": "whitening",
    "patches": "patch_conv",
    "near": "local_conv",
    "far": "dilated_conv",
    "maps": "heatmap_head",
    "first": "input_layer",
    "last": "output_layer",
}
LEWM_SEGMENT_RENAMES = {
    "summary": "cls_token",
    "positions": "position_embedding",
    "widen_latent": "input_projection",
    "widen_action": "condition_projection",
    "narrow": "output_projection",
}


@pytest.fixture(params=AGENT_VERSIONS)
def path(request):
    return FIXTURE_DIRECTORY / f"{request.param}.zip"


def rename_tensor(name):
    prefix = next((prefix for prefix in PREFIX_RENAMES if name.startswith(prefix)), "")
    name = PREFIX_RENAMES.get(prefix, "") + name.removeprefix(prefix)
    renames = LEWM_SEGMENT_RENAMES if name.startswith("dynamics.model.") else SEGMENT_RENAMES
    return ".".join(renames.get(segment, segment) for segment in name.split("."))


@torch.no_grad()
def compute_outputs(networks, images, actions):
    features, latent = networks.encode(images)
    goal = features.flip(0)
    block = actions[:, 0, 0]
    final_latents = networks.world_model.rollout(latent, actions, History(latent.flip(0)[:, None], block[:, None]))
    history_features = build_history_features(features - goal, block)
    intuition = networks.intuition
    intuition_features = intuition.encoder(images)
    query = intuition.compute_query(intuition_features, intuition_features.flip(0))
    return {
        "features": features,
        "latent": latent,
        "final_latents": final_latents,
        "goal_error": networks.compute_goal_error(final_latents, latent.flip(0)),
        "score": intuition.compute_score(query, actions),
        "projection": intuition.projector(intuition_features),
        "retrieved": networks.retrieve_chunks(intuition_features, intuition_features.flip(0)),
        "proposal": networks.proposal(features, history_features, goal, 3)[:, :2],
        "decoded": networks.decode_image(goal, images, features).float().mean(dim=(1, 2)),
        "bounds": networks.action_normalizer.normalized_bounds,
        "inverse": networks.encoder_heads.inverse_dynamics(features, goal),
        "forward": networks.encoder_heads.forward_dynamics(features, block),
        "distance": networks.subgoal_model.distance(features, goal),
        "subgoals": networks.subgoal_model(features, history_features, goal)[1],
        "thresholds": networks.subgoal_model.distance_thresholds,
    }


def test_load_any_version_restores_every_tensor(path):
    version = read_description(path)["version"]
    assert version == AGENT_VERSIONS[path.stem]
    stored_tensors = read_tensors(path, MAX_WEIGHT_BYTES)
    policy = IMWMPolicy.load(path, "cpu")
    loaded_tensors = policy.networks.state_dict()
    if version < 4:
        stored_tensors = {rename_tensor(name): tensor for name, tensor in stored_tensors.items()}
    else:
        loaded_tensors[EPISODE_IDS_NAME] = torch.from_numpy(policy.metadata.training_episode_ids)
    if version < 7 and policy.networks.contact_model is not None:
        assert not policy.networks.contact_model.has_object
        loaded_tensors = {name: tensor for name, tensor in loaded_tensors.items() if "contact_model" not in name}
    if version == 1:
        loaded_tensors = {name: tensor for name, tensor in loaded_tensors.items() if "subgoal_model" not in name}
        loaded_tensors["gate_statistics"] = loaded_tensors["gate_statistics"][: len(stored_tensors["gate_statistics"])]
    assert_close(loaded_tensors, stored_tensors, rtol=0, atol=0, check_dtype=False)
    assert policy.networks.config.robust_encoder == (version > 4)
    assert policy.networks.config.predictor_activation == ("silu" if version > 2 else "sigmoid")


def test_load_any_version_matches_recorded_outputs(path):
    with np.load(FIXTURE_DIRECTORY / "agent-outputs.npz") as file:
        recorded = {name: torch.from_numpy(array) for name, array in file.items()}
    outputs = compute_outputs(IMWMPolicy.load(path, "cpu").networks, recorded["images"], recorded["actions"])
    if AGENT_VERSIONS[path.stem] == 1:  # it has no subgoal model
        assert outputs.pop("thresholds").tolist() == [0, 0]
        del outputs["distance"], outputs["subgoals"]
    source = "agent-5" if path.stem in ("agent-6", "agent-7") else path.stem  # they have the same weights
    expected = {name: recorded[f"{source}.{name}"] for name in outputs}
    assert_close(outputs.pop("decoded"), expected.pop("decoded"), rtol=0, atol=0.1)  # a mean of rounded pixels
    assert_close(outputs, expected, rtol=1e-3, atol=1e-4)


def test_load_any_version_predicts_and_saves_again(path, tmp_path):
    policy = IMWMPolicy.load(path, "cpu", planner=replace(PLANNERS["fast"], compiled=False))
    actions, _ = policy.predict(make_first_observations("tworoom", [0]))
    assert policy.action_space.contains(actions[0])
    policy.save(tmp_path / "agent")
    loaded = IMWMPolicy.load(tmp_path / "agent", "cpu")
    assert read_description(tmp_path / "agent.zip")["version"] == VERSION
    assert hash_weights(loaded) == hash_weights(policy)
    assert loaded.metadata == policy.metadata
    assert loaded.networks.config == policy.networks.config
    assert loaded.networks.kind is (WorldModelKind.TRAINED_LEWM if "lewm" in path.stem else WorldModelKind.COMPACT)


def test_version_6_with_several_inputs_matches_recorded_plans():
    planner = replace(PLANNERS["fast"], compiled=False, num_iterations=0, early_arrival=False, subgoals=False)
    planner = replace(planner, recipe=replace(planner.recipe, intuition_weight=1))  # as it was recorded
    policy = IMWMPolicy.load(FIXTURE_DIRECTORY / "agent-6-inputs.zip", "cpu", planner=planner)
    with np.load(FIXTURE_DIRECTORY / "agent-6-inputs.npz") as file:
        recorded = dict(file)
    assert policy.observation_keys == ("observation", "side.camera", "robot.joints")
    plans = policy.compute_plan(recorded)
    np.testing.assert_allclose(plans.actions, recorded["actions"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(plans.predicted_error, recorded["predicted_error"], rtol=1e-3)
    np.testing.assert_allclose(plans.render(), recorded["images"], atol=2)


@pytest.mark.parametrize(
    ("r_inv", "r_lag", "recipe"), [(0.0, 0.8, FALLBACK), (0.5, 0.8, TRUSTED_HYBRID), (0.5, 0.1, INTUITION_DOMINANT)]
)
def test_version_1_without_concentration_has_discrete_weights(tmp_path, r_inv, r_lag, recipe):
    path = FIXTURE_DIRECTORY / "agent-1.zip"
    tensors = read_tensors(path, MAX_WEIGHT_BYTES) | {"diagnostics": torch.tensor([1, r_inv, r_lag])}
    write_archive(tmp_path / "agent", read_description(path), tensors)
    gate = IMWMPolicy.load(tmp_path / "agent", "cpu").gate
    assert gate.recipe == recipe
    assert replace(gate.continuous_recipe, name=recipe.name) == recipe


def test_version_1_without_subgoal_model_searches_for_far_goals():
    policy = IMWMPolicy.load(
        FIXTURE_DIRECTORY / "agent-1.zip", "cpu", planner=replace(PLANNERS["fast"], compiled=False)
    )
    env = gym.make(TWOROOM, goal_offset=None)
    _, state = policy.predict(stack_observations([env.reset(seed=seed)[0] for seed in range(8)]))
    assert Mode.SUBGOAL not in state.mode.tolist()
