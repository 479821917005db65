"""The world model's predictions and the intuition model's scores for recorded actions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.observations import ensure_channel_axis
from imwm_agents.plan import render_chunk
from imwm_agents.planning.config import PlannerConfig
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.recipe import TRUSTED_HYBRID
from imwm_agents.planning.state import PlanningBatch
from imwm_agents.policy import IMWMPolicy
from imwm_envs.spaces import FRAME_KEY

CANDIDATE_COUNT = 100
RANKING_NAMES = ("World model", "Intuition model")


class WindowPredictions(NamedTuple):
    errors: np.ndarray
    """(B, inputs, blocks): the mean squared error of each input's features after each block."""
    changes: np.ndarray
    """Like `errors`, for the prediction that nothing changes."""
    ranks: np.ndarray
    """(B, 2): the fraction of other chunks that each of `RANKING_NAMES` prefers to the recorded. Ties count half."""


class ModelProbe:
    """:param actions: `Windows.actions`. Each window's chunk is ranked among those of other windows."""

    def __init__(self, policy: IMWMPolicy, actions: np.ndarray) -> None:
        networks = policy.networks
        self._networks = networks
        self._planner = Planner(networks, PlannerConfig(recipe=TRUSTED_HYBRID, compiled=False))
        steps = torch.tensor(actions, device=networks.device)
        self._setpoints = steps[:, :: networks.config.block_length]
        values = steps[:, 1:] if networks.setpoints is None else self._setpoints.diff(dim=1)
        self._chunks = networks.action_normalizer.normalize(values).reshape(len(steps), networks.config.horizon, -1)
        self.candidate_count = min(CANDIDATE_COUNT, len(steps))

    @torch.inference_mode()
    def compute_predictions(self, indices: np.ndarray, inputs: dict[str, np.ndarray]) -> WindowPredictions:
        """:param inputs: from `read_window_batches`."""
        networks = self._networks
        cost_model = self._planner.cost_model
        start = self._encode_block(indices, inputs, 0)
        predicted = [latents[:, 0] for latents in cost_model.predict_trajectory(start, self._chunks[indices, None])]
        targets = torch.stack([self._encode_target(indices, inputs, end + 1) for end in range(len(predicted))], dim=1)
        errors = _average_by_input(networks, torch.stack(predicted, dim=1) - targets)
        changes = _average_by_input(networks, start.latent[:, None] - targets)

        offsets = np.arange(self.candidate_count) * len(self._chunks) // self.candidate_count
        candidates = self._chunks[torch.from_numpy((indices[:, None] + offsets) % len(self._chunks))]
        terms = cost_model.compute_terms(start, candidates, start.deadline)
        costs = torch.stack([terms.error, -terms.score], dim=1)
        ranks = ((costs[..., :1] - costs[..., 1:]).sign().mean(dim=2).nan_to_num() + 1) / 2
        return WindowPredictions(errors.cpu().numpy(), changes.cpu().numpy(), ranks.cpu().numpy())

    @torch.inference_mode()
    def render_prediction(self, index: int, inputs: dict[str, np.ndarray]) -> np.ndarray:
        """The first camera's predicted image after each recorded block of one window, whose `inputs` have one row."""
        batch = self._encode_block(np.array([index]), inputs, 0)
        frames = self._convert_input(inputs[FRAME_KEY][:, :1])[:, 0]
        return render_chunk(self._networks, frames, batch.features, self._chunks[index, None, None])

    def _encode_target(self, indices: np.ndarray, inputs: dict[str, np.ndarray], block_index: int) -> Tensor:
        """The latents (B, D) of `_encode_block`. A single camera needs neither its goal nor the intuition encoder."""
        if len(inputs) > 1:
            return self._encode_block(indices, inputs, block_index).latent
        return self._networks.encode(self._convert_input(inputs[FRAME_KEY][:, [block_index]])[:, 0]).latent

    def _encode_block(self, indices: np.ndarray, inputs: dict[str, np.ndarray], block_index: int) -> PlanningBatch:
        """Encode the observations before a block, with the window's end as their goal."""
        images, *pairs = (self._convert_input(values[:, [block_index, -1]]) for values in inputs.values())
        setpoints = self._setpoints[indices, block_index]
        further_inputs = [*pairs, setpoints.new_ones(len(indices), len(inputs)), setpoints] if pairs else []
        return self._planner.encode_start(*images.unbind(dim=1), *further_inputs)

    def _convert_input(self, values: np.ndarray) -> Tensor:
        shape = values.shape[2:] if values.ndim == 3 else ensure_channel_axis(values.shape[2:])
        return torch.tensor(values.reshape(*values.shape[:2], *shape), device=self._networks.device)


def _average_by_input(networks: Networks, differences: Tensor) -> Tensor:
    """Differences (B, blocks, D) between latents to mean squares (B, inputs, blocks), without drift and setpoint."""
    squares = networks.dynamics.scale_latent(differences).square()
    sizes = [squares.shape[2] if networks.compact_dynamics is None else networks.feature_size]
    if networks.fusion is not None:
        sizes = networks.fusion.code_sizes
    return torch.stack([values.mean(dim=2) for values in squares[..., : sum(sizes)].split(sizes, dim=2)], dim=1)
