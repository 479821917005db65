"""The cross-entropy method (the paper's appendix C.4)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from imwm_agents.planning.solvers.base import Objective, fit_gaussian, sample_candidates, select_elites


class GaussianState(NamedTuple):
    solution: Tensor
    """(B, H, A): the mean of the next candidates."""
    std: Tensor
    error: Tensor


@dataclass(frozen=True)
class CEMSolver:
    """Samples candidates from a diagonal Gaussian, and refits it to those with the lowest costs."""

    num_elites: int
    initial_std: float
    bounds: Tensor | None = None

    def initialize(self, actions: Tensor, error: Tensor) -> GaussianState:
        return GaussianState(actions, torch.full_like(actions, self.initial_std), error)

    def step(self, state: GaussianState, objective: Objective, noise: Tensor, iteration: int) -> GaussianState:
        candidates = sample_candidates(state.solution, state.std, noise, self.bounds)
        elites, errors = select_elites(candidates, objective, self.num_elites)
        return GaussianState(*fit_gaussian(elites), errors.mean(dim=1))
