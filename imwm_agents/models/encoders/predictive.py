"""The encoder of a camera that has no static background, and the decoder that renders its predictions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.encoders.base import STRIDE, GridEncoder, make_interpolation_matrix
from imwm_agents.models.encoders.robust import MIN_LOG_PROBABILITY, convert_to_planes
from imwm_agents.models.layers import MLP, disable_autocast

CHANNEL_COUNT = 32
HEATMAP_COUNT = 16
# These scale inputs and outputs of layers to about unit variance.
INPUT_SCALE = 4
LOGIT_SCALE = 2
KEYPOINT_SCALE = 2
DECODER_GRID_SIZE = 8
DECODER_CHANNEL_COUNT = 16


class PredictiveEncoder(GridEncoder):
    """Detects keypoints, and how visible each one is. It is trained to predict the robot's motion, not the image."""

    def __init__(self, image_shape: tuple[int, int, int], config: ModelConfig) -> None:
        super().__init__(image_shape, config)
        self.patch_conv = nn.Conv2d(image_shape[2], CHANNEL_COUNT, 6, stride=STRIDE, padding=1)
        self.local_conv = nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1)
        self.heatmap_head = nn.Conv2d(CHANNEL_COUNT, HEATMAP_COUNT, 1)
        self.linear_head = nn.Linear(3 * HEATMAP_COUNT, self.output_size)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) at any size to (B, `output_size`)."""
        return self.encode_planes(convert_to_planes(self.resize_images(images)))

    def encode_planes(self, planes: Tensor) -> Tensor:
        """:param planes: float (B, channels, height, width) in [0, 1], at the working size."""
        keypoints, visibility = self.detect_keypoints(planes)
        with disable_autocast(keypoints):
            return self.linear_head(torch.cat([KEYPOINT_SCALE * keypoints.flatten(1), visibility], dim=1))

    def detect_keypoints(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        """The keypoints (B, K, 2), as y and x in [-1, 1], and their visibility (B, K) in [-1, 1]."""
        centered = INPUT_SCALE * (planes - planes.mean(dim=(2, 3), keepdim=True))
        hidden = F.relu(self.patch_conv(centered.contiguous(memory_format=torch.channels_last)))
        hidden = F.relu(self.local_conv(hidden))
        with disable_autocast(hidden):
            logits = LOGIT_SCALE * self.heatmap_head(hidden.float()).flatten(2)
            log_sums = logits.logsumexp(dim=2, keepdim=True)
            heatmaps = (logits - log_sums).clamp_min(MIN_LOG_PROBABILITY).exp()
            return heatmaps @ self.cell_centers, (log_sums[:, :, 0] - math.log(len(self.cell_centers))).tanh()


class ChangeDecoder(nn.Module):
    """Repaints an image where other features imply a change. The search never runs it."""

    def __init__(self, channel_count: int, feature_size: int) -> None:
        super().__init__()
        self.layout_network = MLP(2 * feature_size, DECODER_CHANNEL_COUNT * DECODER_GRID_SIZE**2, width=64, depth=1)
        self.image_conv = nn.Conv2d(channel_count, DECODER_CHANNEL_COUNT, 4, stride=2, padding=1)
        self.painter = nn.Sequential(
            nn.Conv2d(2 * DECODER_CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(CHANNEL_COUNT, 4 * (channel_count + 1), 1),
            nn.PixelShuffle(2),
        )

    def forward(self, images: Tensor, features: Tensor, next_features: Tensor) -> Tensor:
        """From uint8 images at the working size and their features, half-size planes in [0, 1] of `next_features`."""
        planes = F.avg_pool2d(convert_to_planes(images), 2)
        hidden = F.silu(self.image_conv(INPUT_SCALE * (planes - 0.5)))
        layout = self.layout_network(next_features, next_features - features)
        layout = layout.view(-1, DECODER_CHANNEL_COUNT, DECODER_GRID_SIZE, DECODER_GRID_SIZE)
        # Matrix products, since the gradient of `F.interpolate` is not deterministic on CUDA.
        vertical, horizontal = (
            make_interpolation_matrix(size, DECODER_GRID_SIZE, layout.device) for size in hidden.shape[2:]
        )
        outputs = self.painter(torch.cat([hidden, vertical @ layout @ horizontal.T], dim=1)).float()
        return planes.lerp(outputs[:, :-1].sigmoid(), (outputs[:, -1:] - 2).sigmoid())
