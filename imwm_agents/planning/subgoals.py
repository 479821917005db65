"""The switch between the search and the subgoal policy, which leads to goals beyond the horizon."""

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.layers import select_candidates
from imwm_agents.planning.arrival import is_near_goal
from imwm_agents.planning.cost import CostModel, pad_blocks
from imwm_agents.planning.progress import OBJECT_TOLERANCE, get_search_allowance, has_used_allowance, is_stalled
from imwm_agents.planning.state import Mode, PlannerState, PlanningBatch

FIRST_PLAN_ERROR_THRESHOLD = 0.12  # root mean square
HANDOVER_PERIOD = 4  # blocks of a stalled subgoal policy between two attempts of the search
AVERAGING_TEMPERATURE = 2  # blocks of predicted distance


class SubgoalSwitch:
    """The subgoal policy seldom takes the shortest trajectory, so the search has priority at an episode's start."""

    def __init__(self, networks: Networks, cost_model: CostModel, object_first: bool) -> None:
        self._networks = networks
        self._cost_model = cost_model
        self._contact_model = networks.contact_model if object_first else None
        self._is_pushing = object_first and networks.can_correct
        self._is_grasping = object_first and not networks.can_correct
        self._median_distance, self._max_distance = networks.subgoal_model.distance_thresholds.tolist()

    def select_at_start(self, batch: PlanningBatch, error: Tensor) -> Tensor:
        """A mask of the far goals that the first plan misses."""
        is_far = batch.goal_distance > self._max_distance  # beyond 99% of the demonstrations' plans
        if self._is_grasping:  # a plan that misses may close the gripper on nothing, which no demonstration undoes
            is_far = is_far | (batch.object_error > OBJECT_TOLERANCE)
        return (error > FIRST_PLAN_ERROR_THRESHOLD**2) & is_far

    def select_later(self, batch: PlanningBatch, state: PlannerState) -> Tensor:
        """A mask of the distant goals for which no plan is in progress and the search's allowance is used up."""
        is_following = state.mode == Mode.SUBGOAL
        is_distant = has_used_allowance(state) & (batch.goal_distance > self._median_distance)
        is_selected = ((state.arrival <= 1) | is_following) & ~is_near_goal(batch)
        if self._contact_model is None:
            return is_distant & is_selected
        # In a stall, the subgoal policy replaces a hold or a recovery, and is itself replaced by the search. A pick and
        # place is not interrupted, since its object rests for long.
        is_misplaced = batch.object_error > OBJECT_TOLERANCE
        is_replaceable = (state.arrival <= 1) | is_following | (state.mode == Mode.RECOVERY)
        is_handover = is_following & (state.stall_count % HANDOVER_PERIOD == 0) & (~is_misplaced | self._is_pushing)
        is_selected_in_stall = (is_selected | (is_replaceable & is_misplaced)) & ~is_handover
        return is_distant & torch.where(is_stalled(state), is_selected_in_stall, is_selected)

    def apply_subgoal_policy(self, state: PlannerState, batch: PlanningBatch) -> PlannerState:
        """Replace the plan by the policy's chunk that ends nearest to the goal, or in a pick and place by a mean."""
        networks = self._networks
        subgoal_model = networks.subgoal_model
        goal = batch.goal_features
        if self._contact_model is not None:
            # A goal photograph may show the end effector anywhere, but the policy knows only the demonstrations' poses.
            familiar_goal, novelty = self._contact_model.find_familiar_goal(goal)
            goal = torch.where((novelty > self._contact_model.novelty_threshold)[:, None], familiar_goal, goal)
        chunks, end_features = subgoal_model(batch.features, batch.history_features, goal)
        chunks = networks.action_normalizer.clip_blocks(chunks)
        if networks.compact_dynamics is not None:  # more accurate than the policy; no other model predicts features
            end_features = self._cost_model.predict_latents(batch, chunks)[-1][..., : networks.feature_size]
        distances = subgoal_model.distance(end_features, goal[:, None].expand_as(end_features))
        penalties = self._compute_penalties(batch, chunks, state.arrival)
        costs = distances + penalties
        best_indices = costs.argmin(dim=1)
        chunk = select_candidates(chunks, best_indices)
        if self._is_grasping:
            # Each chunk is imprecise, and one missed grasp can lose the episode. Other tasks are faster with the best.
            weights = (-costs / AVERAGING_TEMPERATURE).softmax(dim=1)
            mean_chunks = (weights[:, :, None, None] * chunks).sum(dim=1, keepdim=True)
            mean_penalties = self._compute_penalties(batch, mean_chunks, state.arrival)
            is_allowed = mean_penalties[:, 0] <= select_candidates(penalties, best_indices)
            chunk = torch.where(is_allowed[:, None, None], mean_chunks[:, 0], chunk)
        return state._replace(
            plan=pad_blocks(chunk, batch),
            arrival=torch.full_like(state.arrival, subgoal_model.block_count),
            mode=torch.full_like(state.mode, int(Mode.SUBGOAL)),
            search_attempt_count=torch.full_like(state.search_attempt_count, get_search_allowance(state)),
            subgoal=select_candidates(end_features, best_indices),
        )

    def _compute_penalties(self, batch: PlanningBatch, chunks: Tensor, arrival: Tensor) -> Tensor:
        """The user's cost terms (B, S)."""
        if not self._cost_model.has_user_terms:
            return torch.zeros_like(chunks[:, :, 0, 0])
        return self._cost_model.compute_terms(batch, chunks, arrival).penalty
