"""The keypoint encoder, which finds objects by their difference from a background."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.encoders.base import STRIDE, GridEncoder
from imwm_agents.models.layers import disable_autocast

CHANNEL_COUNT = 32
PIXEL_SCALE = 64  # intensity levels per unit of the foreground
PINV_RTOL = 0.02  # directions that the whitening shrinks more than this are too noisy to decode


class KeypointEncoder(GridEncoder):
    """Detects K keypoints. The features are linear in them, so distances between features follow the scene's."""

    background: Tensor
    mean: Tensor
    whitening: Tensor

    def __init__(self, image_shape: tuple[int, int, int], config: ModelConfig) -> None:
        super().__init__(image_shape, config)
        self.register_buffer("background", torch.zeros(self.working_shape, dtype=torch.uint8))
        self.register_buffer("mean", torch.zeros(self.output_size))
        self.register_buffer("whitening", torch.from_numpy(np.eye(self.output_size, dtype=np.float32)))
        self.patch_conv = nn.Conv2d(image_shape[2], CHANNEL_COUNT, 8, stride=STRIDE, padding=2)
        self.local_conv = nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1)
        self.dilated_conv = nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=2, dilation=2)
        self.heatmap_head = nn.Conv2d(CHANNEL_COUNT, config.num_keypoints, 1)
        self.to(memory_format=torch.channels_last)  # the images' layout, to which each call would copy the weights

    def forward(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) at any size to features (B, F)."""
        keypoints, _ = self.detect_keypoints(self.subtract_background(images))
        return self.compute_features(keypoints)

    def compute_features(self, keypoints: Tensor) -> Tensor:
        with disable_autocast(keypoints):
            return (keypoints.flatten(1) - self.mean) @ self.whitening

    def subtract_background(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) to the float foreground (B, channels, height, width)."""
        return compute_foreground(self.resize_images(images), self.background)

    def detect_keypoints(self, foreground: Tensor) -> tuple[Tensor, Tensor]:
        """The keypoints (B, K, 2), as y and x in [-1, 1], and the heatmaps (B, K, cells) whose means they are."""
        hidden = F.silu(self.patch_conv(foreground))
        hidden = hidden + F.silu(self.local_conv(hidden))
        hidden = hidden + F.silu(self.dilated_conv(hidden))
        with disable_autocast(hidden):
            heatmaps = self.heatmap_head(hidden.float()).flatten(2).softmax(dim=2)
            return heatmaps @ self.cell_centers, heatmaps

    def estimate_keypoints(self, features: Tensor, images: Tensor) -> Tensor:
        """The keypoints (B, K, 2) of `features`. `images`, of similar scenes, supply what the features omit."""
        keypoints, _ = self.detect_keypoints(self.subtract_background(images))
        shift = (features - self.compute_features(keypoints)) @ torch.linalg.pinv(self.whitening, rtol=PINV_RTOL)
        return keypoints + shift.view_as(keypoints)

    def compute_heatmap_variance(self, keypoints: Tensor, heatmaps: Tensor) -> Tensor:
        """The variance (B, K) of each heatmap about its keypoint."""
        with disable_autocast(keypoints):
            return heatmaps @ self.cell_centers.square().sum(dim=1) - keypoints.square().sum(dim=2)


def estimate_background(images: Tensor) -> Tensor:
    """The per-pixel median of uint8 images (B, height, width, channels)."""
    return images.cpu().median(dim=0).values.to(images.device)  # CUDA's median is not deterministic


def compute_foreground(images: Tensor, background: Tensor) -> Tensor:
    """uint8 (B, height, width, channels) to float (B, channels, height, width), zero where `background` shows."""
    return images.float().sub_(background).mul_(1 / PIXEL_SCALE).permute(0, 3, 1, 2)
