"""Training the compact dynamics on cached features."""

import warnings
from pathlib import Path

import torch
from torch import Tensor

from imwm_agents.models.compact import CompactDynamics
from imwm_agents.models.layers import compute_rms_distance
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

HISTORY_PROBABILITY = 0.5
OVERFITTING_BATCH_COUNT = 8
MAX_ERROR_RATIO = 1.5  # of the held-out error to the training error
MIN_ERROR_GAP = 0.05
MAX_STOPPED_ERROR = 0.5


class PredictorStage(Stage):
    """Minimizes the feature error along rollouts of `horizon` blocks."""

    name = "predictor"

    def __init__(self, dynamics: CompactDynamics, horizon: int, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.predictor_learning_rate
        self.dynamics = dynamics
        self.horizon = horizon
        self.trainable = dynamics.predictor

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        starts = sampler.sample_window_starts(self.config.predictor_batch_size, self.horizon)
        features = sampler.features[starts]
        history_features = sampler.sample_history_features(starts, HISTORY_PROBABILITY)
        predictions = []
        for block in sampler.get_action_chunks(starts, self.horizon).unbind(dim=1):
            features, history_features, drift = self.dynamics.predict_step(features, history_features, block)
            predictions.append((features, history_features, drift))
        trajectories = [torch.stack(values) for values in zip(*predictions, strict=True)]  # each (H, B, ...)
        targets = sampler.features[starts + torch.arange(1, self.horizon + 1, device=starts.device)[:, None]]
        errors = compute_rms_distance(trajectories[0], targets).mean(dim=1)
        block_index = sampler.sample_integers(1, self.horizon)
        drift_error = self._compute_drift_error(*(values.index_select(0, block_index)[0] for values in trajectories))
        return {
            "loss": errors.mean() + self.config.drift_weight * drift_error,
            "first_error": errors[0],
            "final_error": errors[-1],
            "final_error_if_still": compute_rms_distance(sampler.features[starts], targets[-1]).mean(),
            "drift_error": drift_error,
        }

    def warn_if_overfitted(self, training: WindowSampler, validation: WindowSampler, has_stopped_early: bool) -> None:
        """Early stopping hides the gap between the errors, but not that the episodes are too few."""
        training_error, held_out_error = map(self._compute_relative_error, (training, validation))
        has_gap = held_out_error > MAX_ERROR_RATIO * training_error + MIN_ERROR_GAP
        if has_gap or (has_stopped_early and held_out_error > MAX_STOPPED_ERROR):
            warnings.warn(
                f"The predictor has overfitted: after {self.horizon} blocks its error is {held_out_error:.0%} of the "
                f"actual change on held-out episodes, and {training_error:.0%} on training episodes. The agent will "
                "plan less accurately than it could. Record more episodes.",
                skip_file_prefixes=(str(Path(__file__).parents[2]),),
            )

    @torch.no_grad()
    def _compute_relative_error(self, sampler: WindowSampler) -> float:
        """Relative to assuming no change, since a few held-out episodes may move more than the others."""
        batches = [self.compute_losses(sampler, torch.ones(())) for _ in range(OVERFITTING_BATCH_COUNT)]
        return float(
            sum(batch["final_error"] for batch in batches) / sum(batch["final_error_if_still"] for batch in batches)
        )

    def _compute_drift_error(self, features: Tensor, history_features: Tensor, drift: Tensor) -> Tensor:
        """The target is the prediction for one more block of mean actions, with history minus without."""
        with torch.no_grad():
            mean_blocks = features.new_zeros(2 * len(features), self.dynamics.block_size)
            histories = torch.cat([history_features, torch.zeros_like(history_features)])
            next_features, _, _ = self.dynamics.predict_step(features.repeat(2, 1), histories, mean_blocks)
            with_history, without_history = next_features.chunk(2)
        return compute_rms_distance(drift, with_history - without_history).mean()
