"""Training the keypoint encoder, and whitening its features."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models import Networks
from imwm_agents.models.encoders.heads import downsample_images
from imwm_agents.models.encoders.keypoint import compute_foreground
from imwm_agents.models.layers import compute_rms_distance, disable_autocast
from imwm_agents.training.backgrounds import (
    MAX_VARYING_FRACTION,
    compute_dominant_colors,
    compute_varying_fraction,
    estimate_episode_backgrounds,
    estimate_shared_background,
)
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.image_logs import LOGGED_IMAGE_COUNT, render_panels
from imwm_agents.training.sampler import ENCODING_BATCH_SIZE, WindowSampler
from imwm_agents.training.slow_features import fit_slow_features, is_fast_moving
from imwm_agents.training.stages.base import Stage

ENERGY_FRAME_COUNT = 1024
FADE_START = 0.05
FADE_DURATION = 0.3
GAIN_PRIOR_WEIGHT = 5
KEYPOINT_NOISE_STD = 0.01  # keeps the decoder from relying on offsets that the encoder cannot measure
TARGET_HEATMAP_VARIANCE = 0.01  # a heatmap on a single cell neither interpolates nor has a gradient
MAX_ROTATION = 0.3
MAX_SHIFT = 0.1
RAMP_START = 0.15
RAMP_DURATION = 0.25
WHITENING_SAMPLE_COUNT = 2**15
MAX_VARIANCE = 50  # of a whitened direction, in units of its variance over one block
VARIANCE_REGULARIZATION = 0.01  # changes with less than this fraction of the largest variance are not amplified


class EncoderStage(Stage):
    """Reconstruction from keypoints, with dynamics and equivariance losses that keep each keypoint on its object."""

    name = "encoder"
    reads_images = True

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.encoder_learning_rate
        self.encoder = networks.keypoint_encoder
        assert networks.encoder_heads is not None
        self.heads = networks.encoder_heads
        self.trainable = nn.ModuleList([self.encoder, self.heads])
        self._is_teacher = networks.teacher is not None
        # An encoder that plans has only the shared background, so it must also train on that.
        self._can_ignore_scene = self._is_teacher and "background" not in config.disabled_augmentations
        self._has_varying_scene = False

    def prepare_data(self, training: WindowSampler, validation: WindowSampler) -> None:
        self._background = estimate_shared_background(training, self.encoder)
        self._has_varying_scene = (
            self._can_ignore_scene and compute_varying_fraction(training, self.encoder) > MAX_VARYING_FRACTION
        )
        for sampler in (training, validation):
            sampler.backgrounds = self._background[None]
            if self._has_varying_scene:
                sampler.backgrounds = estimate_episode_backgrounds(sampler, self.encoder)

    def setup(self, training: WindowSampler) -> None:
        self.encoder.background.copy_(self._background)
        energies = [
            self._load_foreground(training, indices).square().mean()
            for indices in training.sample_window_starts(ENERGY_FRAME_COUNT, 0).split(ENCODING_BATCH_SIZE)
        ]
        self._foreground_energy = torch.stack(energies).mean()
        if not self._foreground_energy:
            raise ValueError("demos must have frames that differ, got the same image in every sampled frame.")

    def _load_foreground(self, sampler: WindowSampler, frame_indices: Tensor) -> Tensor:
        images = self.encoder.resize_images(sampler.load_images(frame_indices))
        return F.avg_pool2d(compute_foreground(images, sampler.get_backgrounds(frame_indices)), 2)

    def _compute_inputs(
        self, images: Tensor, backgrounds: Tensor | None = None, progress: Tensor | None = None
    ) -> Tensor:
        """The encoder's input for uint8 images.

        An episode's own background reveals moving objects at once, but hides resting ones. It therefore fades into the
        image's dominant color as `progress` rises, and the finished encoder reads each image alone.
        """
        if not self._has_varying_scene:
            return self.encoder.subtract_background(images)
        images = self.encoder.resize_images(images)
        subtracted = compute_dominant_colors(images).float()
        if backgrounds is not None and progress is not None:
            subtracted = backgrounds.float().lerp(subtracted, ((progress - FADE_START) / FADE_DURATION).clamp(0, 1))
        return compute_foreground(images, subtracted)

    def _detect_keypoints(self, images: Tensor) -> Tensor:
        return self.encoder.detect_keypoints(self._compute_inputs(images))[0]

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        starts = sampler.sample_window_starts(self.config.encoder_batch_size, 1)
        frame_indices = torch.cat([starts, starts + 1])
        images = self.encoder.resize_images(sampler.load_images(frame_indices))
        backgrounds = sampler.get_backgrounds(frame_indices)
        inputs = self._compute_inputs(images, backgrounds, progress)
        keypoints, heatmaps = self.encoder.detect_keypoints(inputs)
        variances = self.encoder.compute_heatmap_variance(keypoints, heatmaps)
        keypoints, next_keypoints = keypoints.chunk(2)
        noisy_keypoints = keypoints + KEYPOINT_NOISE_STD * sampler.sample_normal(*keypoints.shape)
        reconstruction_error = self._compute_reconstruction_error(
            noisy_keypoints, images[: len(starts)], backgrounds[: len(starts)]
        )

        positions = 4 * keypoints.flatten(1)
        changes = 4 * (next_keypoints - keypoints)
        blocks = sampler.blocks[starts]
        # Errors are relative to each keypoint's motion. Otherwise a constant keypoint would minimize them.
        motion = 2.5 * (changes.square().mean(dim=(0, 2), keepdim=True) + 1e-4).sqrt()
        predicted_changes = self.heads.forward_dynamics(positions, blocks).view_as(changes)
        losses = {
            "reconstruction": reconstruction_error / self._foreground_energy,
            "inverse": F.mse_loss(self.heads.inverse_dynamics(positions, 3 * changes.flatten(1)), blocks),
            "spread": (variances + TARGET_HEATMAP_VARIANCE**2 / (variances + 1e-4)).mean(),
            "prediction": F.smooth_l1_loss(predicted_changes / motion, changes / motion, beta=0.3),
            "equivariance": self._compute_equivariance_error(inputs[: len(starts) : 2], keypoints[::2], sampler),
        }
        # Keypoints that ignore the image minimize the last three, so those ramp up after objects have been found.
        ramp = ((progress - RAMP_START) / RAMP_DURATION).clamp(0, 1)
        loss = (
            losses["reconstruction"]
            + self.config.inverse_dynamics_weight * losses["inverse"]
            + self.config.heatmap_variance_weight * (0.2 + 0.8 * ramp) * losses["spread"]
            + self.config.forward_dynamics_weight * ramp * losses["prediction"]
            + self.config.equivariance_weight * ramp * losses["equivariance"]
        )
        return {"loss": loss, **losses}

    def _compute_reconstruction_error(self, keypoints: Tensor, images: Tensor, backgrounds: Tensor) -> Tensor:
        opacity, colors = self.heads.decode_objects(keypoints)
        objects = opacity * colors
        targets = downsample_images(images) - (1 - opacity) * downsample_images(backgrounds)
        if self._has_varying_scene:  # fit each image's lighting, or keypoints would be spent on encoding it
            with torch.no_grad():
                covariances = (objects * targets).sum(dim=(2, 3), keepdim=True) + GAIN_PRIOR_WEIGHT
                gains = covariances / (objects.square().sum(dim=(2, 3), keepdim=True) + GAIN_PRIOR_WEIGHT)
            objects = objects * gains.clamp(0.5, 1.5)
        return F.mse_loss(objects, targets)

    def _compute_equivariance_error(self, foreground: Tensor, keypoints: Tensor, sampler: WindowSampler) -> Tensor:
        """The distance by which the keypoints fail to follow a small rotation and shift of the image."""
        noise = 2 * sampler.sample_uniform(3, len(keypoints)) - 1
        cos = (MAX_ROTATION * noise[0]).cos()
        sin = (MAX_ROTATION * noise[0]).sin()
        shift = MAX_SHIFT * noise[1:]
        transforms = torch.stack([cos, -sin, shift[0], sin, cos, shift[1]], dim=1).view(-1, 2, 3)
        with disable_autocast(keypoints):
            grid = F.affine_grid(transforms, list(foreground.shape), align_corners=False)
            warped = F.grid_sample(foreground, grid, align_corners=False).contiguous(memory_format=torch.channels_last)
        warped_keypoints, _ = self.encoder.detect_keypoints(warped)
        with disable_autocast(keypoints):
            restored_keypoints = F.pad(warped_keypoints.flip(-1), (0, 1), value=1.0) @ transforms.mT
            return compute_rms_distance(restored_keypoints, keypoints.flip(-1)).mean()

    def render_images(self, sampler: WindowSampler) -> dict[str, np.ndarray]:
        frame_indices = sampler.sample_window_starts(LOGGED_IMAGE_COUNT, 0)
        images = self.encoder.resize_images(sampler.load_images(frame_indices))
        keypoints = self._detect_keypoints(images)
        reconstructions = self.heads.decode_image(keypoints, sampler.get_backgrounds(frame_indices))
        return {"keypoints": render_panels(images, keypoints), "reconstructions": render_panels(reconstructions)}

    @torch.no_grad()
    def finalize(self, training: WindowSampler, validation: WindowSampler) -> None:
        """Set the encoder's linear map from keypoints to features, and cache every frame's keypoints and features."""
        encoder = self.encoder
        for sampler in (training, validation):
            sampler.keypoints = sampler.transform_images(self._detect_keypoints, (encoder.output_size // 2, 2))
        starts = training.get_window_starts(1)
        starts = starts[:: 1 + len(starts) // WHITENING_SAMPLE_COUNT]
        keypoints = training.keypoints[starts].flatten(1).cpu().double()
        next_keypoints = training.keypoints[starts + 1].flatten(1).cpu().double()
        encoder.mean.copy_(keypoints.mean(dim=0))
        encoder.whitening.copy_(fit_whitening(keypoints, next_keypoints))
        for sampler in (training, validation):
            sampler.features = encoder.compute_features(sampler.keypoints)
        if self._is_teacher and is_fast_moving(keypoints, next_keypoints):  # only the student can compute this map
            compute_slow_features = fit_slow_features(training.features[starts], training.features[starts + 1])
            for sampler in (training, validation):
                sampler.features = compute_slow_features(sampler.features)


def fit_whitening(keypoints: Tensor, next_keypoints: Tensor) -> Tensor:
    """The matrix (F, F) that measures keypoints (N, F) in units of their typical change over one block.

    A slow object then outweighs the end effector that moves it, however many keypoints each has. Directions that vary
    no more overall than in one block are attenuated. So are those that differ between episodes but hardly move, such
    as a marker's, which would otherwise set the scale.
    """
    change_variances, directions = torch.linalg.eigh((next_keypoints - keypoints).T.cov())
    regularized_variances = change_variances + VARIANCE_REGULARIZATION * change_variances.max() + 1e-12
    change_whitening = directions * regularized_variances.rsqrt() @ directions.T
    variances, directions = torch.linalg.eigh((keypoints @ change_whitening).T.cov())
    gains = variances / (variances + 0.5) * (MAX_VARIANCE / variances.clamp_min(MAX_VARIANCE)).sqrt()
    whitening = change_whitening @ (directions * gains @ directions.T)
    return whitening / (keypoints @ whitening).var(dim=0).mean().sqrt().clamp_min(1e-12)
