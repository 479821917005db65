"""Training a LeWM from images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models import LeWM
from imwm_agents.models.layers import disable_autocast
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.losses import compute_sigreg
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

DIRECTIONS_PER_DIMENSION = 5
REFERENCE_WIDTH = 64  # wider layers need a lower learning rate


class LeWMStage(Stage):
    """Next-latent prediction. SIGReg prevents collapse, and gives the unit variance that the planner assumes."""

    name = "lewm"
    reads_images = True

    def __init__(self, lewm: LeWM, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.lewm_learning_rate * min(1, REFERENCE_WIDTH / lewm.config.encoder_width)
        self.lewm = lewm
        self.trainable = lewm

    def setup(self, training: WindowSampler) -> None:
        self.lewm.requires_grad_()

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        context = self.lewm.config.context
        starts = sampler.sample_window_starts(self.config.lewm_batch_size, context)
        images = sampler.load_images((starts + torch.arange(context + 1, device=starts.device)[:, None]).flatten())
        blocks = sampler.get_action_chunks(starts, context).transpose(0, 1)
        self.lewm.train(torch.is_grad_enabled())  # validation batches must not update BatchNorm's statistics
        try:
            latents = self.lewm.encode(images).unflatten(0, (context + 1, -1))
            predicted_latents = self.lewm.predict_next(latents[:-1], blocks)
        finally:
            self.lewm.eval()
        prediction_error = F.mse_loss(predicted_latents, latents[1:])
        latent_size = latents.shape[2]
        with disable_autocast(latents):
            directions = F.normalize(sampler.sample_normal(latent_size, DIRECTIONS_PER_DIMENSION * latent_size), dim=0)
            sigreg = compute_sigreg(latents @ directions)
        loss = prediction_error + self.config.sigreg_weight * sigreg
        return {"loss": loss, "prediction": prediction_error, "sigreg": sigreg}
