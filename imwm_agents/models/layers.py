"""Layers and tensor helpers that the models share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Compute in float32 on `tensor`'s device. The 8 significant bits of bfloat16 are too few for coordinates."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


def _apply_swiglu(expanded: Tensor) -> Tensor:
    values, multipliers = expanded.split(int(expanded.shape[-1]) // 2, dim=-1)  # `int` exports as a constant
    return values * F.silu(multipliers)


GLU_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": F.glu, "silu": _apply_swiglu}


class MLP(nn.Module):
    """A residual network of gated linear units, whose products suit geometry, where rotations multiply positions.

    :param hidden_size: gated linear units per layer; `width` by default.
    :param activation: a key of `GLU_ACTIVATIONS`.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        width: int,
        depth: int,
        hidden_size: int | None = None,
        activation: str = "sigmoid",
    ) -> None:
        super().__init__()
        hidden_size = hidden_size or width
        self.activation = activation
        self.input_layer = nn.Linear(input_size, width)
        self.expand = nn.ModuleList(nn.Linear(width, 2 * hidden_size) for _ in range(depth))
        self.project = nn.ModuleList(nn.Linear(hidden_size, width, bias=False) for _ in range(depth))
        self.output_layer = nn.Linear(width, output_size)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Apply the network to the concatenation of `inputs` along the last axis."""
        with disable_autocast(inputs[0]):
            hidden = self.input_layer(torch.cat(inputs, dim=-1))
        normalized_shape = (int(hidden.shape[-1]),)
        for expand, project in zip(self.expand, self.project, strict=True):
            hidden = hidden + project(GLU_ACTIVATIONS[self.activation](expand(F.layer_norm(hidden, normalized_shape))))
        with disable_autocast(hidden):
            return self.output_layer(hidden)


def compute_cumulative_actions(chunks: Tensor, action_size: int) -> Tensor:
    """Chunks (..., H, A) to (..., H x `action_size`): the running sum of the blocks' mean actions.

    A solver adds independent noise to every step, which dominates single actions but hardly changes this sum.
    """
    horizon, block_size = map(int, chunks.shape[-2:])
    # One matrix product, because a strided mean and a cumulative sum are slow on a CPU.
    inputs = torch.arange(horizon * block_size, device=chunks.device)[:, None]
    outputs = torch.arange(horizon * action_size, device=chunks.device)
    is_summed = (inputs % action_size == outputs % action_size) & (inputs // block_size <= outputs // action_size)
    with disable_autocast(chunks):
        return chunks.flatten(-2) @ (is_summed.to(chunks.dtype) * (action_size / block_size))


def flatten_candidates(tensor: Tensor) -> Tensor:
    """(B, S, ...) to (B x S, ...). `int` exports the other sizes as constants, which lets ONNX Runtime fuse layers."""
    return tensor.reshape(-1, *map(int, tensor.shape[2:]))


def repeat_per_candidate(tensor: Tensor, candidate_count: int) -> Tensor:
    """(B, ...) to (B x `candidate_count`, ...)."""
    return flatten_candidates(tensor[:, None].expand(tensor.shape[0], candidate_count, *tensor.shape[1:]))


def select_candidates(values: Tensor, indices: Tensor) -> Tensor:
    """From `values` (B, S, ...), each environment's candidate with its index in `indices` (B,)."""
    trailing_shape = [int(size) for size in values.shape[2:]]
    return values.gather(1, indices.view(-1, 1, *[1] * len(trailing_shape)).expand(-1, 1, *trailing_shape))[:, 0]


def compute_rms_distance(first: Tensor, second: Tensor) -> Tensor:
    """The root mean square difference over the last axis. It is not squared, so that outliers do not dominate."""
    return ((first - second).square().mean(dim=-1) + 1e-5).sqrt()


def split_halves(values: Tensor) -> tuple[Tensor, Tensor]:
    """(2 x B, size) to two of (B, size), in a form that exports with a dynamic B."""
    first, second = values.view(2, -1, int(values.shape[1])).unbind()
    return first, second
