"""The planner's tensors. All have fixed shapes and one row per environment, and stay on the networks' device."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from imwm_agents.models import Networks


class Mode(IntEnum):
    """The source of an environment's current plan."""

    SEARCH = 0  # the solver, which aims at the goal itself
    SUBGOAL = 1  # the subgoal policy, because the goal is beyond the horizon
    HOLD = 2  # one block that moves little, because the goal has been reached
    RECOVERY = 3  # the solver, at the demonstrations' speed, because a plan has failed
    CORRECTION = 4  # a search that aims at the object alone, because the others have left it misplaced


class PlannerState(NamedTuple):
    """What one replan passes to the next."""

    plan: Tensor
    """(B, H, A): normalized blocks, of which the first follows the replan."""
    arrival: Tensor
    """(B,): the number of blocks of `plan` that are meant to be executed."""
    mode: Tensor
    """(B,): a `Mode`."""
    search_attempt_count: Tensor
    """(B,): replans in this episode. Entering `Mode.SUBGOAL` exhausts the search's allowance."""
    refinement_count: Tensor
    """(B,): the blocks held at the goal, up to `progress.REFINEMENT_DELAY`; from then on, all further blocks."""
    stall_count: Tensor
    """(B,): the blocks for which the object's error has stayed near `reference_error`."""
    reference_error: Tensor
    """(B,): the object's error when it last moved."""
    goal_settling_count: Tensor
    """(B,): the further blocks for which a goal that has moved must rest before a correction."""
    goal_features: Tensor
    """(B, F), of the goal at the replan. Like the counters, it is updated only with `object_first`."""
    features: Tensor
    """(B, F), of the frame at the replan."""
    latent: Tensor
    """(B, D), of that frame."""
    subgoal: Tensor
    """(B, F): in `Mode.SUBGOAL`, the features that the plan should reach."""


class PlanningBatch(NamedTuple):
    """The inputs of one replan, as the networks encode them."""

    features: Tensor
    latent: Tensor
    goal_features: Tensor
    goal_latent: Tensor
    goal_weights: Tensor
    """(B, F), from `Networks.compute_goal_weights`."""
    history_features: Tensor
    """(B, history size), or zeros."""
    past_latents: Tensor
    """(B, T, D). T is 1 if the world model receives a `History`, and 0 otherwise."""
    past_blocks: Tensor
    """(B, T, A)."""
    query: Tensor
    """(B, E), of the intuition model."""
    initial_chunk: Tensor
    """(B, H, A): the retrieved chunk, or zeros."""
    previous_plan: Tensor
    """(B, H, A): the blocks of the previous plan that have not been executed, then `initial_chunk`'s."""
    last_action: Tensor
    """(B, action size): the action executed last."""
    previous_action: Tensor
    """(B, action size): with cost terms, that action in the environment's units, or NaN at an episode's start."""
    deadline: Tensor
    """(B,): the blocks that remain of the previous plan, or the horizon if none do."""
    is_in_progress: Tensor
    """(B,): whether any remain."""
    was_holding: Tensor
    """(B,): whether the previous plan was a hold."""
    current_error: Tensor
    """(B,): the frame's squared goal error."""
    object_error: Tensor
    """(B,): the root mean square error of the object's features, or zeros without `object_first`."""
    goal_distance: Tensor
    """(B,): the subgoal model's estimate, in blocks."""


class Selection(NamedTuple):
    """The best plan so far, during a replan."""

    plan: Tensor
    """(B, H, A)."""
    arrival: Tensor
    """(B,): its length in blocks."""
    error: Tensor
    """(B,): its squared goal error, or infinity if that has not been computed."""
    mode: Tensor
    """(B,): a `Mode`."""


def create_initial_state(networks: Networks, batch_size: int) -> PlannerState:
    """The state at an episode's start."""
    with torch.device(networks.device):
        features = torch.zeros(batch_size, networks.feature_size)
        counts = torch.zeros(batch_size, dtype=torch.int64)
        return PlannerState(
            plan=torch.zeros(batch_size, networks.config.horizon, networks.action_normalizer.block_size),
            arrival=counts,
            mode=counts,
            search_attempt_count=counts,
            refinement_count=counts,
            stall_count=counts,
            goal_settling_count=counts,
            goal_features=features,
            reference_error=torch.zeros(batch_size),
            features=features,
            latent=torch.zeros(batch_size, networks.dynamics.latent_size),
            subgoal=features,
        )
