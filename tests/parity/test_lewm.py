"""LeWM's latents, costs and objective equal stable-worldmodel's."""

import hashlib
import json

import pytest
import stable_worldmodel_reference as reference
import torch
from torch.testing import assert_close

from imwm_agents.models import History, LeWM, LeWMConfig
from imwm_agents.training.losses import compute_sigreg

pytestmark = [pytest.mark.parity, pytest.mark.slow]


@pytest.fixture(scope="module")
def full_size_model():
    """Random weights, with the config and the tensor counts that the released Push-T model is reported to have."""
    config = reference.released_config()
    assert hashlib.sha256((json.dumps(config, indent=4) + "\n").encode()).hexdigest().startswith("2564086e")
    model = reference.random_lewm(config)
    weights = model.state_dict()
    assert len(weights) == 303
    assert sum(tensor.numel() for tensor in weights.values()) == 18_042_672
    return model


@torch.no_grad()
def assert_parity(model, upstream_model, history_length=0, horizon=5):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (2, history_length + 2, 224, 224, 3), generator=generator, dtype=torch.uint8)
    chunks = torch.randn(2, 40, history_length + horizon, model.block_size, generator=generator)
    chunks[:, :, :history_length] = chunks[:, :1, :history_length]  # the candidates share their history
    latents = model.encode(images.flatten(0, 1)).unflatten(0, (2, -1))
    expected_latents = upstream_model.encode({"pixels": reference.normalize_images(images)})["emb"]
    assert ((latents - expected_latents).norm(dim=2) / expected_latents.norm(dim=2)).max() < 1e-4

    history = History(latents[:, :history_length], chunks[:, 0, :history_length]) if history_length else None
    final_latents = model.rollout(latents[:, history_length], chunks[:, :, history_length:], history)
    costs = (final_latents - latents[:, -1:]).square().sum(dim=2)
    expected_costs = reference.compute_costs(upstream_model, images[:, :-1], images[:, -1], chunks)
    assert_close(costs, expected_costs, rtol=1e-4, atol=0)
    assert (costs.std(dim=1) / costs.mean(dim=1)).min() > 1e-3  # otherwise a model that ignores actions would pass


def test_lewm_full_size_matches_upstream(full_size_model, tmp_path):
    model = LeWM.from_pretrained(reference.save_lewm(tmp_path, reference.released_config(), full_size_model))
    assert model.config == LeWMConfig()
    assert_parity(model, full_size_model)


def test_lewm_le_wm_targets_and_transformers_4_keys_load_equal_weights(full_size_model, tmp_path):
    config = reference.released_config()
    expected = LeWM.from_pretrained(reference.save_lewm(tmp_path / "expected", config, full_size_model))
    config["_target_"] = "jepa.JEPA"
    config["predictor"]["_target_"] = "module.ARPredictor"
    config["action_encoder"]["_target_"] = "module.Embedder"
    config["projector"]["_target_"] = "module.MLP"
    config["pred_proj"]["_target_"] = "module.MLP"
    directory = reference.save_lewm(tmp_path / "le-wm", config, full_size_model, old_spelling=True)
    assert "encoder.encoder.layer.11.output.dense.bias" in torch.load(directory / "weights.pt")
    assert_close(LeWM.from_pretrained(str(directory)).state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("history_length", "horizon"), [(0, 1), (0, 7), (1, 4), (3, 2)])
def test_lewm_other_sizes_with_history_match_upstream(tmp_path, history_length, horizon):
    config = reference.small_config(block_size=25)
    upstream_model = reference.random_lewm(config)
    model = LeWM.from_pretrained(reference.save_lewm(tmp_path, config, upstream_model))
    assert_parity(model, upstream_model, history_length, horizon)


@torch.no_grad()
def test_predict_next_matches_upstream(tmp_path):
    config = reference.small_config()
    upstream_model = reference.random_lewm(config)
    model = LeWM.from_pretrained(reference.save_lewm(tmp_path, config, upstream_model))
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(2, 50, 12, generator=generator)
    blocks = torch.randn(2, 50, 10, generator=generator)
    expected = upstream_model.predict(latents.transpose(0, 1), upstream_model.action_encoder(blocks.transpose(0, 1)))
    assert_close(model.predict_next(latents, blocks), expected.transpose(0, 1), atol=1e-4, rtol=1e-4)


def test_sigreg_matches_upstream():
    from stable_worldmodel.wm.loss import SIGReg

    # In one dimension, every random direction is the same up to its sign.
    values = 2 * torch.randn(2, 50, 1, generator=torch.Generator().manual_seed(0)) + 0.3
    assert_close(compute_sigreg(values), SIGReg()(values), rtol=1e-4, atol=0)
