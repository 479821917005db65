"""The weights of the hybrid cost, and the three settings between which the gate chooses."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """How much the planner relies on the intuition model."""

    name: str
    intuition_weight: float
    """The paper's alpha."""
    rollout_weight: float
    """The paper's beta."""
    retrieval: bool
    """Initialize the search with a retrieved chunk instead of zeros."""

    def __post_init__(self) -> None:
        for name in ("intuition_weight", "rollout_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and >= 0, got {getattr(self, name)!r}.")
        if not (self.intuition_weight or self.rollout_weight):
            raise ValueError("intuition_weight or rollout_weight must be > 0, got 0 for both.")

    def __str__(self) -> str:
        return self.name


TRUSTED_HYBRID = Recipe("trusted hybrid", 1, 3, retrieval=True)
INTUITION_DOMINANT = Recipe("intuition-dominant", 1, 0.1, retrieval=True)
FALLBACK = Recipe("forward-only fallback", 0, 1, retrieval=False)
