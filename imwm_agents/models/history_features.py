"""The last block's effect on the features, which reveals the motion that a single image cannot show."""

import torch
from torch import Tensor
from torch.nn import functional as F


def get_history_size(feature_size: int, block_size: int) -> int:
    """The size of the history features. They are all zero where the previous frame is unknown."""
    return feature_size + block_size + 1


def build_history_features(feature_change: Tensor, block: Tensor) -> Tensor:
    """Concatenate the change of the features (..., F), the block (..., A) that caused it, and a 1."""
    return torch.cat([feature_change, F.pad(block, (0, 1), value=1.0)], dim=-1)
