"""The hybrid cost (the paper's equation 2)."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models import History, Networks, Rollout
from imwm_agents.models.layers import select_candidates
from imwm_agents.planning.cost_terms import Candidates, CostTerm, compute_penalty
from imwm_agents.planning.recipe import Recipe
from imwm_agents.planning.state import PlanningBatch

EPSILON = 1e-8
MIN_ERROR = 1e-5  # no model resolves smaller errors, and their logarithm would outweigh the score


class CostTerms(NamedTuple):
    """(B, S) each. A term whose weight is zero is not computed, and holds ones."""

    error: Tensor
    """The mean squared error between the predicted latent and the goal's, plus `penalty`."""
    score: Tensor
    """The intuition score."""
    penalty: Tensor
    """The weighted sum of the user's terms, or zeros."""


class CostModel:
    """Computes the cost terms of candidates.

    :param rollout: replaces the world model's rollout.
    :param bfloat16: run the rollout under autocast.
    :param has_mixed_arrivals: whether an environment's arrival may precede the last block of its candidates.
    """

    def __init__(
        self,
        networks: Networks,
        recipe: Recipe,
        rollout: Rollout | None = None,
        bfloat16: bool = False,
        has_mixed_arrivals: bool = False,
        user_terms: Sequence[CostTerm] = (),
    ) -> None:
        self._networks = networks
        self._recipe = recipe
        self._rollout = rollout
        self._user_terms = user_terms
        self._bfloat16 = bfloat16
        self._has_mixed_arrivals = has_mixed_arrivals
        self._compact_dynamics = networks.compact_dynamics if rollout is None else None

    @property
    def reads_past_latents(self) -> bool:
        """Whether the rollout takes a `History`. The compact dynamics read the history features instead."""
        return self._compact_dynamics is None

    @property
    def has_user_terms(self) -> bool:
        return bool(self._user_terms)

    def compute_terms(self, batch: PlanningBatch, candidates: Tensor, arrival: Tensor) -> CostTerms:
        """The terms of `candidates` (B, S, blocks, A), of which the first `arrival` (B,) blocks count.

        The intuition model scores a shorter plan as if the mean action followed it.
        """
        error = score = torch.ones_like(candidates[:, :, 0, 0])
        penalty = torch.zeros_like(error)
        if self._user_terms:  # they run eagerly, where all arrivals of a batch are equal
            latents = self.predict_trajectory(batch, candidates)
            penalty = self._compute_penalty(batch, candidates, latents)
            error = self._compute_goal_error(batch, latents[-1]) + penalty
        elif self._recipe.rollout_weight and self._has_mixed_arrivals:
            errors = self.compute_trajectory_errors(batch, candidates)
            error = select_candidates(errors.transpose(1, 2), arrival - 1)
        elif self._recipe.rollout_weight:
            error = self._compute_goal_error(batch, self.predict_latents(batch, candidates)[-1])
        if self._recipe.intuition_weight:
            if self._has_mixed_arrivals:
                candidates = candidates * make_block_mask(arrival, candidates.shape[2])
            score = self._networks.intuition.compute_score(batch.query, pad_blocks(candidates, batch))
        return CostTerms(error, score, penalty)

    def compute_trajectory_errors(self, batch: PlanningBatch, candidates: Tensor) -> Tensor:
        """The values (B, S, blocks) of `CostTerms.error`, if `candidates` (B, S, blocks, A) ended after each block."""
        latents = self.predict_trajectory(batch, candidates)
        errors = torch.stack([self._compute_goal_error(batch, latent) for latent in latents], dim=2)
        return self.add_penalties(errors, batch, candidates, latents)

    def add_penalties(self, costs: Tensor, batch: PlanningBatch, candidates: Tensor, latents: list[Tensor]) -> Tensor:
        """`costs` (B, S, blocks), plus the user's terms of the candidates up to each block."""
        if not self._user_terms:
            return costs
        counts = range(1, len(latents) + 1)
        penalties = [self._compute_penalty(batch, candidates[:, :, :count], latents[:count]) for count in counts]
        return costs + torch.stack(penalties, dim=2)

    def _compute_penalty(self, batch: PlanningBatch, candidates: Tensor, latents: list[Tensor]) -> Tensor:
        normalizer = self._networks.action_normalizer
        steps = normalizer.clip_blocks(candidates).reshape(*candidates.shape[:2], -1, normalizer.action_size)
        actions = normalizer.denormalize(steps)
        previous_action = batch.previous_action[:, None, None].expand_as(actions[:, :, :1])
        if (setpoints := self._networks.setpoints) is not None:
            actions = setpoints.interpolate_actions(previous_action.flatten(0, 2), actions.flatten(0, 1))
            actions = actions.clamp(*setpoints.bounds).unflatten(0, candidates.shape[:2])
        previous_action = torch.where(previous_action.isnan(), actions[:, :, :1], previous_action)
        inputs = Candidates(actions, torch.stack(latents, dim=2), previous_action, batch.latent, batch.goal_latent)
        return compute_penalty(self._user_terms, inputs)

    def predict_trajectory(self, batch: PlanningBatch, candidates: Tensor) -> list[Tensor]:
        """The latents (B, S, D) after each block, also from a rollout that predicts only the last."""
        latents = self.predict_latents(batch, candidates)
        missing_count = int(candidates.shape[2]) - len(latents)
        return [self.predict_latents(batch, candidates[:, :, : end + 1])[-1] for end in range(missing_count)] + latents

    def _compute_goal_error(self, batch: PlanningBatch, latents: Tensor) -> Tensor:
        return self._networks.compute_goal_error(latents, batch.goal_latent, batch.goal_weights)

    def predict_latents(self, batch: PlanningBatch, candidates: Tensor) -> list[Tensor]:
        """The latents (B, S, D) after each block; or only after the last, if a caller's rollout predicts no others."""
        networks = self._networks
        with torch.autocast(candidates.device.type, torch.bfloat16) if self._bfloat16 else nullcontext():
            if self._compact_dynamics is not None:
                clipped = networks.action_normalizer.clip_blocks(candidates)
                return self._compact_dynamics.rollout_trajectory(batch.features, batch.history_features, clipped)
            history = History(batch.past_latents, batch.past_blocks) if batch.past_latents.shape[1] else None
            if self._rollout is None and networks.lewm is not None and "rollout" not in vars(networks.lewm):
                return networks.lewm.rollout_trajectory(batch.latent, candidates, history)
            return [(self._rollout or networks.world_model.rollout)(batch.latent, candidates, history)]


def make_block_mask(arrival: Tensor, block_count: int) -> Tensor:
    """A mask (B, 1, `block_count`, 1) of each environment's first `arrival` (B,) blocks."""
    return (torch.arange(block_count, device=arrival.device) < arrival[:, None])[:, None, :, None]


def pad_blocks(chunks: Tensor, batch: PlanningBatch) -> Tensor:
    """Extend chunks (..., blocks, A) to the full horizon with the mean action."""
    missing_count = int(batch.initial_chunk.shape[1]) - int(chunks.shape[-2])
    return F.pad(chunks, (0, 0, 0, missing_count)) if missing_count else chunks


def z_score(values: Tensor) -> Tensor:
    """Standardize (B, S) over each environment's candidates, with the population standard deviation.

    The statistics are constants to a gradient, which would otherwise vanish from the sum of the results.
    """
    std, mean = torch.std_mean(values.detach(), dim=1, correction=0, keepdim=True)
    return (values - mean) / (std + EPSILON)


def compute_hybrid_cost(terms: CostTerms, recipe: Recipe, z_scored: bool = True) -> Tensor:
    """The weighted sum (B, S) of the terms.

    Z-scores give the intuition score the same weight however little the scores differ, which prolongs the search.
    Without them, both terms are on the scale of a log-likelihood.
    """
    if not recipe.intuition_weight:  # any increasing function of the error ranks the candidates alike
        return terms.error
    if z_scored:
        error_cost, score = z_score(terms.error), z_score(terms.score)
    else:
        error_cost, score = (terms.error + MIN_ERROR).log(), terms.score
    # The penalty is added again, because the intuition score could outweigh it within the error.
    return recipe.rollout_weight * error_cost - recipe.intuition_weight * score + terms.penalty
