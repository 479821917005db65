"""Conversion between the environment's action units and the z-scores that the networks read."""

import torch
from torch import Tensor, nn

from imwm_agents.models.protocols import ActionStatistics


class ActionNormalizer(nn.Module):
    """The action space's bounds, and the mean and standard deviation of each action coordinate.

    :param bounds: (2, action size), the lowest and the highest action.
    :param block_length: environment steps per action block.
    """

    bounds: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, bounds: Tensor, block_length: int) -> None:
        super().__init__()
        self.block_length = block_length
        self.action_size = bounds.shape[1]
        self.block_size = block_length * self.action_size
        self.register_buffer("bounds", bounds)
        self.register_buffer("mean", bounds.mean(dim=0))
        self.register_buffer("std", ((bounds[1] - bounds[0]) / 2).clamp_min(1e-6))

    @property
    def statistics(self) -> ActionStatistics:
        return ActionStatistics(self.mean, self.std)

    def set_statistics(self, statistics: ActionStatistics) -> None:
        mean, std = (torch.as_tensor(values, dtype=torch.float32).flatten() for values in statistics)
        if not mean.shape == std.shape == self.mean.shape:
            raise ValueError(
                f"action_statistics must have {self.action_size} means and standard deviations, "
                f"got {len(mean)} and {len(std)}."
            )
        if not mean.isfinite().all():
            raise ValueError(f"action_statistics must have a finite mean, got {mean.tolist()}.")
        if not (std.isfinite() & (std > 0)).all():
            raise ValueError(f"action_statistics must have a finite, positive std, got {std.tolist()}.")
        self.mean.copy_(mean)
        self.std.copy_(std)

    @property
    def normalized_bounds(self) -> Tensor:
        """(2, A): the lowest and the highest normalized block."""
        return torch.cat([self.normalize(self.bounds)] * self.block_length, dim=1)

    def normalize(self, actions: Tensor) -> Tensor:
        """Actions (..., action size) in the environment's units to z-scores."""
        return (actions - self.mean) / self.std

    def denormalize(self, actions: Tensor) -> Tensor:
        """Z-scores (..., action size) to the environment's units, without clipping."""
        return actions * self.std + self.mean

    def clip_blocks(self, blocks: Tensor) -> Tensor:
        """Clip normalized blocks (..., A) to the action space."""
        low, high = self.normalized_bounds.unbind()
        return torch.minimum(torch.maximum(blocks, low), high)
