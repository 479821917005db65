"""The solvers' noise. Each environment reads its own window of one table, so none depends on the rest of its batch."""

from functools import lru_cache

import torch
from torch import Tensor

from imwm_agents.planning.cost import make_block_mask

TABLE_SIZE = 2**20 - 3  # a prime, so that the windows of successive iterations never coincide
MAX_WINDOW_SIZE = 2**26


class NoiseTable:
    """:param shape: (S, H, A), of one environment's noise in one iteration.
    :param balance: the fraction of each sequence's temporal mean that is subtracted.
    """

    def __init__(self, shape: tuple[int, int, int], action_size: int, balance: float, device: torch.device) -> None:
        self._shape = shape
        self._action_size = action_size
        self._balance = balance
        self._window_size = shape[0] * shape[1] * shape[2]
        if self._window_size > MAX_WINDOW_SIZE:
            raise ValueError(
                f"num_samples * horizon * block size must be at most {MAX_WINDOW_SIZE}, got {self._window_size}."
            )
        self._windows = _sample_table(TABLE_SIZE + self._window_size).to(device).unfold(0, self._window_size, 1)

    def read_noise(self, offsets: Tensor, iteration: int, arrival: Tensor, block_count: int) -> Tensor:
        """Standard normal noise (B, S, `block_count`, A).

        :param offsets: (B,), derived from each environment's seed.
        :param arrival: (B,), the blocks over which the temporal mean is taken.
        """
        window_indices = (offsets + iteration * self._window_size) % TABLE_SIZE
        noise = self._windows[window_indices].view(-1, *self._shape)[:, :, :block_count]
        if not self._balance:
            return noise
        steps_per_block = self._shape[2] // self._action_size
        sums = (noise * make_block_mask(arrival, block_count)).view(*noise.shape[:2], -1, self._action_size).sum(dim=2)
        means = sums / (steps_per_block * arrival.view(-1, 1, 1))
        return noise.sub(means.repeat(1, 1, steps_per_block).unsqueeze(2), alpha=self._balance)


@lru_cache(maxsize=4)
def _sample_table(size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu")
