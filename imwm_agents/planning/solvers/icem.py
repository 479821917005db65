"""The improved cross-entropy method (Pinneri et al., 2020)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from imwm_agents.planning.solvers.base import Objective, fit_gaussian, sample_candidates, select_elites

POPULATION_DECAY = 0.8  # per iteration, down to twice the elites
KEPT_ELITE_FRACTION = 0.3
MOMENTUM = 0.1
SPECTRAL_EXPONENT = 0.25  # the noise's power falls as frequency ** -this


class ICEMState(NamedTuple):
    mean: Tensor
    std: Tensor
    kept_elites: Tensor
    """(B, K, H, A), the best first."""
    error: Tensor

    @property
    def solution(self) -> Tensor:
        return self.kept_elites[:, 0]


@dataclass(frozen=True)
class ICEMSolver:
    """CEM with temporally correlated noise, a shrinking population, momentum, and elites that are scored again."""

    num_elites: int
    initial_std: float
    noise_filter: Tensor
    """From `create_noise_filter`."""
    bounds: Tensor | None = None

    def initialize(self, actions: Tensor, error: Tensor) -> ICEMState:
        kept_elites = actions.unsqueeze(1).repeat(1, math.ceil(KEPT_ELITE_FRACTION * self.num_elites), 1, 1)
        return ICEMState(actions, torch.full_like(actions, self.initial_std), kept_elites, error)

    def step(self, state: ICEMState, objective: Objective, noise: Tensor, iteration: int) -> ICEMState:
        noise = noise[:, : max(round(noise.shape[1] * POPULATION_DECAY**iteration), 2 * self.num_elites)]
        size = noise.shape[2] * noise.shape[3]
        colored_noise = (noise.flatten(2) @ self.noise_filter[:size, :size]).view(noise.shape)
        candidates = sample_candidates(state.mean, state.std, colored_noise, self.bounds)
        if iteration:
            candidates = torch.cat([candidates, state.kept_elites], dim=1)
        elites, errors = select_elites(candidates, objective, self.num_elites)
        mean, std = fit_gaussian(elites)
        kept_elites = elites[:, : state.kept_elites.shape[1]]
        return ICEMState(mean.lerp(state.mean, MOMENTUM), std.lerp(state.std, MOMENTUM), kept_elites, errors[:, 0])


def create_noise_filter(step_count: int, action_size: int) -> Tensor:
    """The matrix that gives a flat chunk of white noise a power-law spectrum over its steps, at unit variance.

    It is triangular, so its leading part serves a shorter chunk, and gives the same noise in those steps.
    """
    frequencies = torch.arange(step_count, dtype=torch.float64)
    cosines = (frequencies[:, None] * (frequencies + 0.5) * math.pi / step_count).cos()
    basis = cosines / cosines.norm(dim=1, keepdim=True)
    factor = torch.linalg.cholesky(basis.T * frequencies.clamp_min(1) ** -SPECTRAL_EXPONENT @ basis)
    factor = factor / factor.norm(dim=1, keepdim=True)
    return torch.kron(factor.T.float().contiguous(), torch.eye(action_size))
