"""Early arrival: executing a plan faster than the demonstrations would, and holding still at the goal.

All errors here are root mean square, in the latent's standard deviations, unless they are squared.
"""

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.layers import select_candidates
from imwm_agents.planning.backends.base import select_where
from imwm_agents.planning.cost import CostModel, pad_blocks
from imwm_agents.planning.gate import has_uncorrelated_actions
from imwm_agents.planning.state import Mode, PlanningBatch, Selection

RETIMING_TOLERANCE = 0.06  # a larger one accepts grasps that only the world model believes in
# A world model that has been trained on random actions predicts any plan well. The solver can then repair a rough one,
# whose error is up to this fraction of the current error, and up to this limit.
ROUGH_ERROR_FRACTION = 0.4
MAX_ROUGH_ERROR = 0.2
EARLY_STOP_FRACTION = 0.4  # of the last block, during which a retimed plan may already rest
# Added to a retimed plan's error if actions are read as positions, velocities or forces. Most tasks have velocities.
ACTION_TYPE_PENALTIES = (0.01, 0.0, 0.01)

NEAR_GOAL_ERROR = 0.15  # holding is considered below this current error
HOLD_TOLERANCE = 0.055  # a hold within this needs no search
MAX_HOLD_ERROR = 0.08  # up to this, a hold is left only for a clearly better plan
HOLD_EXIT_RATIO = 0.7
# Added to the error of a block that holds still, of a constant correction, and of any other correction.
MOTION_PENALTIES = (0.0, 0.005, 0.015)

FAILED_PLAN_ERROR = 0.12
RECOVERY_RATIO = 0.5  # a plan of the full horizon replaces a failed one if it has this fraction of its error


class EarlyArrival:
    def __init__(self, networks: Networks, cost_model: CostModel) -> None:
        self._networks = networks
        self._cost_model = cost_model

    def retime_plan(self, selection: Selection, batch: PlanningBatch, *, block_count: int) -> Selection:
        """The fastest version of the plan that the world model predicts to arrive, or else the plan itself.

        Retiming keeps the order of the demonstrated motion. A search over shorter plans would not, and finds the
        world model's errors, such as closing a gripper before it is in position.

        :param block_count: the largest of `selection.arrival`.
        """
        normalizer = self._networks.action_normalizer
        block_length = normalizer.block_length
        device = selection.plan.device
        arrivals = torch.arange(2 * block_count, device=device) // 2 + 1
        rest_counts = (torch.arange(2 * block_count, device=device) % 2) * round(EARLY_STOP_FRACTION * block_length)
        durations = arrivals * block_length - rest_counts
        step_count = block_count * block_length
        actions = normalizer.denormalize(
            selection.plan[:, :block_count].reshape(-1, step_count, normalizer.action_size)
        )
        lengths = selection.arrival * block_length
        versions = [normalizer.normalize(version) for version in compress_time(actions, lengths, durations)]
        type_count = len(versions)
        candidate_count = type_count * 2 * block_count
        candidates = torch.cat(versions, dim=1).reshape(-1, candidate_count, block_count, normalizer.block_size)
        candidates = normalizer.clip_blocks(candidates)
        arrivals = torch.cat([arrivals] * type_count)
        durations = torch.cat([durations] * type_count)

        trajectory_errors = self._cost_model.compute_trajectory_errors(batch, candidates)
        is_arrival = torch.arange(1, block_count + 1, device=device) == arrivals[:, None]
        errors = (trajectory_errors * is_arrival).sum(dim=2)
        penalties = _repeat_penalties(ACTION_TYPE_PENALTIES, (2 * block_count,) * type_count, device)
        penalized_errors = errors.sqrt() + penalties
        rough_tolerance = (ROUGH_ERROR_FRACTION * batch.current_error.sqrt()).clamp(RETIMING_TOLERANCE, MAX_ROUGH_ERROR)
        tolerance = torch.where(has_uncorrelated_actions(self._networks), rough_tolerance, RETIMING_TOLERANCE)
        is_valid = (penalized_errors < tolerance[:, None]) & (durations < lengths[:, None])
        ranks = torch.where(is_valid, durations + penalized_errors, torch.inf)
        best_indices = ranks.argmin(dim=1)
        plan = pad_blocks(select_candidates(candidates, best_indices), batch)
        retimed = Selection(plan, arrivals[best_indices], select_candidates(errors, best_indices), selection.mode)
        return select_where(select_candidates(ranks, best_indices) < torch.inf, retimed, selection)

    def select_hold(self, selection: Selection, batch: PlanningBatch) -> Selection:
        """The best single block. A varying action is penalized, as it could leave the goal between two frames."""
        networks = self._networks
        normalizer = networks.action_normalizer
        proposals = networks.proposal(batch.features, batch.history_features, batch.goal_features, 1)[:, :, 0]
        corrections = proposals.view(-1, networks.config.num_proposals, normalizer.block_length, normalizer.action_size)
        # Zero holds still under relative actions, and the last action under absolute ones.
        still_actions = torch.stack([normalizer.normalize(torch.zeros_like(batch.last_action)), batch.last_action], 1)
        actions = torch.cat([still_actions, corrections.mean(dim=2)], dim=1)
        constant_blocks = torch.cat([actions] * normalizer.block_length, dim=2)
        candidates = normalizer.clip_blocks(torch.cat([constant_blocks, proposals], dim=1))[:, :, None]
        errors = self._cost_model.compute_trajectory_errors(batch, candidates)[:, :, 0]
        counts = (2, networks.config.num_proposals, networks.config.num_proposals)
        best_indices = (errors.sqrt() + _repeat_penalties(MOTION_PENALTIES, counts, errors.device)).argmin(dim=1)
        return Selection(
            plan=pad_blocks(select_candidates(candidates, best_indices), batch),
            arrival=torch.ones_like(selection.arrival),
            error=select_candidates(errors, best_indices),
            mode=torch.full_like(selection.mode, int(Mode.HOLD)),
        )


def is_near_goal(batch: PlanningBatch) -> Tensor:
    return batch.current_error < NEAR_GOAL_ERROR**2


def can_hold(batch: PlanningBatch) -> Tensor:
    """A mask of the environments near their goals, without those that a hold has just left too far from it."""
    return is_near_goal(batch) & ~(batch.was_holding & (batch.current_error > MAX_HOLD_ERROR**2))


def is_hold_preferred(hold: Selection, searched: Selection) -> Tensor:
    """A mask of the environments that hold still instead of following the searched plan."""
    return (hold.error < MAX_HOLD_ERROR**2) & (searched.error > HOLD_EXIT_RATIO**2 * hold.error)


def compress_time(actions: Tensor, lengths: Tensor, durations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Resample the first `lengths` (B,) of `actions` (B, steps, size) to each of `durations` (N,), then rest.

    :return: (B, N, steps, size) each, for actions that are positions, velocities and forces.
    """
    steps = torch.arange(int(actions.shape[1]), dtype=actions.dtype, device=actions.device)
    ends = lengths.to(actions.dtype).view(-1, 1, 1, 1)
    speedups = ends / durations.view(1, -1, 1, 1)
    # Each new step covers an interval of the original steps.
    interval_starts = steps[:, None] * speedups
    interval_ends = torch.minimum(interval_starts + speedups, ends)
    overlaps = (torch.minimum(interval_ends, steps + 1) - torch.maximum(interval_starts, steps)).clamp_min(0)
    sums = overlaps @ actions[:, None]
    last_actions = (steps + 1 == ends).to(actions.dtype) @ actions[:, None]
    positions = torch.where(steps[:, None] < durations.view(1, -1, 1, 1), sums / speedups, last_actions)
    return positions, sums, sums * speedups


def _repeat_penalties(penalties: tuple[float, ...], counts: tuple[int, ...], device: torch.device) -> Tensor:
    """Each penalty `count` times. It is built on the device, since a CUDA graph cannot capture an upload."""
    return torch.cat(
        [torch.full((count,), penalty, device=device) for penalty, count in zip(penalties, counts, strict=True)]
    )
