"""LeWM's predictor. It processes one frame at a time with a key-value cache. N is the number of sequences."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.lewm.config import LeWMConfig
from imwm_agents.models.lewm.vit import create_embedding

QUERY, KEY, VALUE = range(3)  # their order in `qkv`


class _Modulation(NamedTuple):
    """The adaptive layer norm parameters that one action block gives to a layer's attention or MLP."""

    shift: Tensor
    scale: Tensor
    gate: Tensor


@dataclass
class _LayerCache:
    """One layer's keys and values.

    Softmax is invariant to a shift, so keys and values are stored relative to the first frame's. That frame then needs
    neither: its attention output is one small product, with `value_output_weight`.
    """

    value_output_weight: Tensor
    """The product of the value and output projections."""
    first_token: Tensor = field(init=False)
    """The first frame's normalized token."""
    first_output: Tensor = field(init=False)
    """The first frame's attention output."""
    entries: list[tuple[Tensor, Tensor]] = field(init=False)
    """The relative key and value of each later frame."""


type KeyValueCache = list[_LayerCache]
type Conditioning = list[tuple[_Modulation, _Modulation]]


class Predictor(nn.Module):
    """A causal transformer over latents, conditioned on action blocks."""

    layers: list[_Layer]

    def __init__(self, block_size: int, config: LeWMConfig) -> None:
        super().__init__()
        self.actions = nn.Sequential(
            nn.Linear(block_size, config.action_bottleneck),
            nn.Linear(config.action_bottleneck, config.action_mlp),
            nn.SiLU(),
            nn.Linear(config.action_mlp, config.latent_size),
        )
        self.position_embedding = create_embedding(config.context, config.latent_size, std=1)
        self.input_projection = _make_projection(config.latent_size, config.predictor_width)
        self.condition_projection = _make_projection(config.latent_size, config.predictor_width)
        self.add_module("layers", nn.ModuleList(_Layer(config) for _ in range(config.predictor_depth)))
        self.norm = nn.LayerNorm(config.predictor_width)
        self.output_projection = _make_projection(config.predictor_width, config.predictor_output)

    def create_cache(self) -> KeyValueCache:
        return [_LayerCache(layer.out.weight @ layer.qkv.weight.chunk(3)[VALUE]) for layer in self.layers]

    def compute_conditioning(self, block: Tensor) -> Conditioning:
        """Each layer's modulations for an action block (N, A). They do not depend on its position."""
        condition = F.silu(self.condition_projection(self.actions(block)))
        return [layer.compute_modulations(condition) for layer in self.layers]

    def encode_token(
        self, cache: KeyValueCache, position: int, latent: Tensor, conditioning: Conditioning
    ) -> tuple[Tensor, Tensor]:
        """Append a latent (N, D) to the cache, and return the last layer's input, plain and normalized."""
        token = self.input_projection(latent + self.position_embedding[0, position])
        for layer, layer_cache, (attention, mlp) in zip(self.layers, cache, conditioning, strict=True):
            normalized = layer.append_to_cache(token, attention, layer_cache, position)
            if layer_cache is not cache[-1]:  # only `predict` needs the last layer's output
                token = layer(token, normalized, attention, mlp, layer_cache)
        return token, normalized

    def predict(self, cache: KeyValueCache, position: int, latent: Tensor, conditioning: Conditioning) -> Tensor:
        """Append a latent (N, D) to the cache, and return the predictor's output for it."""
        token, normalized = self.encode_token(cache, position, latent, conditioning)
        return self.output_projection(self.norm(self.layers[-1](token, normalized, *conditioning[-1], cache[-1])))


class _Layer(nn.Module):
    def __init__(self, config: LeWMConfig) -> None:
        super().__init__()
        width = config.predictor_width
        self.head_count = config.predictor_heads
        self.head_size = config.predictor_head_size
        attention_size = self.head_count * self.head_size
        self.dropout = nn.Dropout(config.dropout)
        self.modulation = nn.Linear(width, 6 * width)
        for parameter in self.modulation.parameters():
            nn.init.zeros_(parameter)  # so that each layer starts as the identity
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * attention_size, bias=False)
        self.out = nn.Linear(attention_size, width)
        self.up = nn.Linear(width, config.predictor_mlp)
        self.down = nn.Linear(config.predictor_mlp, width)

    def compute_modulations(self, condition: Tensor) -> tuple[_Modulation, _Modulation]:
        """The modulations of the attention and of the MLP."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).split(self.out.out_features, 1)
        return _Modulation(shift, 1 + scale, gate), _Modulation(mlp_shift, 1 + mlp_scale, mlp_gate)

    def append_to_cache(self, token: Tensor, attention: _Modulation, cache: _LayerCache, position: int) -> Tensor:
        """Store the token's key and value, and return it normalized. Position 0 resets the cache."""
        normalized = _normalize_token(token, attention, self.attention_norm)
        if position:
            difference = normalized - cache.first_token
            cache.entries.append((self._project_heads(difference, KEY), self._project_heads(difference, VALUE)))
        else:
            cache.first_token = normalized
            cache.first_output = F.linear(normalized, cache.value_output_weight, self.out.bias)
            cache.entries = []
        return normalized

    def forward(
        self, token: Tensor, normalized: Tensor, attention: _Modulation, mlp: _Modulation, cache: _LayerCache
    ) -> Tensor:
        """The output for the token that was appended to `cache` last."""
        attention_output = cache.first_output
        if cache.entries:
            values = self._compute_attention(self._project_heads(normalized, QUERY), cache.entries)
            attention_output = attention_output + F.linear(values, self.out.weight)
        token = token.addcmul(attention.gate, self.dropout(attention_output))
        hidden = self.dropout(F.gelu(self.up(_normalize_token(token, mlp, self.mlp_norm))))
        return token.addcmul(mlp.gate, self.dropout(self.down(hidden)))

    def _project_heads(self, normalized: Tensor, projection_index: int) -> Tensor:
        """The query, key or value (N, heads, head size)."""
        weight = self.qkv.weight.split(self.out.in_features)[projection_index]
        return F.linear(normalized, weight).view(-1, self.head_count, self.head_size)

    def _compute_attention(self, query: Tensor, entries: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Library kernels are slow on sequences of two or three tokens. The first frame's score and value are 0."""
        scores = [(query * key).sum(dim=2, keepdim=True) for key, _ in entries]
        logits = torch.stack([torch.zeros_like(scores[0]), *scores]) * self.head_size**-0.5
        weights = logits.softmax(dim=0).unbind()[1:]
        values = [value for _, value in entries]
        weighted_sum = weights[0] * values[0]
        for weight, value in zip(weights[1:], values[1:], strict=True):
            weighted_sum.addcmul_(weight, value)
        return weighted_sum.flatten(1)


def _normalize_token(token: Tensor, modulation: _Modulation, norm: nn.LayerNorm) -> Tensor:
    """Normalize, modulate and normalize again, as upstream does."""
    return norm(modulation.shift.addcmul(F.layer_norm(token, norm.normalized_shape, eps=1e-6), modulation.scale))


def _make_projection(input_size: int, output_size: int) -> nn.Module:
    return nn.Identity() if input_size == output_size else nn.Linear(input_size, output_size)
