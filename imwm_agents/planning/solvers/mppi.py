"""Model predictive path integral control (Williams et al., 2017), iterated within one plan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from imwm_agents.planning.solvers.base import Objective, sample_candidates
from imwm_agents.planning.solvers.cem import GaussianState

ELITE_LOG_WEIGHT = 2.0  # by which the best candidate's weight exceeds that of the last elite
FINAL_STD_FRACTION = 0.1


@dataclass(frozen=True)
class MPPISolver:
    """Moves the mean to the average of all candidates, weighted exponentially by cost, while the noise is annealed.

    Costs have no fixed scale, so the temperature follows the gap between the best candidate and the last elite.
    """

    num_elites: int
    initial_std: float
    num_iterations: int
    bounds: Tensor | None = None

    def initialize(self, actions: Tensor, error: Tensor) -> GaussianState:
        return GaussianState(actions, torch.full_like(actions, self.initial_std), error)

    def step(self, state: GaussianState, objective: Objective, noise: Tensor, iteration: int) -> GaussianState:
        candidates = sample_candidates(state.solution, state.std, noise, self.bounds)
        costs, errors = objective(candidates)
        elite_costs = costs.topk(self.num_elites, dim=1, largest=False).values
        temperature = (elite_costs[:, -1:] - elite_costs[:, :1]) / ELITE_LOG_WEIGHT + 1e-12
        weights = ((elite_costs[:, :1] - costs) / temperature).softmax(dim=1)
        mean = (weights[:, :, None, None] * candidates).sum(dim=1)
        std = state.std * FINAL_STD_FRACTION ** (1 / self.num_iterations)
        return GaussianState(mean, std, (weights * errors).sum(dim=1))
