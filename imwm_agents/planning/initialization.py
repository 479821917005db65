"""From images to the chunk at which the solver starts."""

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.history_features import build_history_features, get_history_size
from imwm_agents.models.layers import select_candidates, split_halves
from imwm_agents.planning.config import PlannerConfig
from imwm_agents.planning.cost import CostModel, compute_hybrid_cost, make_block_mask, pad_blocks
from imwm_agents.planning.state import Mode, PlannerState, PlanningBatch, Selection


class Initializer:
    """:param config: resolved by `resolve_config`."""

    def __init__(self, networks: Networks, config: PlannerConfig, cost_model: CostModel) -> None:
        assert config.recipe is not None
        self._networks = networks
        self._config = config
        self._recipe = config.recipe
        self._cost_model = cost_model
        self._history_size = get_history_size(networks.feature_size, networks.action_normalizer.block_size)

    def encode_observations(
        self, frames: Tensor, goals: Tensor, state: PlannerState, *inputs: Tensor, is_start: bool
    ) -> PlanningBatch:
        """Encode uint8 images, and derive from `state` what remains of the previous plan.

        :param inputs: see `Networks.encode_with_goals`.
        """
        networks = self._networks
        config = self._config
        horizon = networks.config.horizon
        remaining_count = torch.zeros_like(state.arrival)
        if config.replan_every_block and not is_start:
            remaining_count = torch.where(state.mode != int(Mode.SUBGOAL), state.arrival - 1, remaining_count)
        deadline = torch.where(remaining_count > 0, remaining_count, horizon)

        images = torch.cat([frames, goals])
        encoding = networks.encode_with_goals(images, inputs, deadline)
        features, goal_features = split_halves(encoding.features)
        latent, goal_latent = split_halves(encoding.latent)
        query, initial_chunk = self._compute_intuition_inputs(images, encoding.features, state)
        object_error = torch.zeros_like(features[:, 0])
        if config.object_first and networks.contact_model is not None:
            object_error = networks.contact_model.compute_object_error(goal_features - features)

        last_block = state.plan[:, 0 if config.replan_every_block else -1]
        last_action = previous_action = last_block[:, -networks.action_normalizer.action_size :]
        if config.cost_terms and networks.setpoints is not None:
            previous_action = inputs[-1]
        elif config.cost_terms:
            previous_action = networks.action_normalizer.denormalize(last_action + (torch.nan if is_start else 0))
        history_features = features.new_zeros(features.shape[0], self._history_size)
        has_history = config.use_history and not is_start
        if has_history:
            history_features = build_history_features(features - state.features, last_block)
        past_count = int(has_history and self._cost_model.reads_past_latents)

        shifted_plan = torch.cat([state.plan[:, 1:], state.plan[:, :1]], dim=1)
        goal_weights = networks.compute_goal_weights(inputs, features)
        current_error = networks.compute_goal_error(latent[:, None], goal_latent, goal_weights)[:, 0]
        return PlanningBatch(
            features=features,
            latent=latent,
            goal_features=goal_features,
            goal_latent=goal_latent,
            goal_weights=goal_weights,
            history_features=history_features,
            past_latents=state.latent[:, None][:, :past_count],
            past_blocks=state.plan[:, :past_count],
            query=query,
            initial_chunk=initial_chunk,
            previous_plan=torch.where(make_block_mask(remaining_count, horizon)[:, 0], shifted_plan, initial_chunk),
            last_action=last_action,
            previous_action=previous_action,
            deadline=deadline,
            is_in_progress=remaining_count > 0,
            was_holding=state.mode == int(Mode.HOLD),
            current_error=current_error,
            object_error=object_error,
            goal_distance=networks.subgoal_model.distance(features, goal_features)
            if config.subgoals
            else current_error,
        )

    def select_initial_chunk(self, selection: Selection, batch: PlanningBatch, *, block_count: int) -> Selection:
        """Keep the previous plan if it is within the tolerance. Otherwise take the lowest-cost of it and the proposals.

        :param block_count: the largest of `selection.arrival`.
        """
        networks = self._networks
        config = self._config
        candidates = batch.previous_plan[:, None]
        if config.num_proposals:
            proposals = networks.proposal(
                batch.features, batch.history_features, batch.goal_features, selection.arrival
            )
            candidates = torch.cat([candidates, proposals[:, : config.num_proposals]], dim=1)
        candidates = candidates[:, :, :block_count]
        if config.clip_candidates:
            candidates = networks.action_normalizer.clip_blocks(candidates)
        terms = self._cost_model.compute_terms(batch, candidates, selection.arrival)
        best_indices = compute_hybrid_cost(terms, self._recipe, config.z_scored_cost).argmin(dim=1)
        is_kept = batch.is_in_progress & (terms.error[:, 0] <= config.tolerance**2)
        best_indices = torch.where(is_kept, 0, best_indices)
        plan = pad_blocks(select_candidates(candidates, best_indices), batch)
        return selection._replace(plan=plan, error=select_candidates(terms.error, best_indices))

    def _compute_intuition_inputs(self, images: Tensor, features: Tensor, state: PlannerState) -> tuple[Tensor, Tensor]:
        """The query and the initial chunk (the paper's equation 1), from frames followed by goals."""
        intuition = self._networks.intuition
        query = features.new_zeros(state.plan.shape[0], 1)
        initial_chunk = torch.zeros_like(state.plan)
        if self._recipe.intuition_weight or self._recipe.retrieval:
            if intuition.encoder is not None and not self._config.shared_encoder:
                features = intuition.encoder(images)
            start, goal = split_halves(features)
            query = intuition.compute_query(start, goal)
            if self._recipe.retrieval:
                initial_chunk = self._networks.retrieve_chunks(start, goal)
        return query, initial_chunk
