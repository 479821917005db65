"""The interfaces between the planner and the models."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor


class ActionStatistics(NamedTuple):
    """Per coordinate of one environment action. Models read (action - mean) / std."""

    mean: Tensor
    std: Tensor


class History(NamedTuple):
    """The latents (B, T, D) before the current one, oldest first, and the blocks (B, T, A) executed after each."""

    latents: Tensor
    blocks: Tensor


class Encoding(NamedTuple):
    """What the networks compute from a batch of images."""

    features: Tensor
    """(B, F), from the agent's `Encoder`. The proposal and the subgoal model read these."""
    latent: Tensor
    """(B, D), from the world model. The goal error compares these."""


type Rollout = Callable[[Tensor, Tensor, History | None], Tensor]  # the signature of `WorldModel.rollout`


class Encoder(Protocol):
    """Maps images to the features on which the compact dynamics, the proposal and the subgoal model train."""

    output_size: int

    def __call__(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) to (B, `output_size`)."""


class WorldModel(Protocol):
    """A model that the planner can search over."""

    @property
    def image_shape(self) -> tuple[int, int, int]: ...

    @property
    def block_length(self) -> int: ...

    @property
    def action_statistics(self) -> ActionStatistics | None: ...

    def encode(self, images: Tensor) -> Tensor:
        """uint8 (B, height, width, channels) to (B, D)."""

    def rollout(self, latent: Tensor, actions: Tensor, history: History | None = None) -> Tensor:
        """Latents (B, D) and normalized actions (B, S, H, A) to the final latents (B, S, D)."""
