"""Projected gradient descent through the world model, from several starts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from imwm_agents.planning.solvers.base import Objective, sample_candidates, select_elites

START_STD_FRACTION = 0.5  # of `initial_std`
LEARNING_RATE_FRACTION = 0.3  # of `initial_std`; it decays linearly
ADAM_BETAS = (0.7, 0.9)


class GradientState(NamedTuple):
    solution: Tensor
    """(B, H, A): the best candidate of the last evaluation."""
    candidates: Tensor
    """(B, K, H, A)."""
    first_moment: Tensor
    second_moment: Tensor
    error: Tensor


@dataclass(frozen=True)
class GradientSolver:
    """The first iteration selects `num_elites` starts among random candidates. Each later one is a step of Adam.

    The objective must be differentiable. `torch.optim.Adam` is stateful, so it could not skip converged environments.
    """

    num_elites: int
    initial_std: float
    num_iterations: int
    bounds: Tensor
    """They always apply, since the gradient of a clipped action is zero."""

    def initialize(self, actions: Tensor, error: Tensor) -> GradientState:
        zeros = torch.zeros_like(actions).unsqueeze(1).repeat(1, self.num_elites, 1, 1)
        return GradientState(actions, zeros, zeros, zeros, error)

    def step(self, state: GradientState, objective: Objective, noise: Tensor, iteration: int) -> GradientState:
        if not iteration:
            std = torch.full_like(state.solution, START_STD_FRACTION * self.initial_std)
            candidates = sample_candidates(state.solution, std, noise, self.bounds)
            elites, errors = select_elites(candidates, objective, self.num_elites)
            return state._replace(solution=elites[:, 0], candidates=elites, error=errors[:, 0])
        costs, errors, gradient = _compute_gradient(objective, state.candidates)
        best_indices = costs.argmin(dim=1, keepdim=True)
        first_beta, second_beta = ADAM_BETAS
        first_moment = gradient.lerp(state.first_moment, first_beta)
        second_moment = gradient.square().lerp(state.second_moment, second_beta)
        scale = (second_moment / (1 - second_beta**iteration)).sqrt() + 1e-12
        learning_rate = LEARNING_RATE_FRACTION * self.initial_std * (1 - (iteration - 1) / self.num_iterations)
        candidates = state.candidates - learning_rate / (1 - first_beta**iteration) * first_moment / scale
        return GradientState(
            solution=state.candidates.take_along_dim(best_indices[:, :, None, None], dim=1)[:, 0],
            candidates=candidates.clamp(*self.bounds.unbind()),
            first_moment=first_moment,
            second_moment=second_moment,
            error=errors.gather(1, best_indices)[:, 0],
        )


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_gradient(objective: Objective, candidates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The costs, the errors, and each cost's gradient with respect to its candidate."""
    candidates = candidates.clone().requires_grad_()
    costs, errors = objective(candidates)
    (gradient,) = torch.autograd.grad(costs.sum(), candidates)
    return costs.detach(), errors.detach(), gradient
