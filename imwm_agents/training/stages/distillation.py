"""Distilling the keypoint encoder into the robust encoder."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models import Networks
from imwm_agents.models.encoders.robust import MIN_LOG_PROBABILITY, RobustEncoder, transform_points
from imwm_agents.models.layers import compute_rms_distance, disable_autocast
from imwm_agents.training.augmentation.pipeline import augment_images
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.image_logs import LOGGED_IMAGE_COUNT, render_panels
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

ERROR_SCALE = 0.05
FEATURE_WEIGHT = 0.4
TARGET_HEATMAP_STD = 0.07
KEYPOINT_WEIGHT = 1.5
HEATMAP_WEIGHT = 0.15
FINAL_GUIDANCE = 0.3  # the fraction of those two weights that remains at the stage's end
POSE_WEIGHT = 2
READOUT_SAMPLE_COUNT = 2**14
READOUT_REGULARIZATION = 1e-3


class DistillationStage(Stage):
    """From an augmented image, the student must output the features that the teacher computes from the original."""

    name = "distillation"
    reads_images = True

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        assert isinstance(networks.encoder, RobustEncoder) and networks.encoder_heads is not None
        is_untrained = not networks.encoder.offset_weight.any()
        if is_untrained and not (config.distillation_fraction and config.distillation_step_limit):
            raise ValueError(
                f"distillation_fraction and distillation_step_limit must be > 0 for a new robust encoder, got "
                f"{config.distillation_fraction} and {config.distillation_step_limit}. "
                "To train without it, pass model=ModelConfig(robust_encoder=False)."
            )
        self.config = config
        self.learning_rate = config.distillation_learning_rate
        self.heads = networks.encoder_heads
        self.student = networks.encoder
        self.trainable = self.student

    def _load_augmented_images(self, sampler: WindowSampler, frame_indices: Tensor) -> tuple[Tensor, Tensor]:
        images = self.student.resize_images(sampler.load_images(frame_indices))
        backgrounds = sampler.get_backgrounds(frame_indices)
        with disable_autocast(images):
            return augment_images(images, backgrounds, sampler.generator, self.config.disabled_augmentations)

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        frame_indices = sampler.sample_window_starts(self.config.distillation_batch_size, 0)
        planes, poses = self._load_augmented_images(sampler, frame_indices)
        detection = self.student.detect_keypoints(planes)
        # The features alone would be a weak signal for where to look, so the first keypoints also follow the teacher's.
        targets = sampler.keypoints[frame_indices]
        keypoint_count = targets.shape[1]
        with disable_autocast(planes):
            keypoints = transform_points(detection.keypoints[:, :keypoint_count], poses)
            distances = torch.cdist(targets, transform_points(self.student.cell_centers[None], poses))
            heatmaps = (-0.5 * (distances / TARGET_HEATMAP_STD).square()).clamp_min(MIN_LOG_PROBABILITY).softmax(dim=2)
        errors = compute_rms_distance(detection.features, sampler.features[frame_indices])
        losses = {
            "feature_error": errors.mean(),
            "keypoint_error": F.l1_loss(keypoints, targets),
            "heatmap": -(heatmaps * detection.log_heatmaps[:, :keypoint_count]).sum(dim=2).mean(),
            "pose_error": F.l1_loss(detection.poses, poses),
        }
        guidance = KEYPOINT_WEIGHT * losses["keypoint_error"] + HEATMAP_WEIGHT * losses["heatmap"]
        decay = 1 - (1 - FINAL_GUIDANCE) * progress
        # The logarithm keeps images in which an object is invisible from costing precision on all others.
        feature_loss = FEATURE_WEIGHT * (errors / ERROR_SCALE).log1p().mean()
        return {"loss": feature_loss + decay * guidance + POSE_WEIGHT * losses["pose_error"], **losses}

    def render_images(self, sampler: WindowSampler) -> dict[str, np.ndarray]:
        frame_indices = sampler.sample_window_starts(LOGGED_IMAGE_COUNT, 0)
        planes, _ = self._load_augmented_images(sampler, frame_indices)
        detection = self.student.detect_keypoints(planes)
        keypoints = detection.keypoints[:, : sampler.keypoints.shape[1]]
        backgrounds = sampler.get_backgrounds(frame_indices)
        reconstructions = self.heads.decode_image(transform_points(keypoints, detection.poses), backgrounds)
        return {
            "keypoints": render_panels((255 * planes).round().byte().permute(0, 2, 3, 1).contiguous(), keypoints),
            "reconstructions": render_panels(reconstructions),
        }

    @torch.no_grad()
    def finalize(self, training: WindowSampler, validation: WindowSampler) -> None:
        """Cache the student's features for the later stages, and fit the map by which they are decoded."""
        for sampler in (training, validation):
            sampler.cache_features(self.student)
        stride = 1 + len(training) // READOUT_SAMPLE_COUNT
        inputs = F.pad(training.features[::stride].cpu().double(), (0, 1), value=1)
        targets = training.keypoints[::stride].flatten(1).cpu().double()
        ridge = READOUT_REGULARIZATION * len(inputs) * torch.eye(inputs.shape[1])
        coefficients = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ targets)
        self.student.keypoint_readout.weight.copy_(coefficients[:-1].T)
        self.student.keypoint_readout.bias.copy_(coefficients[-1])
