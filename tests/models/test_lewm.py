"""Loading LeWM checkpoints. stable-worldmodel builds the model, and the parity tests compare the outputs."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import stable_worldmodel_reference as reference
import torch
from helpers import run_python

from imwm_agents.models import LeWM
from imwm_agents.models.networks import hash_weights


@pytest.fixture(scope="module")
def upstream_model():
    return reference.random_lewm(reference.small_config())


@pytest.fixture
def directory(tmp_path, upstream_model):
    return reference.save_lewm(tmp_path / "lewm", reference.small_config(), upstream_model)


@pytest.fixture(autouse=True)
def requested_hub_ids(monkeypatch, tmp_path):
    """Replace the hub by the `directory` fixture, and record the ids that are requested."""
    hub_ids = []

    def snapshot_download(hub_id, **_):
        hub_ids.append(hub_id)
        return tmp_path / "lewm"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return hub_ids


@pytest.mark.slow
def test_from_pretrained_reads_epoch_checkpoint(directory):
    expected_hash = hash_weights(LeWM.from_pretrained(directory))
    path = (directory / "weights.pt").rename(directory / "weights_epoch_10.pt")
    (directory / "optimizer.pt").touch()
    for source in (directory, path, str(path)):
        assert hash_weights(LeWM.from_pretrained(source)) == expected_hash


@pytest.mark.slow
def test_from_pretrained_several_checkpoints_lists_them(directory):
    weights = torch.load(directory / "weights.pt")
    (directory / "weights.pt").rename(directory / "weights_epoch_1.pt")
    weights["projector.net.0.bias"].fill_(7)
    torch.save(weights, directory / "weights_epoch_2.pt")
    with pytest.raises(ValueError, match=r"2 checkpoints \(weights_epoch_1.pt, weights_epoch_2.pt\)"):
        LeWM.from_pretrained(directory)
    assert LeWM.from_pretrained(directory / "weights_epoch_2.pt").projector[0].bias.eq(7).all()


@pytest.mark.slow
def test_from_pretrained_expands_home_directory(directory, monkeypatch, requested_hub_ids):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(directory.parent))
    for source in ("~/lewm", Path("~/lewm/weights.pt")):
        assert LeWM.from_pretrained(source, block_length=2).block_length == 2
    assert requested_hub_ids == []


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize(
    "source",
    ["lewm", "./lewm", "../lewm/x", "/missing/lewm", "a/b/c", "runs/lewm", "run/weights.pt", Path("a/b"), "~/x"],
)
def test_from_pretrained_missing_path_skips_hub(source, requested_hub_ids, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("runs").mkdir()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        LeWM.from_pretrained(source)
    assert requested_hub_ids == []


@pytest.mark.slow
def test_from_pretrained_released_model_has_statistics(directory, requested_hub_ids):
    model = LeWM.from_pretrained("quentinll/lewm-pusht")
    assert model.action_statistics.std.tolist() == pytest.approx([0.20846744, 0.20674862])
    assert model.task == "pusht"
    assert LeWM.from_pretrained("owner/name").action_statistics is None
    assert requested_hub_ids == ["quentinll/lewm-pusht", "owner/name"]
    with pytest.raises(ValueError, match="released='cube' requires 25 action inputs"):
        LeWM.from_pretrained(directory, released="cube")
    with pytest.raises(ValueError, match="released must be 'pusht'"):
        LeWM.from_pretrained("quentinll/lewm-pusht", released="reacher")


def test_from_pretrained_incomplete_directory_names_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.pt file"):
        LeWM.from_pretrained(tmp_path)
    (tmp_path / "weights.pt").touch()
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        LeWM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("config_text", "weights_content", "message"),
    [
        pytest.param("{}" + " " * 2**20, b"", "expected at most 1,048,576", id="large config"),
        pytest.param("{", b"", "not valid JSON", id="truncated config"),
        pytest.param("[" * 2**19, b"", "not valid JSON", id="nested config"),
        pytest.param("{}", b"", "plain state dict", id="empty weights"),
        pytest.param("{}", b"version https://git-lfs", "plain state dict", id="text weights"),
    ],
)
def test_from_pretrained_corrupt_file_raises(tmp_path, config_text, weights_content, message):
    (tmp_path / "config.json").write_text(config_text)
    (tmp_path / "weights.pt").write_bytes(weights_content)
    with pytest.raises(ValueError, match=message):
        LeWM.from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.99])
def test_from_pretrained_truncated_weights_raise(directory, fraction):
    content = (directory / "weights.pt").read_bytes()
    (directory / "weights.pt").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        LeWM.from_pretrained(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config, _: config.update(_target_="other.Model"), "other.Model"),
        (lambda config, _: config["predictor"].update(depth=3), "predictor.depth is 3, but the weights have 2"),
        (lambda config, _: config["encoder"].update(image_size=64), "image_size is 64"),
        (lambda config, _: config["encoder"].update(hidden_act="relu"), "hidden_act"),
        (lambda config, _: config["predictor"].update(heads="3"), 'heads must be an integer, got "3"'),
        (lambda config, _: config["predictor"].update(heads=10**9), "predictor_heads must be an integer from"),
        (lambda config, _: config.pop("projector"), "lacks 'projector'"),
        (lambda _, weights: weights.pop("projector.net.1.running_var"), "running_var"),
        (lambda _, weights: weights.update({"projector.net.0.bias": torch.ones(3)}), "size mismatch"),
        (lambda _, weights: weights.update({"projector.net.0.bias": torch.ones(1).expand(10**12)}), "dense tensors"),
        (lambda _, weights: weights.update(extra=torch.ones(1)), "'extra'"),
        (lambda _, weights: weights["predictor.pos_embedding"].fill_(torch.nan), "NaN"),
        (lambda _, weights: weights.update(code=SimpleNamespace()), "plain state dict"),
    ],
)
def test_from_pretrained_mismatched_checkpoint_raises(directory, edit, message):
    config = reference.small_config()
    weights = torch.load(directory / "weights.pt")
    edit(config, weights)
    (directory / "config.json").write_text(json.dumps(config))
    torch.save(weights, directory / "weights.pt")
    with pytest.raises(ValueError, match=message):
        LeWM.from_pretrained(directory)


@pytest.mark.slow
def test_from_pretrained_imports_no_upstream_library(directory):
    program = """
import sys
from imwm_agents.models import LeWM
LeWM.from_pretrained(sys.argv[1])
print(sorted({"transformers", "stable_worldmodel", "stable_pretraining", "torch._dynamo", "triton"} & set(sys.modules)))
"""
    assert run_python("-c", program, directory, check=True).stdout == "[]\n"
