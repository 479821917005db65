"""Conversion between an agent's parts and an archive."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from imwm_agents.checkpoint.archive import WEIGHTS_NAME, read_description, read_tensors, write_archive
from imwm_agents.checkpoint.metadata import AgentMetadata, TrainingRecord
from imwm_agents.checkpoint.migrations import (
    EPISODE_IDS_NAME,
    get_missing_prefixes,
    migrate_description,
    migrate_tensors,
)
from imwm_agents.models import LeWMConfig, ModelConfig, Networks, WorldModel
from imwm_agents.models.networks import WorldModelKind, build_networks, count_elements, format_sizes
from imwm_agents.observations import ensure_channel_axis
from imwm_agents.utils.files import PathOrBuffer

CUSTOM_MODEL_PREFIX = "dynamics.model."
ID_BYTES_PER_EPISODE = 16
ELEMENT_COUNT_MARGIN = 2**24  # for networks that a file does not store, such as version 1's subgoal model


class Checkpoint(NamedTuple):
    networks: Networks
    metadata: AgentMetadata
    image_shape: tuple[int, ...]
    """Height, width and, unless the environment's images lack that axis, channels."""
    action_space: spaces.Box
    seed: int


def save_checkpoint(path: PathOrBuffer, checkpoint: Checkpoint) -> None:
    metadata = checkpoint.metadata
    description = {
        "task": metadata.task,
        "visuals": metadata.visuals,
        "cameras": metadata.cameras,
        "image_key": metadata.image_key,
        "training": [asdict(record) for record in metadata.training],
        "seed": checkpoint.seed,
        "image_shape": checkpoint.image_shape,
        "inputs": checkpoint.networks.input_shapes,
        "action_low": checkpoint.action_space.low.tolist(),
        "action_high": checkpoint.action_space.high.tolist(),
        "action_dtype": str(checkpoint.action_space.dtype),
        "model": asdict(checkpoint.networks.config),
        "world_model": _serialize_world_model(checkpoint.networks),
    }
    episode_ids = torch.from_numpy(metadata.training_episode_ids)
    write_archive(path, description, _get_serializable_tensors(checkpoint.networks) | {EPISODE_IDS_NAME: episode_ids})


def load_checkpoint(path: PathOrBuffer, world_model: WorldModel | None = None) -> Checkpoint:
    """Read an agent of any format version. The sizes that it claims are checked before they are allocated.

    :param world_model: the user's model, for an agent that was built on a custom class.
    """
    description = read_description(path)
    _validate_world_model_argument(path, description, world_model)
    with _report_mismatch(path):
        migrate_description(description)
        config = ModelConfig(**description["model"])
        image_shape = ensure_channel_axis(tuple(description["image_shape"]))
        input_shapes = {key: tuple(shape) for key, shape in description["inputs"].items()}
        low = np.array(description["action_low"], description["action_dtype"])
        high = np.array(description["action_high"], description["action_dtype"])
        action_space = spaces.Box(low, high, dtype=low.dtype.type)
        action_bounds = get_action_bounds(action_space)
        stored_model = description["world_model"]
        lewm_config = LeWMConfig(**stored_model["sizes"]) if stored_model["kind"] == "lewm" else None
        records = [TrainingRecord(**record) for record in description["training"]]
        element_count = count_elements(image_shape, action_bounds, config, lewm_config, input_shapes)
        max_bytes = 4 * element_count + ID_BYTES_PER_EPISODE * sum(record.episodes for record in records)
    tensors = read_tensors(path, max_bytes)
    with _report_mismatch(path):
        stored_count = sum(tensor.numel() for tensor in tensors.values())
        if element_count > 2 * stored_count + ELEMENT_COUNT_MARGIN:
            raise ValueError(
                f"{format_sizes(config, lewm_config)} requires {element_count:,} weights, "
                f"but {WEIGHTS_NAME} has {stored_count:,}"
            )
        tensors = migrate_tensors(description, tensors)
        metadata = AgentMetadata(description["task"], description["visuals"], records)
        metadata.cameras = description["cameras"] and tuple(description["cameras"])
        metadata.image_key = description["image_key"]
        metadata.training_episode_ids = tensors.pop(EPISODE_IDS_NAME).numpy()
    with _report_mismatch(path) if world_model is None else nullcontext():  # a user's model raises its own errors
        source = lewm_config if world_model is None else world_model
        networks = build_networks(image_shape, action_bounds, config, source, description["seed"], input_shapes)
    with _report_mismatch(path):
        _load_tensors(networks, tensors, get_missing_prefixes(description))
        if (lewm := networks.lewm) is not None:  # these attributes let another agent use the model
            if stored_model.get("frozen", True):
                networks.kind = WorldModelKind.FROZEN_LEWM
            lewm.action_statistics = networks.action_normalizer.statistics
            lewm.task = metadata.task
            lewm.visuals = metadata.visuals
    return Checkpoint(networks, metadata, tuple(description["image_shape"]), action_space, description["seed"])


def get_action_bounds(action_space: spaces.Box) -> Tensor:
    """(2, action size): the lowest and the highest action."""
    return torch.tensor(np.stack([action_space.low, action_space.high]), dtype=torch.float32).view(2, -1)


def _serialize_world_model(networks: Networks) -> dict[str, Any]:
    if networks.kind is WorldModelKind.COMPACT:
        return {"kind": "compact"}
    if networks.lewm is None:
        return {"kind": "other", "class": type(networks.world_model).__qualname__}
    return {"kind": "lewm", "sizes": asdict(networks.lewm.config), "frozen": networks.frozen_dynamics is not None}


def _get_serializable_tensors(networks: Networks) -> dict[str, Tensor]:
    """The state dict, without the weights of a user's class."""
    tensors = networks.state_dict()
    if networks.kind is WorldModelKind.CUSTOM:
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(CUSTOM_MODEL_PREFIX)}
    return tensors


def _load_tensors(networks: Networks, tensors: dict[str, Tensor], missing_prefixes: tuple[str, ...]) -> None:
    required_names = {name for name in _get_serializable_tensors(networks) if not name.startswith(missing_prefixes)}
    unchanged = {name: tensor for name, tensor in networks.state_dict().items() if name not in required_names}
    networks.load_state_dict(unchanged | tensors)


def _validate_world_model_argument(
    path: PathOrBuffer, description: dict[str, Any], world_model: WorldModel | None
) -> None:
    stored_model = description.get("world_model")
    class_name = stored_model.get("class") if isinstance(stored_model, dict) else None
    if class_name and world_model is None:
        raise ValueError(f"world_model must be a {class_name}, got None: {path} does not store a custom class.")
    if not class_name and world_model is not None:
        raise ValueError(f"world_model must be None, got {type(world_model).__name__}: {path} stores its world model.")


@contextmanager
def _report_mismatch(path: PathOrBuffer) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError, AttributeError) as error:
        raise ValueError(f"{path} is corrupt: {error!r}. Copy or save it again.") from error
