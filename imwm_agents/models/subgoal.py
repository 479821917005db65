"""The subgoal model, with which the fast planner reaches goals beyond its horizon."""

import torch
from torch import Tensor, nn

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.history_features import get_history_size
from imwm_agents.models.layers import MLP

CHUNK_COUNT = 12
MAX_BLOCK_COUNT = 3
DISTANCE_SCALE = 5


class TemporalDistance(nn.Module):
    """Estimates the blocks from one state to another, on the shortest trajectory that demonstration segments form."""

    def __init__(self, feature_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.network = MLP(3 * feature_size, 1, config.width, config.depth)

    def forward(self, features: Tensor, goal: Tensor) -> Tensor:
        return DISTANCE_SCALE * self.network(features, goal, goal - features)[..., 0]


class SubgoalModel(nn.Module):
    """A policy that outputs several short chunks toward a goal at any distance, and the distance that ranks them."""

    distance_thresholds: Tensor
    """The median and the 99th percentile of the distance that a full plan covers. Zeros until training ends."""

    def __init__(self, feature_size: int, block_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.block_count = min(MAX_BLOCK_COUNT, config.horizon)
        self._block_size = block_size
        self._output_sizes = (self.block_count * block_size, feature_size)
        self.distance = TemporalDistance(feature_size, config)
        input_size = 3 * feature_size + get_history_size(feature_size, block_size)
        self.policy = MLP(input_size, CHUNK_COUNT * sum(self._output_sizes), config.width, config.depth)
        self.register_buffer("distance_thresholds", torch.zeros(2))

    def forward(self, features: Tensor, history_features: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """The chunks (B, chunks, blocks, A), and the features (B, chunks, F) that they should reach."""
        outputs = self.policy(features, history_features, goal, goal - features)
        chunks, changes = outputs.view(-1, CHUNK_COUNT, sum(self._output_sizes)).split(self._output_sizes, dim=2)
        return chunks.reshape(-1, CHUNK_COUNT, self.block_count, self._block_size), features[:, None] + changes
