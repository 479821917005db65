"""Loss functions that do not depend on a stage."""

import torch
from torch import Tensor
from torch.nn import functional as F

SIGREG_KNOT_COUNT = 17
SIGREG_MAX_FREQUENCY = 3


def compute_info_nce(scores: Tensor) -> dict[str, Tensor]:
    """The InfoNCE "loss" and the "accuracy" of scores (queries, keys), in which key i is the positive of query i."""
    positive_indices = torch.arange(len(scores), device=scores.device)
    return {
        "loss": F.cross_entropy(scores, positive_indices),
        "accuracy": (scores.argmax(dim=1) == positive_indices).float().mean(),
    }


def compute_winner_takes_all(errors: Tensor, relaxation_weight: float) -> tuple[Tensor, Tensor]:
    """The relaxed winner-takes-all loss of the errors (B, alternatives), and each winner's index (B,).

    :param relaxation_weight: the weight of the mean error, without which an alternative that never wins never trains.
    """
    winner_errors, winner_indices = errors.min(dim=1)
    return winner_errors.mean() + relaxation_weight * errors.mean(), winner_indices


def select_winners(alternatives: Tensor, winner_indices: Tensor) -> Tensor:
    """(B, alternatives, ...) to (B, ...)."""
    offsets = alternatives.shape[1] * torch.arange(len(alternatives), device=alternatives.device)
    return alternatives.flatten(0, 1).index_select(0, offsets + winner_indices)


def compute_sigreg(projections: Tensor) -> Tensor:
    """The mean Epps-Pulley statistic: how far each column's B values in (..., B, columns) are from standard normal."""
    frequencies = torch.linspace(0, SIGREG_MAX_FREQUENCY, SIGREG_KNOT_COUNT, device=projections.device)
    normal_characteristic = (-frequencies.square() / 2).exp()
    phases = projections[..., None] * frequencies
    squared_errors = (phases.cos().mean(dim=-3) - normal_characteristic).square() + phases.sin().mean(dim=-3).square()
    integrals = torch.trapezoid(squared_errors * normal_characteristic, frequencies)
    return 2 * projections.shape[-2] * integrals.mean()  # doubled for the negative frequencies
