"""The counters by which the fast planner notices a stalled object, a moving goal, and a while at the goal."""

import torch
from torch import Tensor

from imwm_agents.planning.state import Mode, PlannerState, PlanningBatch

MAX_SEARCH_HORIZONS = 2
OBJECT_TOLERANCE = 0.06  # root mean square; an object with a larger error is misplaced
STALL_BLOCK_COUNT = 8
# The object has moved once its error changes by this fraction plus this constant.
MIN_RELATIVE_CHANGE = 0.1
MIN_ABSOLUTE_CHANGE = 0.02
MAX_HELD_OBJECT_ERROR = 0.08  # a hold with a larger one is not at the goal
REFINEMENT_DELAY = 6  # blocks held at the goal
REFINEMENT_DURATION = 50  # blocks
MIN_GOAL_CHANGE = 0.03  # root mean square, per block
GOAL_SETTLING_DURATION = 10  # blocks; a correction would take the end effector away from a goal that it must follow


def get_search_allowance(state: PlannerState) -> int:
    """The replans of an episode before another mode may take over from the search."""
    return MAX_SEARCH_HORIZONS * int(state.plan.shape[1])


def has_used_allowance(state: PlannerState) -> Tensor:
    return state.search_attempt_count >= get_search_allowance(state)


def is_stalled(state: PlannerState) -> Tensor:
    return state.stall_count >= STALL_BLOCK_COUNT


def is_refining(state: PlannerState) -> Tensor:
    count = state.refinement_count
    return (count >= REFINEMENT_DELAY) & (count < REFINEMENT_DELAY + REFINEMENT_DURATION)


def update_progress(state: PlannerState, batch: PlanningBatch) -> PlannerState:
    """Advance the counters of `state`, which holds the new plan."""
    change = (batch.object_error - state.reference_error).abs()
    has_moved = change > MIN_RELATIVE_CHANGE * state.reference_error + MIN_ABSOLUTE_CHANGE
    is_at_goal = (state.mode == Mode.HOLD) & (batch.object_error < MAX_HELD_OBJECT_ERROR)
    goal_change = (batch.goal_features - state.goal_features).square().mean(dim=1)
    has_goal_moved = (goal_change > MIN_GOAL_CHANGE**2) & (state.search_attempt_count > 1)  # not at the first plan
    count = state.refinement_count
    return state._replace(
        stall_count=torch.where(has_moved, 0, state.stall_count + 1),
        reference_error=torch.where(has_moved, batch.object_error, state.reference_error),
        refinement_count=torch.where(has_goal_moved, 0, count + (is_at_goal | (count >= REFINEMENT_DELAY))),
        goal_settling_count=torch.where(
            has_goal_moved, GOAL_SETTLING_DURATION, (state.goal_settling_count - 1).clamp_min(0)
        ),
        goal_features=batch.goal_features,
    )
