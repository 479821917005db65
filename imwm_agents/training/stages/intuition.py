"""Training the intuition model by InfoNCE with in-batch negatives (the paper's appendix C.2)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models import Networks
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.losses import compute_info_nce
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage


class ScorerStage(Stage):
    """Trains the query and key networks on cached features, where large batches are cheap."""

    name = "scorer"

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.scorer_learning_rate
        self.networks = networks
        intuition = networks.intuition
        self.trainable = nn.ParameterList([intuition.query_network, intuition.key_network, intuition.roughness_weight])

    def setup(self, training: WindowSampler) -> None:
        # The cached features are then also the intuition encoder's, until `IntuitionStage` changes it.
        if (encoder := self.networks.intuition.encoder) is not None:
            encoder.load_state_dict(self.networks.encoder.state_dict())

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        batch_size = self.config.scorer_batch_size
        return compute_contrastive_loss(self.networks, sampler, batch_size, lambda indices: sampler.features[indices])


class IntuitionStage(Stage):
    """Fine-tunes the query and key networks together with their encoder, from images."""

    name = "intuition"
    reads_images = True

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.intuition_learning_rate
        self.networks = networks
        intuition = networks.intuition
        self.trainable = nn.ParameterList(
            [intuition.query_network, intuition.key_network, intuition.roughness_weight, intuition.encoder]
        )

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        encode_frames = partial(compute_intuition_features, self.networks, sampler)
        return compute_contrastive_loss(self.networks, sampler, self.config.intuition_batch_size, encode_frames)


def compute_intuition_features(networks: Networks, sampler: WindowSampler, frame_indices: Tensor) -> Tensor:
    """The features (B, F) that the intuition model reads: its own encoder's, if it has one."""
    encoder = networks.intuition.encoder
    return sampler.features[frame_indices] if encoder is None else encoder(sampler.load_images(frame_indices))


def compute_contrastive_loss(
    networks: Networks, sampler: WindowSampler, batch_size: int, encode_frames: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """InfoNCE on noise-free windows. Windows with action noise are not demonstrations, so they are only negatives.

    :param encode_frames: frame indices (B,) to features (B, F).
    """
    intuition = networks.intuition
    horizon = networks.config.horizon
    starts = sampler.sample_window_starts(batch_size, horizon, noise_free=True)
    queries = intuition.compute_query(encode_frames(starts), encode_frames(starts + horizon))
    other_starts = sampler.sample_window_starts(batch_size, horizon)
    keys = intuition.compute_key(sampler.get_action_chunks(torch.cat([starts, other_starts]), horizon))
    is_excluded = F.pad(sampler.is_noise_free[other_starts], (batch_size, 0))  # a mask keeps the shapes fixed
    return compute_info_nce((queries @ keys.T).masked_fill(is_excluded, -torch.inf))
