"""The default encoder. It needs no stored background, and tolerates changes of lighting, scene and camera pose."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.encoders.base import STRIDE, GridEncoder
from imwm_agents.models.layers import MLP, disable_autocast

CHANNEL_COUNT = 32
CONTEXT_DEPTH = 2
LANDMARK_COUNT = 16  # keypoints beyond the teacher's, which are free to find the static scene
MIN_LOG_PROBABILITY = -40  # smaller probabilities would be denormal, which is slow
# These scale inputs and outputs of layers to about unit variance.
KEYPOINT_SCALE = 2.5
OFFSET_SCALE = 0.125
POSE_SCALE = 0.1
RESIDUAL_SCALE = 0.15


class Detection(NamedTuple):
    """The features, and the intermediate results that training supervises."""

    features: Tensor
    keypoints: Tensor
    """(B, K + `LANDMARK_COUNT`, 2): y and x in [-1, 1] of the image."""
    log_heatmaps: Tensor
    """(B, K + `LANDMARK_COUNT`, cells)."""
    poses: Tensor
    """(B, 2, 3): the affine map from the image's coordinates to those of the training camera."""


class RobustEncoder(GridEncoder):
    """Detects keypoints, undoes the camera's motion, and maps them to the features of a `KeypointEncoder`."""

    identity_pose: Tensor

    def __init__(self, image_shape: tuple[int, int, int], config: ModelConfig) -> None:
        super().__init__(image_shape, config)
        height, width, channel_count = self.working_shape
        keypoint_count = config.num_keypoints + LANDMARK_COUNT
        wide_count = 2 * CHANNEL_COUNT
        self._padding = (height // STRIDE % 2, width // STRIDE % 2)
        self.patch_conv = nn.Conv2d(channel_count, wide_count, 8, stride=STRIDE, padding=2)
        self.statistics_layer = nn.Linear(channel_count + 1, wide_count)
        self.bottleneck_conv = nn.Conv2d(wide_count, CHANNEL_COUNT, 1)
        self.down_conv = nn.Conv2d(CHANNEL_COUNT, wide_count, 2, stride=2, padding=self._padding)
        self.global_layer = nn.Linear(wide_count, wide_count)
        self.context_convs = nn.ModuleList(
            nn.Conv2d(wide_count, wide_count, 3, padding=1) for _ in range(CONTEXT_DEPTH)
        )
        self.up_conv = nn.Conv2d(wide_count, 4 * CHANNEL_COUNT, 1)
        self.local_conv = nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1)
        self.heatmap_head = nn.Linear(CHANNEL_COUNT, keypoint_count)
        self.offset_weight = nn.Parameter(torch.zeros(2, keypoint_count, CHANNEL_COUNT))
        self.pose_head = MLP(2 * keypoint_count, 6, width=64, depth=1, activation="silu")
        self.linear_head = nn.Linear(2 * keypoint_count, self.output_size)
        self.residual_head = MLP(2 * keypoint_count, self.output_size, width=96, depth=2, activation="silu")
        self.keypoint_readout = nn.Linear(self.output_size, self.output_size).requires_grad_(False)
        for head in (self.pose_head, self.residual_head):
            nn.init.zeros_(head.output_layer.weight)
        self.register_buffer("identity_pose", torch.eye(2, 3, device="cpu"), persistent=False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) at any size to features (B, F)."""
        return self.detect_keypoints(convert_to_planes(self.resize_images(images))).features

    def detect_keypoints(self, planes: Tensor) -> Detection:
        """:param planes: float (B, channels, height, width) in [0, 1], at the working size."""
        cells = self._compute_feature_map(planes).flatten(2).transpose(1, 2)
        with disable_autocast(cells):
            cells = cells.float()
            log_heatmaps = self.heatmap_head(cells).transpose(1, 2).log_softmax(dim=2)
            heatmaps = log_heatmaps.clamp_min(MIN_LOG_PROBABILITY).exp()
            # With an offset within the cell, a heatmap can be sharp enough to exclude a distractor next to the object.
            offsets = ((heatmaps @ cells)[:, None] * self.offset_weight).sum(dim=3).transpose(1, 2)
            keypoints = heatmaps @ self.cell_centers + OFFSET_SCALE * offsets
            pose_changes = self.pose_head(KEYPOINT_SCALE * keypoints.flatten(1)).view(-1, 2, 3)
            poses = self.identity_pose + POSE_SCALE * pose_changes
            positions = KEYPOINT_SCALE * transform_points(keypoints, poses).flatten(1)
            features = self.linear_head(positions) + RESIDUAL_SCALE * self.residual_head(positions)
        return Detection(features, keypoints, log_heatmaps, poses)

    def estimate_keypoints(self, features: Tensor, images: Tensor) -> Tensor:
        """The teacher's keypoints (B, K, 2) of `features`, in the training camera's view."""
        return self.keypoint_readout(features).view(len(features), -1, 2)

    def _compute_feature_map(self, planes: Tensor) -> Tensor:
        """Standardize each image, and pass its statistics as a bias, so that objects' own colors stay available."""
        means = planes.mean(dim=(2, 3), keepdim=True)
        centered = planes - means
        stds = (centered.square().mean(dim=(1, 2, 3), keepdim=True) + 1e-4).sqrt()
        statistics = torch.cat([2 * means - 1, (10 * stds).log()], dim=1).flatten(1)
        hidden = self.patch_conv((centered * (0.5 / stds)).contiguous(memory_format=torch.channels_last))
        hidden = self.bottleneck_conv(F.relu(hidden + self.statistics_layer(statistics)[:, :, None, None]))
        context = F.relu(self.down_conv(hidden))
        context = context + self.global_layer(context.mean(dim=(2, 3)))[:, :, None, None]
        for conv in self.context_convs:
            context = context + F.relu(conv(context))
        hidden = hidden + F.pixel_shuffle(self.up_conv(context), 2)[:, :, self._padding[0] :, self._padding[1] :]
        return hidden + F.relu(self.local_conv(hidden))


def convert_to_planes(images: Tensor) -> Tensor:
    """uint8 (B, height, width, channels) to float (B, channels, height, width) in [0, 1]."""
    return images.permute(0, 3, 1, 2).contiguous().float().mul_(1 / 255)


def transform_points(points: Tensor, transforms: Tensor) -> Tensor:
    """Apply affine maps (B, 2, 3) to points (B, K, 2)."""
    return points @ transforms[:, :, :2].transpose(1, 2) + transforms[:, None, :, 2]
