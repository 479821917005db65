"""LeWM's encoder."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.lewm.config import LeWMConfig

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
LAYER_NORM_EPSILON = 1e-12
EMBEDDING_STD = 0.02


class VisionTransformer(nn.Module):
    """A pre-norm ViT, equivalent to transformers' `ViTModel` on ImageNet-normalized images."""

    mean: Tensor
    std: Tensor

    def __init__(self, image_shape: tuple[int, int, int], config: LeWMConfig) -> None:
        super().__init__()
        image_height, image_width, channel_count = image_shape
        patch_size = config.patch_size
        if image_height % patch_size or image_width % patch_size:
            raise ValueError(f"patch_size must divide the image's {image_height} x {image_width} px, got {patch_size}.")
        if channel_count not in (1, 3):
            raise ValueError(f"LeWM requires images with 1 or 3 channels, got {channel_count}.")
        width = config.encoder_width
        self.register_buffer("mean", torch.tensor(255 * IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(255 * IMAGENET_STD), persistent=False)
        self.patches = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.cls_token = create_embedding(1, width, EMBEDDING_STD)
        patch_count = image_height * image_width // patch_size**2
        self.position_embedding = create_embedding(1 + patch_count, width, EMBEDDING_STD)
        self.layers = nn.Sequential(*(_Layer(config) for _ in range(config.encoder_depth)))
        self.norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) to the final CLS token (B, encoder width)."""
        patches = self.patches(((images - self.mean) / self.std).permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(images.shape[0], -1, -1), patches], dim=1) + self.position_embedding
        return self.norm(self.layers(tokens)[:, 0])


class _Layer(nn.Module):
    def __init__(self, config: LeWMConfig) -> None:
        super().__init__()
        width = config.encoder_width
        self.head_count = config.encoder_heads
        self.attention_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.mlp_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, config.encoder_mlp)
        self.down = nn.Linear(config.encoder_mlp, width)

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.attention_norm(tokens)
        query = self._split_heads(self.query(normalized))
        key = self._split_heads(self.key(normalized))
        value = self._split_heads(self.value(normalized))
        tokens = tokens + self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return tokens + self.down(F.gelu(self.up(self.mlp_norm(tokens))))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (self.head_count, -1)).transpose(1, 2)


def create_embedding(length: int, width: int, std: float) -> nn.Parameter:
    """A normally distributed parameter (1, `length`, `width`)."""
    embedding = torch.empty(1, length, width)
    if not embedding.is_meta:  # there, these operators import torch._dynamo and Triton, which takes seconds
        embedding.normal_().mul_(std)
    return nn.Parameter(embedding)
