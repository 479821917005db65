"""Training the completion of goals that lack some inputs, and measuring the error of each part of the features."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models import Networks
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

FAR_GOAL_PROBABILITY = 0.1
# Up to this many episodes get the full regularization, which falls with the square root of a larger number.
FULL_REGULARIZATION_EPISODE_COUNT = 30
VECTOR_NOISE_STD = 0.5
CAMERA_NOISE_STD = 0.1
FEATURE_WEIGHT = 0.5
SETPOINT_ERROR_FLOOR = 0.1  # smaller squared errors have a quadratic loss, whose minimum is the mean
ERROR_WINDOW_COUNT = 4096


class CompletionStage(Stage):
    """From the present and a random subset of a goal's inputs, predict the others. It reads cached codes."""

    name = "completion"
    no_goal_probability = 0.0
    """Of hiding the first camera's goal too."""

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        assert networks.fusion is not None
        self.config = config
        self.learning_rate = getattr(config, f"{self.name}_learning_rate")
        self.batch_size = getattr(config, f"{self.name}_batch_size")
        self.networks = networks
        self.fusion = networks.fusion
        self.encoders = networks.get_encoders()
        self.trainable = self.fusion.completion

    def prepare_data(self, training: WindowSampler, validation: WindowSampler) -> None:
        self.regularization = min(1, (FULL_REGULARIZATION_EPISODE_COUNT / training.recorded_episode_count) ** 0.5)
        stds = [VECTOR_NOISE_STD if key in training.vectors else CAMERA_NOISE_STD for key in self.encoders]
        noise_stds = self.regularization * np.repeat(stds * 2, self.fusion.code_sizes * 2)
        self._noise_stds = torch.tensor(noise_stds, dtype=torch.float32, device=training.device)

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        horizon = self.networks.config.horizon
        starts = sampler.sample_window_starts(self.batch_size, horizon)
        block_counts = (sampler.sample_integers(len(starts), 2 * horizon) + 1).clamp_max(horizon)
        is_far = (block_counts == horizon) & (sampler.sample_uniform(len(starts)) < FAR_GOAL_PROBABILITY)
        ends = torch.where(is_far, sampler.sample_future_indices(starts + horizon), starts + block_counts)
        codes, goal_codes = self.encode_pairs(sampler, torch.cat([starts, ends])).chunk(2)
        goal_mask = self._sample_goal_mask(sampler, len(starts))
        noise = None
        if torch.is_grad_enabled():  # not on validation batches
            noise = self._noise_stds * sampler.sample_normal(len(starts), len(self._noise_stds))
        completed, offsets, paths = self.fusion.complete_goal(codes, goal_codes, goal_mask, block_counts, noise)

        losses = self.compute_input_losses(sampler, starts, codes, completed - goal_codes.detach(), paths)
        if self.networks.setpoints is not None:
            losses["setpoint_error"] = self._compute_setpoint_error(sampler, starts, ends, goal_mask, offsets)
            losses["loss"] = losses["loss"] + losses["setpoint_error"]
        return losses

    def encode_pairs(self, sampler: WindowSampler, frame_indices: Tensor) -> Tensor:
        """The codes (2 x B, codes) of B frames, followed by those of their goals."""
        return sampler.codes[frame_indices]

    def compute_input_losses(
        self, sampler: WindowSampler, starts: Tensor, codes: Tensor, code_errors: Tensor, paths: Tensor
    ) -> dict[str, Tensor]:
        """The losses besides the setpoint's."""
        part_errors = self._convert_errors(code_errors).split(self.fusion.code_sizes, dim=1)
        return {"loss": FEATURE_WEIGHT * torch.stack(list(map(compute_huber_loss, part_errors))).sum()}

    def _convert_errors(self, code_errors: Tensor) -> Tensor:
        """Errors of the codes to errors of the features."""
        code_size = code_errors.shape[1]
        return code_errors @ self.fusion.whitening[:code_size, :code_size]

    def _sample_goal_mask(self, sampler: WindowSampler, count: int) -> Tensor:
        """Further goals are all known in a third of the rows, and all absent in another, however many there are."""
        probabilities = 3 * sampler.sample_uniform(count, 1) - 1
        is_known = F.pad(sampler.sample_uniform(count, len(self.encoders) - 1) < probabilities, (1, 0), value=True)
        return (is_known & (sampler.sample_uniform(count, 1) >= self.no_goal_probability)).float()

    def _compute_setpoint_error(
        self, sampler: WindowSampler, starts: Tensor, ends: Tensor, goal_mask: Tensor, offsets: Tensor
    ) -> Tensor:
        model = self.networks.setpoints
        assert model is not None
        states = [
            sampler.vectors[key][torch.where(goal_mask[:, index] > 0, ends, starts)]
            for index, key in enumerate(self.encoders)
            if key in sampler.vectors
        ]
        completed = model.encoder(model.estimate_setpoints(torch.cat(states, dim=1))) + offsets
        squared_errors = (completed - model.encoder(sampler.setpoints[ends])).square().sum(dim=1)
        varying_count = (model.encoder.scale > 0).sum().clamp_min(1)
        return (squared_errors / varying_count + SETPOINT_ERROR_FLOOR).sqrt().mean() - SETPOINT_ERROR_FLOOR**0.5

    @torch.no_grad()
    def finalize(self, training: WindowSampler, validation: WindowSampler) -> None:
        """Store each part's error from the first camera's goal alone."""
        fusion = self.fusion
        horizon = self.networks.config.horizon
        starts = _select_error_windows(validation, horizon)
        codes, goal_codes = validation.codes[starts], validation.codes[starts + horizon]
        goal_mask = F.pad(codes.new_ones(len(starts), 1), (0, len(self.encoders) - 1))
        completed, _, _ = fusion.complete_goal(codes, goal_codes, goal_mask, torch.full_like(starts, horizon))
        # A goal's setpoint is always completed. Its error stays zero, since nothing else determines the last action.
        errors = F.pad(self._convert_errors(completed - goal_codes), (0, fusion.setpoint_size))
        fusion.completion_errors.copy_(fusion.average_by_part(errors.square()))


def compute_huber_loss(errors: Tensor, beta: float = 1) -> Tensor:
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=beta)


def _select_error_windows(sampler: WindowSampler, horizon: int) -> Tensor:
    """Evenly spaced starts, so that a resumed run measures the same errors."""
    starts = sampler.get_window_starts(horizon)
    return starts[:: 1 + len(starts) // ERROR_WINDOW_COUNT]


@torch.no_grad()
def fit_prediction_errors(networks: Networks, sampler: WindowSampler) -> None:
    """Store each part's error after a full plan from a single frame, from which its weight in the cost follows."""
    dynamics = networks.compact_dynamics
    assert networks.fusion is not None and dynamics is not None
    horizon = networks.config.horizon
    starts = _select_error_windows(sampler, horizon)
    features = sampler.features[starts]
    history_features = features.new_zeros(len(starts), dynamics.history_size)
    latents = dynamics.rollout_trajectory(
        features, history_features, sampler.get_action_chunks(starts, horizon)[:, None]
    )
    errors = latents[-1][:, 0, : dynamics.feature_size] - sampler.features[starts + horizon]
    networks.fusion.prediction_errors.copy_(networks.fusion.average_by_part(errors.square()))
