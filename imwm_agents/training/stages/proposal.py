"""Training the action proposal on cached features."""

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.layers import compute_cumulative_actions, compute_rms_distance
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.losses import compute_winner_takes_all, select_winners
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

HISTORY_PROBABILITY = 0.6


class ProposalStage(Stage):
    """Each window trains the alternative whose cumulative actions are nearest to its own."""

    name = "proposal"

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.proposal_learning_rate
        self.horizon = networks.config.horizon
        self.action_size = networks.action_normalizer.action_size
        self.trainable = networks.proposal

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        starts = sampler.sample_window_starts(self.config.proposal_batch_size, self.horizon)
        # The full horizon is twice as probable, because it determines the route.
        block_counts = (sampler.sample_integers(len(starts), self.horizon + 1) + 1).clamp_max(self.horizon)
        history_features = sampler.sample_history_features(starts, HISTORY_PROBABILITY)
        goals = sampler.features[starts + block_counts]
        chunks = self.trainable(sampler.features[starts], history_features, goals, block_counts)
        targets = sampler.get_action_chunks(starts, self.horizon)

        is_before_goal = torch.arange(self.horizon, device=starts.device) < block_counts[:, None]
        block_weights = is_before_goal / block_counts[:, None]
        element_weights = block_weights.repeat_interleave(self.action_size, dim=1)
        paths = compute_cumulative_actions(chunks, self.action_size)
        target_paths = compute_cumulative_actions(targets, self.action_size)
        squared_errors = (paths - target_paths[:, None]).square()
        path_errors = ((squared_errors * element_weights[:, None]).mean(dim=2) * self.horizon + 1e-5).sqrt()
        path_loss, winner_indices = compute_winner_takes_all(path_errors, self.config.relaxation_weight)
        block_errors = compute_rms_distance(select_winners(chunks, winner_indices), targets)
        step_error = (block_errors * block_weights).sum(dim=1).mean()
        return {"loss": path_loss + step_error, "path_error": path_errors.amin(dim=1).mean(), "step_error": step_error}
