"""The adapter for a world model with its own encoder: a LeWM, or any other object that meets the protocol."""

from typing import Self

import torch
from torch import Tensor, nn

from imwm_agents.models.action_normalizer import ActionNormalizer
from imwm_agents.models.protocols import WorldModel

REQUIRED_MEMBERS = ("image_shape", "block_length", "encode", "rollout")
ENCODING_BATCH_SIZE = 8


class ExternalDynamics(nn.Module):
    """Holds the model, and the scale that gives its latents unit variance, which the planner's tolerance assumes."""

    latent_scale: Tensor
    latent_size: int

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("latent_scale", torch.ones(()))
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # planning must not use dropout or batch statistics

    def compute_latent(self, images: Tensor, features: Tensor) -> Tensor:
        return self.model.encode(images)

    def scale_latent(self, latent: Tensor) -> Tensor:
        return latent / self.latent_scale

    @torch.no_grad()
    def fit_scale(self, images: Tensor) -> None:
        latents = torch.cat([self.model.encode(batch) for batch in images.split(ENCODING_BATCH_SIZE)])
        self.latent_scale.copy_(latents.var(dim=0).mean().sqrt().clamp_min(1e-12))

    @torch.no_grad()
    def infer_latent_size(self, image_shape: tuple[int, int, int], normalizer: ActionNormalizer) -> None:
        """Set `latent_size` by running the model once, which also reveals a mismatch before any training."""
        if tuple(self.model.image_shape) != image_shape:
            raise ValueError(
                f"world_model.image_shape must be the environment's {image_shape}, got "
                f"{tuple(self.model.image_shape)}. The released LeWM models need visuals='reference'."
            )
        device = next((parameter.device for parameter in self.parameters()), None)
        latent = self.model.encode(torch.zeros(2, *image_shape, dtype=torch.uint8, device=device))
        if latent.shape[:-1] != (2,):
            raise ValueError(f"world_model.encode must return (2, D) for 2 images, got {tuple(latent.shape)}.")
        try:
            final_latents = self.model.rollout(latent, latent.new_zeros(2, 3, 1, normalizer.block_size), None)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"world_model.rollout must accept blocks of {normalizer.block_length} actions of size "
                f"{normalizer.action_size}, but raised: {error}. "
                "Was it trained on another task, or with another block_length?"
            ) from error
        self.latent_size = latent.shape[1]
        if final_latents.shape != (2, 3, self.latent_size):
            raise ValueError(
                f"world_model.rollout must return (B, S, D) = (2, 3, {self.latent_size}), "
                f"got {tuple(final_latents.shape)}."
            )


def validate_world_model(model: object) -> None:
    if missing := [name for name in REQUIRED_MEMBERS if not hasattr(model, name)]:
        raise ValueError(
            f"world_model must have the members {REQUIRED_MEMBERS}, got {model!r}, which lacks {missing}. "
            "LeWM.from_pretrained() reads a checkpoint."
        )
