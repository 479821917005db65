"""Upgrades of agents from earlier format versions. The constants are frozen copies: never import today's."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imwm_agents.data.episode_ids import compute_collection_ids

EPISODE_IDS_NAME = "training_episode_ids"
MAX_EPISODE_COUNT = 10_000_000

FIRST_VERSIONS = {"subgoal_model.": 2, "contact_model.": 7}  # by the prefix of the tensors
VERSION_4_FIELDS = {
    "keypoints": "num_keypoints",
    "proposals": "num_proposals",
    "predictor_gates": "predictor_hidden_size",
    "predictor_gate": "predictor_activation",
}
# Applied in order to each tensor name.
VERSION_4_TENSORS = {
    r"^world_model\.action_box$": "action_normalizer.bounds",
    r"^world_model\.action_(mean|std)$": r"action_normalizer.\1",
    r"^world_model\.(encoder|encoder_heads)\.": r"\1.",
    r"^world_model\.": "dynamics.",
    r"^guide\.reach$": "subgoal_model.distance_thresholds",
    r"^guide\.moves\.": "subgoal_model.policy.",
    r"^guide\.": "subgoal_model.",
    r"^diagnostics$": "gate_statistics",
    r"^encoder_heads\.inverse\.": "encoder_heads.inverse_dynamics.",
    r"^encoder_heads\.dynamics\.": "encoder_heads.forward_dynamics.",
    r"^((?:intuition\.)?encoder)\.centre$": r"\1.mean",
    r"^((?:intuition\.)?encoder)\.mixing$": r"\1.whitening",
    r"^((?:intuition\.)?encoder)\.patches\.": r"\1.patch_conv.",
    r"^((?:intuition\.)?encoder)\.near\.": r"\1.local_conv.",
    r"^((?:intuition\.)?encoder)\.far\.": r"\1.dilated_conv.",
    r"^((?:intuition\.)?encoder)\.maps\.": r"\1.heatmap_head.",
    r"\.first\.": ".input_layer.",
    r"\.last\.": ".output_layer.",
    r"\.summary$": ".cls_token",
    r"\.positions$": ".position_embedding",
    r"\.widen_latent\.": ".input_projection.",
    r"\.widen_action\.": ".condition_projection.",
    r"\.narrow\.": ".output_projection.",
}


def migrate_description(description: dict[str, Any]) -> None:
    """Upgrade agent.json in place. Its version stays, for `migrate_tensors`."""
    version = description["version"]
    sizes = description["model"]
    if version < 2:
        description.setdefault("world_model", {"kind": "compact"})
    if version < 3:  # the predictor was built like the other networks
        sizes["predictor_width"] = sizes["width"]
        sizes["predictor_gates"] = sizes["width"]
        sizes["predictor_depth"] = sizes["depth"]
        sizes["predictor_gate"] = "sigmoid"
    if version < 4:
        description["model"] = {VERSION_4_FIELDS.get(name, name): value for name, value in sizes.items()}
    if version < 5:
        description["model"]["robust_encoder"] = False
    if version < 6:
        description |= {"inputs": {}, "cameras": None, "image_key": None}


def migrate_tensors(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if description["version"] >= 4:
        return tensors
    tensors = {_rename_tensor(name): tensor for name, tensor in tensors.items()}
    if len(tensors["gate_statistics"]) == 3:
        tensors["gate_statistics"] = _append_concentration(tensors["gate_statistics"].float())
    return tensors | {EPISODE_IDS_NAME: torch.from_numpy(_infer_training_episode_ids(description))}


def get_missing_prefixes(description: dict[str, Any]) -> tuple[str, ...]:
    """The prefixes of the tensors that the file's version lacks, which keep their initial values."""
    return tuple(prefix for prefix, version in FIRST_VERSIONS.items() if description["version"] < version)


def _rename_tensor(name: str) -> str:
    for pattern, replacement in VERSION_4_TENSORS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _append_concentration(statistics: Tensor) -> Tensor:
    """Version 1 may lack the concentration. With this value, continuous weights equal the gate's discrete recipe."""
    _, r_inv, r_lag = statistics.tolist()
    if r_inv <= 0.05:
        concentration = -1.0
    elif r_lag > 0.3:
        concentration = 1.0
    else:
        concentration = (0.02285 + 0.24425) / 2
    return torch.cat([statistics, torch.tensor([concentration])])


def _infer_training_episode_ids(description: dict[str, Any]) -> np.ndarray:
    """Before version 4 the data was not recorded, so assume the default: a collection with the training seed."""
    runs = description["training"] if description["task"] else []
    if (total_count := sum(abs(run["episodes"]) for run in runs)) > MAX_EPISODE_COUNT:
        raise ValueError(f"training records {total_count:,} episodes; expected at most {MAX_EPISODE_COUNT:,}")
    episode_ids = np.empty(0, np.int64)
    for run in runs:
        training_count = run["episodes"] - max(2, round(0.05 * run["episodes"]))
        run_ids = compute_collection_ids(description["task"], run["seed"], np.arange(training_count))
        episode_ids = np.concatenate([episode_ids, run_ids])
    return np.unique(episode_ids)
