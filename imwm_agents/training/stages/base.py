"""The interface of a training stage."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor, nn

from imwm_agents.training.sampler import WindowSampler


class Stage(ABC):
    """Trains some of the networks on one loss. The constructor changes no weights."""

    name: str
    """The prefix of the stage's log tags and `TrainingConfig` fields."""
    reads_images = False
    """Whether `compute_losses` reads images, and not only cached features."""
    has_stationary_loss = True
    """Whether the losses of different steps are comparable, which early stopping requires."""
    learning_rate: float
    trainable: nn.Module
    """Everything that the steps change. Training checkpoints store it."""

    def prepare_data(self, training: WindowSampler, validation: WindowSampler) -> None:  # noqa: B027
        """Derive from the data what this stage and later ones need. A resumed run repeats the call."""

    def setup(self, training: WindowSampler) -> None:  # noqa: B027
        """Initialize weights before the first step. A run that resumes after this stage skips the call."""

    @abstractmethod
    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        """Scalar metrics of one random batch. The one named "loss" is minimized.

        To be captured in a CUDA graph, it must read no tensor on the host, and its shapes must be fixed.

        :param progress: a scalar on the device, from 0 to 1 over the stage.
        """

    def render_images(self, sampler: WindowSampler) -> dict[str, np.ndarray]:
        """uint8 images (height, width, 3) for TensorBoard, by name."""
        return {}

    def finalize(self, training: WindowSampler, validation: WindowSampler) -> None:  # noqa: B027
        """Derive what later stages need from the weights. A resumed run repeats the call, so it must be idempotent."""
