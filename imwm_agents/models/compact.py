"""The compact dynamics model, which trains on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.history_features import build_history_features, get_history_size
from imwm_agents.models.layers import MLP, flatten_candidates, repeat_per_candidate
from imwm_agents.models.protocols import History

OUTPUT_SCALE = 4


class CompactDynamics(nn.Module):
    """Predicts the effect of one action block on an encoder's features.

    The latent is the features followed by their drift: the residual motion during one more block of mean actions.
    An image shows no motion, so its drift is zero. A rollout is therefore near a goal's latent only if it ends at
    rest, which the next plan assumes if it is made from one image.
    """

    setpoint_gain: Tensor
    """With `setpoint_actions`, the change of the last features per unit of a normalized increment."""

    def __init__(self, feature_size: int, block_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.feature_size = feature_size
        self.block_size = block_size
        self.history_size = get_history_size(feature_size, block_size)
        self.latent_size = 2 * feature_size
        self.predictor = MLP(
            feature_size + block_size + self.history_size,
            self.latent_size,
            config.predictor_width,
            config.predictor_depth,
            config.predictor_hidden_size,
            config.predictor_activation,
        )
        nn.init.zeros_(self.predictor.output_layer.weight)  # an untrained model's rollouts are then stable
        self._setpoint_size = block_size if config.setpoint_actions else 0
        if config.setpoint_actions:
            self.register_buffer("setpoint_gain", torch.ones(()))

    def compute_latent(self, images: Tensor, features: Tensor) -> Tensor:
        return F.pad(features, (0, self.feature_size))

    def scale_latent(self, latent: Tensor) -> Tensor:
        """Training has already scaled the features to unit variance."""
        return latent

    def get_history_features(self, latent: Tensor, history: History | None) -> Tensor:
        if history is None:
            return latent.new_zeros(latent.shape[0], self.history_size)
        feature_change = (latent - history.latents[:, -1])[:, : self.feature_size]
        return build_history_features(feature_change, history.blocks[:, -1])

    def rollout_trajectory(self, features: Tensor, history_features: Tensor, actions: Tensor) -> list[Tensor]:
        """Features (B, F) and clipped, normalized actions (B, S, H, A) to the latents (B, S, D) after each block."""
        batch_size, candidate_count = actions.shape[:2]
        features = repeat_per_candidate(features, candidate_count)
        history_features = repeat_per_candidate(history_features, candidate_count)
        latents = []
        for block in flatten_candidates(actions).flatten(1).split(self.block_size, dim=1):
            features, history_features, drift = self.predict_step(features, history_features, block)
            latents.append(torch.cat([features, drift], dim=-1).view(batch_size, candidate_count, self.latent_size))
        return latents

    def predict_step(self, features: Tensor, history_features: Tensor, block: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features, the history features and the drift after one block."""
        outputs = self.predictor(features, block, history_features) / OUTPUT_SCALE
        change, drift = outputs.split(self.feature_size, dim=-1)
        if self._setpoint_size:  # its change is known exactly
            change = torch.cat([change[..., : -self._setpoint_size], self.setpoint_gain * block], dim=-1)
            drift = F.pad(drift[..., : -self._setpoint_size], (0, self._setpoint_size))
        return features + change, build_history_features(change, block), drift
