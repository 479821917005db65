"""The intuition model, which scores how well an action chunk leads from a start to a goal."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.encoders.base import GridEncoder
from imwm_agents.models.layers import MLP, compute_cumulative_actions, flatten_candidates

TEMPERATURE = 0.04
EMBEDDING_SIZE = 64
PROJECTION_SIZE = 32


class IntuitionModel(nn.Module):
    """The paper's bilinear score, D = q(start, goal) . k(chunk) / temperature, on the features of its own encoder.

    :param encoder: None in an agent with several inputs, whose intuition model reads the world model's features.
    """

    def __init__(self, encoder: GridEncoder | None, feature_size: int, action_size: int, config: ModelConfig) -> None:
        super().__init__()
        self.action_size = action_size
        self.query_size = EMBEDDING_SIZE + 1
        self.encoder = encoder
        self.projector = MLP(feature_size, PROJECTION_SIZE, width=64, depth=1)  # into the space of retrieval
        self.query_network = MLP(3 * feature_size, EMBEDDING_SIZE, config.width, config.depth)
        self.key_network = MLP(config.horizon * action_size, EMBEDDING_SIZE, width=64, depth=1)
        self.roughness_weight = nn.Parameter(torch.zeros(1))

    def compute_query(self, start: Tensor, goal: Tensor) -> Tensor:
        """Features (B, F) to queries (B, E), divided by the temperature."""
        direction = F.normalize(self.query_network(start, goal, goal - start), dim=-1) / TEMPERATURE
        return torch.cat([direction, self.roughness_weight.expand(start.shape[0], 1)], dim=-1)

    def compute_key(self, chunks: Tensor) -> Tensor:
        """Chunks (..., H, A) to keys (..., E): a unit vector of the cumulative actions, then the log roughness."""
        direction = F.normalize(self.key_network(compute_cumulative_actions(chunks, self.action_size)), dim=-1)
        steps = chunks.flatten(-2)
        changes = steps[..., self.action_size :] - steps[..., : -self.action_size]
        return torch.cat([direction, (changes.square().mean(dim=-1, keepdim=True) + 0.01).log()], dim=-1)

    def compute_score(self, query: Tensor, chunks: Tensor) -> Tensor:
        """Queries (B, E) and chunks (B, S, H, A) to scores (B, S)."""
        keys = self.compute_key(flatten_candidates(chunks)).view(*chunks.shape[:2], self.query_size)
        return (keys @ query[:, :, None])[:, :, 0]
