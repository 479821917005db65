"""Data-parallel training under `torchrun`: each process samples its own batches, and the gradients are averaged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist


@contextmanager
def init_process_group(device: torch.device) -> Iterator[None]:
    """Join the processes that `torchrun` started, unless the caller has already done so."""
    if not dist.is_torchelastic_launched() or dist.is_initialized():
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast_from_rank_zero[T](read_value: Callable[[], T]) -> T:
    """Call `read_value` on rank 0, whose disk the other ranks may not share, and return its result on all."""
    values: list[Any] = [read_value() if get_rank() == 0 else None]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


def average_gradients(gradients: list[Tensor]) -> None:
    if dist.is_initialized():
        flat_sum = torch.cat([gradient.flatten() for gradient in gradients])  # one message for all tensors
        dist.all_reduce(flat_sum)
        gradient_sums = flat_sum.split([gradient.numel() for gradient in gradients])
        for gradient, gradient_sum in zip(gradients, gradient_sums, strict=True):
            gradient.copy_(gradient_sum.view(gradient.shape) / get_world_size())


def broadcast_parameters(module: nn.Module) -> None:
    """Copy rank 0's parameters and buffers, since each rank estimates some buffers from its own batches."""
    if dist.is_initialized():
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)
