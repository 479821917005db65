"""Actions that are absolute targets, such as joint angles, which the networks see as one increment per block.

A plan is then a path of straight segments from where the robot is, whatever the solver's noise.
"""

import torch
from torch import Tensor, nn

from imwm_agents.models.encoders.vector import VectorEncoder
from imwm_agents.models.layers import disable_autocast


class SetpointModel(nn.Module):
    """Converts between actions and increments. A frame's setpoint is the last action before it.

    :param bounds: (2, action size), the lowest and the highest action.
    :param state_size: the size of all state vectors together.
    :param block_length: environment steps per increment.
    """

    bounds: Tensor
    state_weight: Tensor
    """(state size, action size): each action coordinate follows at most one state coordinate."""
    state_bias: Tensor
    max_gap: Tensor
    """The largest demonstrated distance between a setpoint and its estimate from the state."""

    def __init__(self, bounds: Tensor, state_size: int, block_length: int) -> None:
        super().__init__()
        self.block_length = block_length
        self.encoder = VectorEncoder(bounds.shape[1])
        self.register_buffer("bounds", bounds)
        self.register_buffer("state_weight", torch.zeros(state_size, bounds.shape[1]))
        self.register_buffer("state_bias", bounds.mean(dim=0))
        self.register_buffer("max_gap", bounds[1] - bounds[0])

    def estimate_setpoints(self, states: Tensor) -> Tensor:
        """The actions (B, action size) that command the robot's `states` (B, state size)."""
        with disable_autocast(states):
            estimates = states @ self.state_weight + self.state_bias
        return torch.minimum(torch.maximum(estimates, self.bounds[0]), self.bounds[1])

    def limit_setpoints(self, setpoints: Tensor, states: Tensor) -> Tensor:
        """Keep `setpoints` near the robot, so that they do not accumulate while it is blocked."""
        estimates = self.estimate_setpoints(states)
        return setpoints.clamp(estimates - self.max_gap, estimates + self.max_gap)

    def interpolate_actions(self, setpoints: Tensor, increments: Tensor) -> Tensor:
        """The actions (B, steps, action size) that add `increments` (B, H, action size) to `setpoints` in turn."""
        steps = (increments / self.block_length).repeat_interleave(self.block_length, dim=1)
        return setpoints[:, None] + steps.cumsum(dim=1)
