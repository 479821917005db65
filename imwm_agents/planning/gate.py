"""The reliability gate (the paper's section 4.2 and appendix C.5)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.planning.cost import EPSILON
from imwm_agents.planning.recipe import FALLBACK, INTUITION_DOMINANT, TRUSTED_HYBRID, Recipe

INV_THRESHOLD = 0.05
LAG_THRESHOLD = 0.3
NEUTRAL_CHUNK_COUNT = 256
# The continuous weights' thresholds on the concentration, and the width of their sigmoids.
TRUST_THRESHOLD = 0.02285
FOCUS_THRESHOLD = 0.24425
GATE_TEMPERATURE = 0.005
CONFIDENCE_LEVEL = 0.95


class GateScores(NamedTuple):
    """The result of the paper's pre-pass over B episodes."""

    retrieved_scores: Tensor
    """(B,): the intuition score of each retrieved chunk."""
    neutral_scores: Tensor
    """(B, neutral chunks): the scores of standard normal chunks."""
    retrieved_actions: Tensor
    """(B, steps, action size)."""


class Calibration(NamedTuple):
    """The 95% confidence intervals of the gate's two medians in a batch of episodes."""

    episode_count: int
    r_inv_interval: tuple[float, float]
    r_lag_interval: tuple[float, float]

    @classmethod
    def from_scores(cls, scores: GateScores) -> Self:
        margins = compute_score_margin(scores.retrieved_scores, scores.neutral_scores)
        correlations = compute_lag_correlation(scores.retrieved_actions)
        return cls(len(margins), compute_median_interval(margins), compute_median_interval(correlations))

    @property
    def is_conclusive(self) -> bool:
        """Whether all values in the intervals select the same recipe."""
        recipes = {select_recipe(r_inv, r_lag) for r_inv in self.r_inv_interval for r_lag in self.r_lag_interval}
        return len(recipes) == 1

    def __str__(self) -> str:
        return "r_inv in [{:.2f}, {:.2f}] and r_lag in [{:.2f}, {:.2f}] (95% intervals, {} episodes)".format(
            *self.r_inv_interval, *self.r_lag_interval, self.episode_count
        )


@dataclass(frozen=True)
class Gate:
    """The diagnostics of a batch of episodes, and the recipe that they select."""

    r_inv: float
    r_lag: float
    concentration: float
    """The paper's conc (equation 3), which only the continuous weights use."""
    calibration: Calibration | None = field(default=None, compare=False, kw_only=True)
    """In the gate that `calibrate` returns, the intervals of its batch."""

    @classmethod
    def from_scores(cls, scores: GateScores) -> Self:
        """The paper's rule: the medians over the episodes."""
        retrieved_scores, neutral_scores, retrieved_actions = scores
        r_inv = compute_score_margin(retrieved_scores, neutral_scores).quantile(0.5)
        r_lag = compute_lag_correlation(retrieved_actions).quantile(0.5)
        mean_margin = (retrieved_scores - neutral_scores.quantile(0.95, dim=1)).mean()
        concentration = mean_margin / (retrieved_scores.std(correction=0) + EPSILON)
        return cls(r_inv.item(), r_lag.item(), concentration.item())

    @property
    def recipe(self) -> Recipe:
        return select_recipe(self.r_inv, self.r_lag)

    @property
    def continuous_recipe(self) -> Recipe:
        """Weights that blend the three recipes (equations 4 to 6). Retrieval stays the discrete recipe's."""
        trust = _compute_sigmoid((self.concentration - TRUST_THRESHOLD) / GATE_TEMPERATURE)
        focus = _compute_sigmoid((self.concentration - FOCUS_THRESHOLD) / GATE_TEMPERATURE)
        trusted_weight = (1 - focus) * INTUITION_DOMINANT.rollout_weight + focus * TRUSTED_HYBRID.rollout_weight
        rollout_weight = 1 - trust + trust * trusted_weight
        return Recipe("continuous", round(trust, 6), round(rollout_weight, 6), self.recipe.retrieval)

    def __repr__(self) -> str:
        calibration = f", calibration: {self.calibration}" if self.calibration else ""
        return f"Gate(r_inv={self.r_inv:.2f}, r_lag={self.r_lag:.2f}, recipe={self.recipe.name!r}{calibration})"


def select_recipe(r_inv: float, r_lag: float) -> Recipe:
    if r_inv > INV_THRESHOLD:
        return TRUSTED_HYBRID if r_lag > LAG_THRESHOLD else INTUITION_DOMINANT
    return FALLBACK


def get_gate(networks: Networks) -> Gate | None:
    """The stored gate, or None until training has finished."""
    is_set, *fields = networks.gate_statistics.tolist()
    return Gate(*fields) if is_set else None


def has_uncorrelated_actions(networks: Networks) -> Tensor:
    """Whether the stored r_lag shows that the demonstrations' actions are noise. It is a tensor, to be traceable."""
    return networks.gate_statistics[2] <= LAG_THRESHOLD


def set_gate(networks: Networks, gate: Gate | None) -> None:
    networks.gate_statistics.copy_(torch.tensor([1, gate.r_inv, gate.r_lag, gate.concentration] if gate else 0))


@torch.no_grad()
def compute_gate_scores(networks: Networks, batches: Iterable[tuple[Tensor, Tensor]], seed: int) -> GateScores:
    """Run the paper's pre-pass on batches of the intuition model's features of starts and goals."""
    intuition = networks.intuition
    generator = torch.Generator().manual_seed(seed)
    batch_scores = []
    for start, goal in batches:
        query = intuition.compute_query(start, goal)
        retrieved = networks.retrieve_chunks(start, goal)
        neutral = torch.randn(len(start), NEUTRAL_CHUNK_COUNT, *retrieved.shape[1:], generator=generator)
        actions = retrieved.view(len(start), -1, intuition.action_size)
        if networks.setpoints is not None:  # r_lag is defined on the environment's steps
            actions = networks.setpoints.interpolate_actions(torch.zeros_like(actions[:, 0]), actions)
        batch_scores.append(
            GateScores(
                intuition.compute_score(query, retrieved[:, None])[:, 0],
                intuition.compute_score(query, neutral.to(start.device)),
                actions,
            )
        )
    return GateScores(*map(torch.cat, zip(*batch_scores, strict=True)))


def compute_score_margin(retrieved: Tensor, neutral: Tensor) -> Tensor:
    """r_inv: the margin over the neutral scores' 95th percentile, in their median absolute deviations."""
    # quantile, because torch's median takes the lower of the two middle values.
    deviation = (neutral - neutral.quantile(0.5, dim=1, keepdim=True)).abs().quantile(0.5, dim=1)
    return (retrieved - neutral.quantile(0.95, dim=1)) / (deviation + EPSILON)


def compute_lag_correlation(actions: Tensor) -> Tensor:
    """r_lag: the autocorrelation at one environment step, centered per coordinate and pooled over the coordinates."""
    centered = actions - actions.mean(dim=1, keepdim=True)
    return (centered[:, 1:] * centered[:, :-1]).sum(dim=(1, 2)) / (centered.square().sum(dim=(1, 2)) + EPSILON)


def compute_median_interval(values: Tensor) -> tuple[float, float]:
    """The distribution-free confidence interval of the median. It is unbounded for fewer than six values."""
    from scipy.stats import binom  # its import takes a second

    rank = int(binom.ppf((1 - CONFIDENCE_LEVEL) / 2, len(values), 0.5))
    bounds = [-math.inf, *values.sort().values.tolist(), math.inf]
    return bounds[rank], bounds[-1 - rank]


def _compute_sigmoid(value: float) -> float:
    return (1 + math.tanh(value / 2)) / 2  # this form cannot overflow
