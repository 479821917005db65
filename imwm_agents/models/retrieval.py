"""The demonstration bank and cosine retrieval (the paper's equation 1)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class DemonstrationBank(nn.Module):
    """Action chunks from demonstrations, each keyed by the projected features of its start and goal."""

    keys: Tensor
    chunks: Tensor

    def __init__(self, size: int, projection_size: int, chunk_shape: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(size, 2 * projection_size))
        self.register_buffer("chunks", torch.zeros(size, *chunk_shape))

    def set_entries(self, starts: Tensor, goals: Tensor, chunks: Tensor) -> None:
        self.keys.copy_(compute_retrieval_key(starts, goals))
        self.chunks.copy_(chunks)

    def retrieve_chunks(self, start: Tensor, goal: Tensor) -> Tensor:
        """Projected features (B, P) to the nearest entry's chunk (B, H, A)."""
        return self.chunks[(compute_retrieval_key(start, goal) @ self.keys.T).argmax(dim=1)]


def compute_retrieval_key(start: Tensor, goal: Tensor) -> Tensor:
    return F.normalize(torch.cat([start, goal], dim=1), dim=1)
