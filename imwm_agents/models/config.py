"""The sizes of the networks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from imwm_agents.models.layers import GLU_ACTIVATIONS
from imwm_agents.utils.validation import validate_integer

MAX_SIZES = {
    "num_keypoints": 1024,
    "resolution": 2048,
    "width": 16_384,
    "depth": 128,
    "block_length": 256,
    "horizon": 256,
    "bank_size": 4_000_000,
    "num_proposals": 4096,
    "predictor_width": 16_384,
    "predictor_hidden_size": 16_384,
    "predictor_depth": 128,
}
DATA_DEPENDENT_FIELDS = ("predictive_encoder", "setpoint_actions")
MAX_PROPOSAL_OUTPUT_SIZE = 4096
MIN_PROPOSAL_COUNT = 4
WIDTH_PER_FEATURE = 1.25
WIDTH_MULTIPLE = 32


@dataclass(frozen=True)
class ModelConfig:
    """The sizes of an agent's networks."""

    num_keypoints: int = 12
    """Keypoints that each encoder detects."""
    resolution: int = 64
    """The encoders resize each image to the area of a square with this side."""
    width: int = 128
    """Hidden units per layer in the proposal, the subgoal model and the intuition model's query network."""
    depth: int = 3
    """Residual layers in those networks."""
    block_length: int = 5
    """Environment steps per action block."""
    horizon: int = 5
    """Action blocks per plan."""
    bank_size: int = 3000
    """Demonstration windows stored for retrieval."""
    num_proposals: int = 24
    """Alternative chunks that the proposal outputs."""
    predictor_width: int = 64
    """Width of the residual stream in the compact model's predictor, where a search spends most of its time."""
    predictor_hidden_size: int = 96
    """Gated linear units per layer of the predictor."""
    predictor_depth: int = 4
    """Residual layers of the predictor."""
    predictor_activation: str = "silu"
    """Activation of those units: "silu", or "sigmoid", which needs twice the weights for the same error."""
    robust_encoder: bool = True
    """Distill the keypoint encoder into one that tolerates a changing camera. False keeps the keypoint encoder, which
    trains faster but subtracts one stored background, so that it needs the demonstrations' exact camera and scene."""
    predictive_encoder: bool | None = None
    """With several inputs, train the first camera's encoder as those of further cameras are: to predict the robot's
    motion. None does so if the demonstrations are few, or have no static background."""
    setpoint_actions: bool | None = None
    """Treat actions as absolute targets for a state vector's coordinates, and plan one increment per block. None does
    so if the demonstrations' actions follow such a vector."""

    def __post_init__(self) -> None:
        for name, maximum in MAX_SIZES.items():
            validate_integer(name, getattr(self, name), 1, maximum)
            object.__setattr__(self, name, int(getattr(self, name)))  # JSON cannot store a NumPy integer
        if self.predictor_activation not in GLU_ACTIVATIONS:
            raise ValueError(
                f"predictor_activation must be one of {list(GLU_ACTIVATIONS)}, got {self.predictor_activation!r}."
            )
        if not isinstance(self.robust_encoder, bool):
            raise ValueError(f"robust_encoder must be True or False, got {self.robust_encoder!r}.")
        for name in DATA_DEPENDENT_FIELDS:
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True, False or None, got {getattr(self, name)!r}.")
        if self.setpoint_actions and self.horizon < 2:
            raise ValueError("setpoint_actions=True requires horizon >= 2, got 1.")
        if self.horizon * self.block_length < 2:
            raise ValueError(
                "horizon * block_length must be >= 2, got 1: the intuition score compares successive actions."
            )

    @property
    def feature_size(self) -> int:
        """The number of features that an encoder outputs per image."""
        return 2 * self.num_keypoints


def choose_model_config(input_shapes: Mapping[str, tuple[int, ...]], action_size: int) -> ModelConfig:
    """The default sizes, with a wider predictor for further inputs and fewer proposals for many action coordinates."""
    config = ModelConfig()
    chunk_size = config.horizon * config.block_length * action_size
    proposal_count = min(max(MAX_PROPOSAL_OUTPUT_SIZE // chunk_size, MIN_PROPOSAL_COUNT), config.num_proposals)
    sizes = [shape[0] if len(shape) == 1 else config.feature_size for shape in input_shapes.values()]
    feature_size = config.feature_size + sum(sizes) + action_size * bool(sizes)  # there may be a setpoint
    width = max(WIDTH_MULTIPLE * math.ceil(WIDTH_PER_FEATURE * feature_size / WIDTH_MULTIPLE), config.predictor_width)
    hidden_size = width * config.predictor_hidden_size // config.predictor_width
    return replace(config, num_proposals=proposal_count, predictor_width=width, predictor_hidden_size=hidden_size)
