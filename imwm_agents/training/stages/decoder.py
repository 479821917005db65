"""Training the decoder that renders the predictions of an agent whose first camera has a `PredictiveEncoder`."""

from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models import Networks
from imwm_agents.models.encoders.robust import convert_to_planes
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage


class DecoderStage(Stage):
    """From a frame and the features of a later one, paint the later frame."""

    name = "decoder"
    reads_images = True

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        assert networks.change_decoder is not None
        self.config = config
        self.learning_rate = config.decoder_learning_rate
        self.horizon = networks.config.horizon
        self.encoder = networks.encoder
        self.trainable = networks.change_decoder

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        starts = sampler.sample_window_starts(self.config.decoder_batch_size, self.horizon)
        ends = starts + 1 + sampler.sample_integers(len(starts), self.horizon)
        images, next_images = (self.encoder.resize_images(sampler.load_images(indices)) for indices in (starts, ends))
        planes = self.trainable(images, sampler.features[starts], sampler.features[ends])
        return {"loss": F.mse_loss(planes, F.avg_pool2d(convert_to_planes(next_images), 2)).sqrt()}
