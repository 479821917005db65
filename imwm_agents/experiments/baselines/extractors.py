"""Feature extractors for SB3's policies. Each normalizes its own input, so evaluation needs no `VecNormalize`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from imwm_envs.spaces import OBSERVATION_KEYS

IMAGE_FEATURE_SIZE = 128
FOREGROUND_SCALE = 4
KEYPOINT_COUNT = 16
MIN_KEYPOINT_MASS = 0.1  # keeps the keypoint of an inactive filter at the center
DISPLACEMENT_SCALE = 8  # an object moves by a small fraction of the image


class ImagePairExtractor(BaseFeaturesExtractor):
    """One small CNN over the frame and the goal together, so that it can compare them from its first layer on.

    Like IMWM's keypoint encoder, it subtracts the median image. It halves the resolution, since updates on a CPU
    limit the learning. The last layers are those of DrQ (Kostrikov et al., 2021).

    :param samples: batches of observations with channel-last images, from which the median is computed.
    """

    background: torch.Tensor

    def __init__(self, observation_space: gym.spaces.Dict, samples: list[dict[str, np.ndarray]]) -> None:
        super().__init__(observation_space, IMAGE_FEATURE_SIZE)
        self.register_buffer("background", _compute_background(samples).repeat(2, 1, 1))
        convolutions = nn.Sequential(
            nn.Conv2d(len(self.background), 16, 4, stride=2), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()
        )
        flat_size = convolutions(self.background).numel()
        self.network = nn.Sequential(
            convolutions,
            nn.Flatten(),
            nn.Linear(flat_size, IMAGE_FEATURE_SIZE),
            nn.LayerNorm(IMAGE_FEATURE_SIZE),
            nn.Tanh(),
        )

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        planes = torch.cat([_halve_resolution(observations[key]) for key in OBSERVATION_KEYS], dim=1)
        return self.network(
            (FOREGROUND_SCALE * (planes - self.background)).contiguous(memory_format=torch.channels_last)
        )


class KeypointPairExtractor(BaseFeaturesExtractor):
    """The centroid of each filter's response in the frame, and its displacement in the goal.

    A variant of the spatial softmax (Levine et al., 2016), which is usual in manipulation. It locates an object to a
    fraction of a pixel before any training, which `ImagePairExtractor` must learn from a sparse reward.

    :param samples: batches of observations with channel-last images, from which the median is computed.
    """

    background: torch.Tensor
    coordinates: torch.Tensor

    def __init__(self, observation_space: gym.spaces.Dict, samples: list[dict[str, np.ndarray]]) -> None:
        super().__init__(observation_space, 4 * KEYPOINT_COUNT)
        self.register_buffer("background", _compute_background(samples))
        channel_count, height, width = self.background.shape
        grid = torch.cartesian_prod(torch.linspace(-1, 1, height // 2), torch.linspace(-1, 1, width // 2))
        self.register_buffer("coordinates", torch.cat([grid, torch.ones(len(grid), 1)], dim=1).T.contiguous())
        # Each filter starts as a random color under a bilinear window, which preserves a centroid at stride 2.
        # PPO would initialize an `nn.Conv2d` again.
        window = torch.tensor([0.25, 0.75, 0.75, 0.25])
        self.filters = nn.Parameter(torch.randn(KEYPOINT_COUNT, channel_count, 1, 1) * window.outer(window))

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        frame, goal = (self._locate_keypoints(observations[key]) for key in OBSERVATION_KEYS)
        return torch.cat([frame, DISPLACEMENT_SCALE * (goal - frame)], dim=1)

    def _locate_keypoints(self, images: torch.Tensor) -> torch.Tensor:
        foreground = (_halve_resolution(images) - self.background).contiguous(memory_format=torch.channels_last)
        responses = nn.functional.conv2d(foreground, self.filters, stride=2, padding=1).relu_()
        moments = self.coordinates @ responses.flatten(2).mT
        return (moments[:, :2] / (moments[:, 2:] + MIN_KEYPOINT_MASS)).flatten(1)


class StandardizingExtractor(BaseFeaturesExtractor):
    """RL Zoo's normalization of state observations.

    :param samples: batches of observations, from which the mean and standard deviation are computed.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, observation_space: gym.spaces.Dict, samples: list[dict[str, np.ndarray]]) -> None:
        features = torch.cat([_flatten_observations(observations) for observations in samples])
        super().__init__(observation_space, features.shape[1])
        self.register_buffer("mean", features.mean(dim=0))
        self.register_buffer("std", features.std(dim=0).clamp_min(0.01))

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return ((_flatten_observations(observations) - self.mean) / self.std).clamp(-10, 10)


def _compute_background(samples: list[dict[str, np.ndarray]]) -> torch.Tensor:
    """The median of the frames and goals, channel-first and at half the resolution."""
    images = np.concatenate([sample[key] for sample in samples for key in OBSERVATION_KEYS])
    return _halve_resolution(torch.tensor(np.median(images, axis=0) / 255, dtype=torch.float32).permute(2, 0, 1))


def _halve_resolution(planes: torch.Tensor) -> torch.Tensor:
    """The mean of each 2 x 2 cell's diagonal. `avg_pool2d` would take longer than the convolutions."""
    return planes[..., :-1:2, :-1:2].lerp(planes[..., 1::2, 1::2], 0.5)


def _flatten_observations(observations: dict[str, Any]) -> torch.Tensor:
    return torch.cat([torch.as_tensor(observations[key]) for key in sorted(observations)], dim=1).float()
