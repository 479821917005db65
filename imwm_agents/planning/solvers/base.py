"""The solver interface, and the loop that all solvers share."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from imwm_agents.planning.backends.base import Backend

type Objective = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Candidates (B, S, H, A) to their costs (B, S) and squared goal errors (B, S). Costs compare only within one call."""


class SolverState(Protocol):
    """A named tuple of tensors, whose shapes no iteration changes."""

    @property
    def solution(self) -> Tensor:
        """(B, H, A)."""

    @property
    def error(self) -> Tensor:
        """(B,): an estimate of the solution's squared goal error."""


class Solver[State: SolverState](Protocol):
    def initialize(self, actions: Tensor, error: Tensor) -> State:
        """Start from `actions` (B, H, A), whose squared goal errors (B,) are infinite where they are unknown."""

    def step(self, state: State, objective: Objective, noise: Tensor, iteration: int) -> State:
        """Run one iteration. `noise` (B, S, H, A) is the only source of randomness."""


def iterate_solver[State: SolverState](
    step: Callable[..., State],
    state: State,
    arguments: tuple[object, ...],
    iteration_count: int,
    tolerance: Tensor | float | None,
    backend: Backend,
) -> State:
    """Call `step(state, *arguments, iteration=)` repeatedly, in the environments whose error exceeds `tolerance`."""
    for iteration in range(iteration_count):
        step_function = partial(step, iteration=iteration)
        if tolerance is not None:
            state = backend.update_where(state.error > tolerance**2, step_function, state, *arguments)
        else:
            state = step_function(state, *arguments)
    return state


def sample_candidates(mean: Tensor, std: Tensor, noise: Tensor, bounds: Tensor | None) -> Tensor:
    """Candidates (B, S, H, A) around `mean` (B, H, A), which is the first of them.

    :param bounds: (2, A), the lowest and the highest block, if the candidates are to be clipped.
    """
    candidates = torch.addcmul(mean.unsqueeze(1), noise, std.unsqueeze(1))
    candidates[:, 0] = mean
    return candidates if bounds is None else candidates.clamp(*bounds.unbind())


def select_elites(candidates: Tensor, objective: Objective, count: int) -> tuple[Tensor, Tensor]:
    """The `count` candidates with the lowest costs, the best first, and their errors."""
    costs, errors = objective(candidates)
    indices = costs.topk(count, dim=1, largest=False).indices
    return candidates.take_along_dim(indices[:, :, None, None], dim=1), errors.gather(1, indices)


def fit_gaussian(elites: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the sample standard deviation (B, H, A) of `elites` (B, K, H, A)."""
    mean = elites.mean(dim=1)
    variance = (elites - mean.unsqueeze(1)).square().sum(dim=1) / max(elites.shape[1] - 1, 1)
    return mean, variance.sqrt()
