"""Training checkpoints, from which an interrupted run resumes."""

import hashlib
import json
import time
from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.optim import Optimizer

from imwm_agents.data import Demonstrations
from imwm_agents.models.networks import Networks, hash_weights
from imwm_agents.training import distributed
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.early_stopping import WeightSelector
from imwm_agents.training.stage_runner import StageRunner
from imwm_agents.utils.files import atomic_write

CHECKPOINT_INTERVAL_SECONDS = 20.0
HASHED_FRAME_COUNT = 256


class TrainingCheckpointer:
    """Reads and writes one run's checkpoint.

    :param path: the checkpoint file. With None, nothing is read or written.
    """

    def __init__(self, path: Path | None, networks: Networks, selector: WeightSelector) -> None:
        self._selector = selector
        self._path = path
        self._networks = networks
        self._last_save_time = time.monotonic()
        self._tensors = distributed.broadcast_from_rank_zero(self._read_tensors)
        self.resumed_step = int(self._tensors["step"]) if self._tensors else None
        """The steps that the checkpoint has completed, over all stages. None without a checkpoint."""

    def restore_networks(self) -> None:
        self._networks.load_state_dict(self._select_tensors("networks."))
        self._selector.tensors = self._select_tensors("selector.")

    def restore_stage(self, runner: StageRunner) -> None:
        """Restore the stage that contains `resumed_step`, after its `setup`."""
        self.restore_networks()
        runner.stage.trainable.load_state_dict(self._select_tensors("stage."))
        for index, optimizer in enumerate(runner.optimizers):
            _load_optimizer_tensors(optimizer, self._select_tensors(f"optimizer.{index}."))

    def save_if_due(self, step: int, runner: StageRunner) -> None:
        """Save the state before the run's step with index `step`, so that a resumed run has at least one step left."""
        if self._path is None or distributed.get_rank() != 0:
            return
        if time.monotonic() - self._last_save_time < CHECKPOINT_INTERVAL_SECONDS:
            return
        runner.raise_if_diverged()  # a run could never get past such a checkpoint
        tensors = self._networks.state_dict(prefix="networks.") | runner.stage.trainable.state_dict(prefix="stage.")
        tensors |= {f"selector.{name}": tensor for name, tensor in self._selector.tensors.items()}
        for index, optimizer in enumerate(runner.optimizers):
            tensors |= _get_optimizer_tensors(optimizer, prefix=f"optimizer.{index}.")
        # Cloned, because safetensors rejects shared memory.
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        with atomic_write(self._path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(copies | {"step": torch.tensor(step)}))
        self._last_save_time = time.monotonic()

    def _select_tensors(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in self._tensors.items() if name.startswith(prefix)}

    def _read_tensors(self) -> dict[str, Tensor]:
        if self._path is None or not self._path.exists():
            return {}
        try:
            return safetensors.torch.load(self._path.read_bytes())
        except SafetensorError as error:
            raise ValueError(f"{self._path} is corrupt ({error}). Delete it to restart training.") from error


def _get_optimizer_tensors(optimizer: Optimizer, prefix: str) -> dict[str, Tensor]:
    return {
        f"{prefix}{parameter_index}.{name}": tensor
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items()
        for name, tensor in parameter_state.items()
    }


def _load_optimizer_tensors(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    """Load the per-parameter state. The learning rate stays the scheduler's."""
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    parameters = optimizer.param_groups[0]["params"]
    for key, tensor in tensors.items():
        parameter_index, name = key.split(".")
        parameter = parameters[int(parameter_index)]
        if tensor.shape == parameter.shape:  # fused kernels need the parameter's memory format, which the file drops
            tensor = torch.empty_like(parameter).copy_(tensor)
        state[int(parameter_index)][name] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def hash_run_config(
    networks: Networks, demos: Demonstrations, config: TrainingConfig, step_count: int, seed: int
) -> str:
    """A hash of everything that determines a run's result, so that a run resumes only from its own checkpoint."""
    settings = {
        "weights": hash_weights(networks),
        "model": asdict(networks.config),
        "lewm": asdict(networks.lewm.config) if networks.lewm is not None else None,
        "training": asdict(config),
        "step_count": step_count,
        "seed": seed,
        "world_size": distributed.get_world_size(),
        "imwm": version("imwm"),
    }
    digest = hashlib.sha256(json.dumps(settings).encode())
    frame_indices = np.linspace(0, demos.frames.shape[0] - 1, HASHED_FRAME_COUNT).astype(int).tolist()
    rows = [column[index] for column in demos.columns.values() for index in frame_indices]
    for array in (demos.actions, demos.episode_lengths, demos.episode_noise, *rows):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
