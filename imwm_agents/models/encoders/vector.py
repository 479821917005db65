"""The encoder of a state vector."""

import torch
from torch import Tensor, nn

MAX_Z_SCORE = 10  # a joint that hardly moved in the demonstrations would otherwise saturate every network


class VectorEncoder(nn.Module):
    """Standardizes each coordinate, so that their units do not matter. A constant coordinate becomes zero."""

    mean: Tensor
    scale: Tensor
    """The reciprocal of each standard deviation, or zero."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, vectors: Tensor) -> Tensor:
        return ((vectors - self.mean) * self.scale).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)

    def fit_statistics(self, vectors: Tensor, min_stds: Tensor) -> None:
        """:param min_stds: lower bounds of the standard deviations."""
        std, mean = torch.std_mean(vectors.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(find_varying_coordinates(vectors), 1 / std.maximum(min_stds.to(std)), 0))


def find_varying_coordinates(vectors: Tensor) -> Tensor:
    """A mask of the columns of (N, size) that vary by more than float32's rounding."""
    low, high = vectors.aminmax(dim=0)
    return high - low > 1e-6 * torch.maximum(low.abs(), high.abs()) + 1e-12
