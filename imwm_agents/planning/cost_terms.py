"""The user's own cost terms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor


class Candidates(NamedTuple):
    """What a cost term reads, for S candidate plans in each of B environments."""

    actions: Tensor
    """(B, S, steps, action size): flat, in the environment's units, and clipped as they would be executed."""
    latents: Tensor
    """(B, S, blocks, D): the predicted latent after each block."""
    previous_action: Tensor
    """(B, S, 1, action size): the action executed last. At an episode's start, each candidate's own first action."""
    start_latent: Tensor
    """(B, D), of the present observation."""
    goal_latent: Tensor
    """(B, D)."""


@dataclass(frozen=True)
class CostTerm:
    """A penalty that the planner adds to each candidate's cost, and to its squared goal error."""

    function: Callable[[Candidates], Tensor]
    """Returns (B, S) values >= 0, which are zero for an acceptable plan."""
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"function must be callable, got {self.function!r}.")
        if not isinstance(self.weight, Real) or not 0 <= self.weight < math.inf:
            raise ValueError(f"weight must be finite and >= 0, got {self.weight!r}.")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def compute_penalty(terms: Sequence[CostTerm], candidates: Candidates) -> Tensor:
    """The weighted sum (B, S) of the terms."""
    penalty = torch.zeros_like(candidates.actions[:, :, 0, 0])
    for term in terms:
        values = term.function(candidates)
        if not isinstance(values, Tensor) or values.shape != penalty.shape:
            actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"The cost term {term.name} must return a tensor of shape (environments, candidates) = "
                f"{tuple(penalty.shape)}, got {actual}."
            )
        values = values.to(penalty)
        if not (is_valid := values.isfinite() & (values >= 0)).all():
            raise ValueError(
                f"The cost term {term.name} must return finite values >= 0, got {values[~is_valid][0].item()}."
            )
        penalty = penalty + term.weight * values
    return penalty
