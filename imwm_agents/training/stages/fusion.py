"""Training the predictive encoders through the goal completion, and joining all inputs' codes into features."""

import numpy as np
import torch
from torch import Tensor, nn

from imwm_agents.models import Networks
from imwm_agents.models.encoders.predictive import PredictiveEncoder
from imwm_agents.models.encoders.robust import convert_to_planes
from imwm_agents.models.layers import compute_cumulative_actions, disable_autocast
from imwm_agents.models.networks import get_state_size
from imwm_agents.training.augmentation.pipeline import augment_pairs
from imwm_agents.training.config import SMALL_DATASET_EPISODE_COUNT, TrainingConfig
from imwm_agents.training.image_logs import LOGGED_IMAGE_COUNT, render_panels
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.completion import FEATURE_WEIGHT, CompletionStage, compute_huber_loss
from imwm_agents.training.stages.encoder import WHITENING_SAMPLE_COUNT, fit_whitening

STATE_WEIGHT = 0.5
PATH_WEIGHT = 0.5
SETPOINT_PATH_WEIGHT = 0.03  # the setpoint has its own loss, which a larger weight would raise


class FusionStage(CompletionStage):
    """From images, predict the goal's state and the actions that lead to it. The encoders learn what both need."""

    name = "fusion"
    reads_images = True
    no_goal_probability = 0.15  # the present alone must then show what the demonstrator will approach

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        super().__init__(networks, config)
        self.cameras = {
            key: encoder for key, encoder in self.encoders.items() if isinstance(encoder, PredictiveEncoder)
        }
        self.trainable = nn.ModuleList([self.fusion.completion, *self.cameras.values()])

    def prepare_data(self, training: WindowSampler, validation: WindowSampler) -> None:
        """With few episodes, the cameras' codes must also predict the present state, which reduces overfitting."""
        super().prepare_data(training, validation)
        state_size = get_state_size(self.networks.input_shapes)
        self._state_head = None
        if self.cameras and state_size and training.recorded_episode_count < SMALL_DATASET_EPISODE_COUNT:
            code_size = sum(encoder.output_size for encoder in self.cameras.values())
            self._state_head = nn.utils.skip_init(nn.Linear, code_size, state_size, bias=False, device=training.device)
            nn.init.zeros_(self._state_head.weight)
            self.trainable.add_module("state_head", self._state_head)

    def compute_input_losses(
        self, sampler: WindowSampler, starts: Tensor, codes: Tensor, code_errors: Tensor, paths: Tensor
    ) -> dict[str, Tensor]:
        """The cameras' codes are no targets here, since they are still changing."""
        networks = self.networks
        horizon = networks.config.horizon
        chunks = sampler.get_action_chunks(starts, horizon)
        target_paths = compute_cumulative_actions(chunks, networks.action_normalizer.action_size) / horizon**0.5
        path_error = compute_huber_loss(paths - target_paths, beta=0.3)
        loss = (PATH_WEIGHT if networks.setpoints is None else SETPOINT_PATH_WEIGHT) * path_error
        for key, errors in zip(self.encoders, code_errors.split(self.fusion.code_sizes, dim=1), strict=True):
            if key in sampler.vectors:
                loss = loss + FEATURE_WEIGHT * compute_huber_loss(errors)
        if self._state_head is not None:
            loss = loss + STATE_WEIGHT * self._compute_state_error(sampler, codes)
        return {"loss": loss, "path_error": path_error}

    def _compute_state_error(self, sampler: WindowSampler, codes: Tensor) -> Tensor:
        assert self._state_head is not None
        parts = dict(zip(self.encoders, codes.split(self.fusion.code_sizes, dim=1), strict=True))
        estimates = self._state_head(torch.cat([parts[key] for key in self.cameras], dim=1))
        return compute_huber_loss(estimates - torch.cat([parts[key] for key in sampler.vectors], dim=1))

    def encode_pairs(self, sampler: WindowSampler, frame_indices: Tensor) -> Tensor:
        codes = []
        for key, encoder in self.encoders.items():
            if key in sampler.vectors:
                codes.append(encoder(sampler.vectors[key][frame_indices]))
            elif key not in self.cameras:  # the earlier stages have trained this encoder, and cached its output
                codes.append(sampler.features[frame_indices])
            elif torch.is_grad_enabled():
                frames, goals = encoder.resize_images(sampler.load_images(frame_indices, key)).chunk(2)
                disabled = self.config.disabled_augmentations
                with disable_autocast(frames):
                    planes = augment_pairs(frames, goals, sampler.generator, self.regularization, disabled)
                codes.append(encoder.encode_planes(planes))
            else:
                codes.append(encoder(sampler.load_images(frame_indices, key)))
        return torch.cat(codes, dim=1)

    def render_images(self, sampler: WindowSampler) -> dict[str, np.ndarray]:
        frame_indices = sampler.sample_window_starts(LOGGED_IMAGE_COUNT, 0)
        panels = {}
        for key, encoder in self.cameras.items():
            images = encoder.resize_images(sampler.load_images(frame_indices, key))
            panels[f"keypoints_{key}"] = render_panels(images, encoder.detect_keypoints(convert_to_planes(images))[0])
        return panels

    @torch.no_grad()
    def finalize(self, training: WindowSampler, validation: WindowSampler) -> None:
        """Whiten the trained cameras' codes, and cache every frame's codes and features."""
        fusion = self.fusion
        for sampler in (training, validation):
            sampler.codes = torch.cat([self._encode_frames(sampler, key) for key in self.encoders], dim=1)
        starts = training.get_window_starts(1)
        starts = starts[:: 1 + len(starts) // WHITENING_SAMPLE_COUNT]
        means = [torch.zeros(size) for size in fusion.part_sizes]
        matrices = [torch.eye(size) for size in fusion.part_sizes]
        for index, key in enumerate(self.encoders):
            if key in self.cameras:
                codes = training.codes.split(fusion.code_sizes, dim=1)[index]
                means[index] = codes.mean(dim=0).cpu()
                matrices[index] = fit_whitening(codes[starts].cpu().double(), codes[starts + 1].cpu().double()).float()
        fusion.mean.copy_(torch.cat(means))
        fusion.whitening.copy_(torch.block_diag(*matrices))
        setpoint_model = self.networks.setpoints
        for sampler in (training, validation):
            setpoint_codes = [setpoint_model.encoder(sampler.setpoints)] if setpoint_model else []
            sampler.features = fusion.compute_features(torch.cat([sampler.codes, *setpoint_codes], dim=1))
        fusion.feature_variances.copy_(fusion.part_masks @ training.features.var(dim=0))

    def _encode_frames(self, sampler: WindowSampler, key: str) -> Tensor:
        encoder = self.encoders[key]
        if key in sampler.vectors:
            return encoder(sampler.vectors[key])
        if key in self.cameras:
            return sampler.transform_images(encoder, (encoder.output_size,), key=key)
        return sampler.features
