"""The learned proposal, which gives the fast planner its initial candidates."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.history_features import get_history_size
from imwm_agents.models.layers import MLP


class ActionProposal(nn.Module):
    """Outputs several chunks per goal, because the mean of two trajectories around an obstacle collides with it."""

    one_hot_codes: Tensor
    setpoint_gain: Tensor
    """See `CompactDynamics`."""

    def __init__(self, feature_size: int, block_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.output_shape = (config.num_proposals, config.horizon, block_size)
        one_hot_codes = torch.from_numpy(np.eye(config.horizon, dtype=np.float32))
        self.register_buffer("one_hot_codes", one_hot_codes, persistent=False)
        input_size = 2 * feature_size + get_history_size(feature_size, block_size) + config.horizon
        self.network = MLP(input_size, math.prod(self.output_shape), config.width, config.depth)
        self._has_setpoints = config.setpoint_actions
        if config.setpoint_actions:
            self.register_buffer("setpoint_gain", torch.ones(()))

    def forward(self, features: Tensor, history_features: Tensor, goal: Tensor, block_counts: Tensor | int) -> Tensor:
        """Chunks (B, proposals, H, A), whose first `block_counts` blocks should lead from `features` to `goal`."""
        codes = self.one_hot_codes[block_counts - 1].expand(features.shape[0], -1)
        chunks = self.network(features, 2 * (goal - features), history_features, codes).view(-1, *self.output_shape)
        if not self._has_setpoints:
            return chunks
        # The increments must add up to the setpoint's change, so the network determines only the path's shape.
        is_before_goal = (1 - codes.cumsum(dim=1) + codes)[:, None, :, None]
        total = (goal - features)[:, None, None, -self.output_shape[2] :] / self.setpoint_gain
        remainder = total - (is_before_goal * chunks).sum(dim=2, keepdim=True)
        return chunks + is_before_goal * remainder / is_before_goal.sum(dim=2, keepdim=True)
