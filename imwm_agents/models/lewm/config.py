"""LeWM's sizes."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

from torch import nn

from imwm_agents.utils.validation import validate_integer

PROJECTOR_NORMS: dict[str, type[nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "none": nn.Identity}
MAX_SIZES = {
    "patch_size": 512,
    "encoder_width": 16_384,
    "encoder_depth": 128,
    "encoder_heads": 256,
    "encoder_mlp": 65_536,
    "latent_size": 16_384,
    "context": 256,
    "predictor_width": 16_384,
    "predictor_depth": 128,
    "predictor_heads": 256,
    "predictor_head_size": 1024,
    "predictor_mlp": 65_536,
    "predictor_output": 16_384,
    "projector_mlp": 65_536,
    "action_bottleneck": 16_384,
    "action_mlp": 65_536,
}


@dataclass(frozen=True)
class LeWMConfig:
    """The sizes of a LeWM. The defaults are those of the released models."""

    patch_size: int = 14
    """The side of the encoder's square patches, in pixels."""
    encoder_width: int = 192
    """The size of the encoder's tokens."""
    encoder_depth: int = 12
    """Transformer layers in the encoder."""
    encoder_heads: int = 3
    """Attention heads per encoder layer. Must divide `encoder_width`."""
    encoder_mlp: int = 768
    """Hidden units in each encoder layer's MLP."""
    latent_size: int = 192
    """The size of a frame's latent."""
    context: int = 3
    """Frames to which the predictor attends."""
    predictor_width: int = 192
    """The size of the predictor's tokens."""
    predictor_depth: int = 6
    """Transformer layers in the predictor."""
    predictor_heads: int = 16
    """Attention heads per predictor layer."""
    predictor_head_size: int = 64
    """The size of each head's query, key and value."""
    predictor_mlp: int = 2048
    """Hidden units in each predictor layer's MLP."""
    predictor_output: int = 192
    """The size of the predictor's output, before its projector."""
    projector_mlp: int = 2048
    """Hidden units in each of the two projectors."""
    projector_norm: str = "batch"
    """The projectors' normalization: "batch", "layer" or "none"."""
    action_bottleneck: int = 10
    """Outputs of the action encoder's first linear layer."""
    action_mlp: int = 768
    """Hidden units in the action encoder's MLP."""
    dropout: float = 0.1
    """The predictor's dropout probability during training."""

    def __post_init__(self) -> None:
        for name, maximum in MAX_SIZES.items():
            validate_integer(name, getattr(self, name), 1, maximum)
            object.__setattr__(self, name, int(getattr(self, name)))  # JSON cannot store a NumPy integer
        if self.encoder_width % self.encoder_heads:
            raise ValueError(f"encoder_heads must divide encoder_width={self.encoder_width}, got {self.encoder_heads}.")
        if self.projector_norm not in PROJECTOR_NORMS:
            raise ValueError(f"projector_norm must be one of {list(PROJECTOR_NORMS)}, got {self.projector_norm!r}.")
        if not isinstance(self.dropout, Real) or not 0 <= float(self.dropout) < 1:
            raise ValueError(f"dropout must be >= 0 and < 1, got {self.dropout!r}.")

    @classmethod
    def small(cls) -> Self:
        """Sizes for 64 px images, which train on a CPU in minutes."""
        return cls(
            patch_size=16,
            encoder_width=64,
            encoder_depth=2,
            encoder_heads=2,
            encoder_mlp=128,
            latent_size=8,
            predictor_width=64,
            predictor_depth=2,
            predictor_heads=2,
            predictor_head_size=32,
            predictor_mlp=128,
            predictor_output=64,
            projector_mlp=128,
            action_mlp=64,
            dropout=0.0,
        )
