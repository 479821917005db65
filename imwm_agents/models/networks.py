"""The container of everything that an agent learns. No other module tests the world model's type."""

import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from imwm_agents.models.action_normalizer import ActionNormalizer
from imwm_agents.models.compact import CompactDynamics
from imwm_agents.models.config import ModelConfig
from imwm_agents.models.contact import ContactModel
from imwm_agents.models.encoders.heads import EncoderHeads
from imwm_agents.models.encoders.keypoint import KeypointEncoder
from imwm_agents.models.encoders.predictive import ChangeDecoder, PredictiveEncoder
from imwm_agents.models.encoders.robust import RobustEncoder
from imwm_agents.models.external import ExternalDynamics, validate_world_model
from imwm_agents.models.fusion import InputFusion
from imwm_agents.models.intuition import PROJECTION_SIZE, IntuitionModel
from imwm_agents.models.layers import split_halves
from imwm_agents.models.lewm import LeWM, LeWMConfig
from imwm_agents.models.proposal import ActionProposal
from imwm_agents.models.protocols import ActionStatistics, Encoding, History, WorldModel
from imwm_agents.models.retrieval import DemonstrationBank
from imwm_agents.models.setpoints import SetpointModel
from imwm_agents.models.subgoal import SubgoalModel
from imwm_envs.spaces import FRAME_KEY

MAX_ELEMENT_COUNT = 2**29  # 2 GB of float32
MAX_IMAGE_ELEMENT_COUNT = 2**26
MAX_INPUT_COUNT = 64
MAX_STATE_SIZE = 4096

type InputShapes = Mapping[str, tuple[int, ...]]


class WorldModelKind(Enum):
    COMPACT = auto()
    TRAINED_LEWM = auto()  # `learn` trains it
    FROZEN_LEWM = auto()
    CUSTOM = auto()  # a user's class: frozen, and neither saved nor compiled


class Networks(nn.Module):
    """An agent's models, as siblings. Create it with `build_networks`.

    :param action_bounds: (2, action size), the lowest and the highest action.
    :param world_model: None for the compact model, the sizes of a LeWM to train, or a frozen model.
    :param input_shapes: the shapes of the inputs beside the first camera, by key.
    """

    encoder: RobustEncoder | KeypointEncoder | PredictiveEncoder
    """The first camera's."""
    encoder_heads: EncoderHeads | None
    change_decoder: ChangeDecoder | None
    """Replaces `encoder_heads` for a `PredictiveEncoder`."""
    fusion: InputFusion | None
    """None if the first camera is the only input."""
    setpoints: SetpointModel | None
    """If present, `action_normalizer` and all models see one increment as a block's only action."""
    teacher: KeypointEncoder | None
    """The encoder from which a `RobustEncoder` is distilled. Planning never runs it."""
    dynamics: CompactDynamics | ExternalDynamics
    contact_model: ContactModel | None
    """None unless the compact dynamics predict the features of a single camera."""
    gate_statistics: Tensor
    """1 once training has finished, then the fields of `planning.gate.Gate`."""

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        action_bounds: Tensor,
        config: ModelConfig,
        world_model: WorldModel | LeWMConfig | None,
        input_shapes: InputShapes,
    ) -> None:
        super().__init__()
        self.image_shape = image_shape
        self.input_shapes = dict(input_shapes)
        self.config = config
        action_size = action_bounds.shape[1]
        self.setpoints = None
        self.action_normalizer = ActionNormalizer(action_bounds, config.block_length)
        if config.setpoint_actions:
            self.setpoints = SetpointModel(action_bounds, get_state_size(input_shapes), config.block_length)
            self.action_normalizer = ActionNormalizer(action_bounds - action_bounds.flip(0), block_length=1)
        block_size = self.action_normalizer.block_size
        if isinstance(world_model, LeWMConfig):
            self.kind = WorldModelKind.TRAINED_LEWM
            world_model = LeWM(world_model, image_shape, block_size, config.block_length)
        elif world_model is None:
            self.kind = WorldModelKind.COMPACT
        else:
            self.kind = WorldModelKind.FROZEN_LEWM if type(world_model) is LeWM else WorldModelKind.CUSTOM
        encoder_class = RobustEncoder if config.robust_encoder else KeypointEncoder
        self.encoder = (PredictiveEncoder if config.predictive_encoder else encoder_class)(image_shape, config)
        has_teacher = isinstance(self.encoder, RobustEncoder)
        self.register_module("teacher", KeypointEncoder(image_shape, config) if has_teacher else None)
        self.fusion = InputFusion(input_shapes, action_size, config) if input_shapes else None
        self.feature_size = feature_size = (self.fusion or self.encoder).output_size
        self.encoder_heads = self.change_decoder = None
        if config.predictive_encoder:
            self.change_decoder = ChangeDecoder(image_shape[2], feature_size)
        else:
            self.encoder_heads = EncoderHeads(self.encoder.working_shape, config.num_keypoints, block_size)
        if world_model is None:
            self.dynamics = CompactDynamics(feature_size, block_size, config)
        else:
            self.dynamics = ExternalDynamics(world_model)
        intuition_encoder = None if input_shapes else encoder_class(image_shape, config)
        self.intuition = IntuitionModel(intuition_encoder, feature_size, action_size, config)
        self.proposal = ActionProposal(feature_size, block_size, config)
        self.bank = DemonstrationBank(config.bank_size, PROJECTION_SIZE, (config.horizon, block_size))
        self.subgoal_model = SubgoalModel(feature_size, block_size, config)
        self.contact_model = ContactModel(feature_size) if world_model is None and not input_shapes else None
        self.register_buffer("gate_statistics", torch.zeros(4))

    @property
    def device(self) -> torch.device:
        return self.action_normalizer.mean.device

    @property
    def action_bounds(self) -> Tensor:
        """(2, action size), in the environment's units."""
        return (self.setpoints or self.action_normalizer).bounds

    @property
    def keypoint_encoder(self) -> KeypointEncoder:
        """The encoder that `encoder_heads` belong to."""
        encoder = self.teacher or self.encoder
        assert isinstance(encoder, KeypointEncoder)
        return encoder

    @property
    def world_model(self) -> WorldModel:
        """The world model, with the interface that users implement."""
        return self.dynamics.model if isinstance(self.dynamics, ExternalDynamics) else CompactWorldModel(self)

    @property
    def compact_dynamics(self) -> CompactDynamics | None:
        return self.dynamics if isinstance(self.dynamics, CompactDynamics) else None

    @property
    def lewm(self) -> LeWM | None:
        """The world model, if it is exactly a `LeWM`."""
        model = self.world_model
        return model if type(model) is LeWM else None

    @property
    def frozen_dynamics(self) -> ExternalDynamics | None:
        """The adapter of a world model that `learn` does not train."""
        is_frozen = self.kind is not WorldModelKind.TRAINED_LEWM
        return self.dynamics if is_frozen and isinstance(self.dynamics, ExternalDynamics) else None

    @property
    def can_correct(self) -> bool:
        """Whether one plan can make a new contact with an object, as with a push, but not with a pick and place."""
        model = self.contact_model
        return model is not None and model.has_object and bool(model.rest_duration < self.config.horizon)

    def get_encoders(self) -> dict[str, Any]:
        """Every input's encoder by key, the first camera's first."""
        further_encoders = self.fusion.encoders if self.fusion else ()
        return {FRAME_KEY: self.encoder, **dict(zip(self.input_shapes, further_encoders, strict=True))}

    def rebuild(self, config: ModelConfig, seed: int) -> Networks:
        """Untrained networks with the compact world model, for the same inputs and actions."""
        networks = build_networks(self.image_shape, self.action_bounds.cpu(), config, None, seed, self.input_shapes)
        return networks.to(self.device)

    def set_encoder_type(self, robust_encoder: bool) -> None:
        """Replace the encoders by untrained ones of that type, unless they already have it."""
        if robust_encoder == self.config.robust_encoder:
            return
        self.config = replace(self.config, robust_encoder=robust_encoder)
        source = self.rebuild(self.config, seed=0)
        self.encoder = source.encoder
        self.teacher = source.teacher
        self.intuition.encoder = source.intuition.encoder

    def encode(self, images: Tensor) -> Encoding:
        """Encode uint8 images (B, height, width, channels)."""
        if self.fusion is not None:
            raise ValueError(f"Images alone cannot be encoded: the agent also reads {list(self.input_shapes)}.")
        features = self.encoder(images)
        return Encoding(features, self.dynamics.compute_latent(images, features))

    def encode_with_goals(self, images: Tensor, inputs: tuple[Tensor, ...], block_counts: Tensor) -> Encoding:
        """Encode B observations and then their B goals, which are completed where inputs are absent.

        :param images: the first camera's frames, followed by its goals.
        :param inputs: empty, or each further input's present value and goal (B, 2, ...), then the mask (B, inputs) of
            the goals that are known, then the setpoints (B, action size).
        :param block_counts: (B,), the blocks that remain until each goal.
        """
        if self.fusion is None:
            return self.encode(images)
        *pairs, goal_mask, setpoints = inputs
        values = [torch.cat(pair.unbind(dim=1)) for pair in pairs]
        input_codes = [encoder(value) for encoder, value in zip(self.fusion.encoders, values, strict=True)]
        codes, goal_codes = split_halves(torch.cat([self.encoder(images), *input_codes], dim=1))
        goal_codes, setpoint_offsets, _ = self.fusion.complete_goal(codes, goal_codes, goal_mask, block_counts)
        if self.setpoints is not None:
            _, goal_states = split_halves(concatenate_states(values))
            goal_setpoint_codes = self.setpoints.encoder(self.setpoints.estimate_setpoints(goal_states))
            codes = torch.cat([codes, self.setpoints.encoder(setpoints)], dim=1)
            goal_codes = torch.cat([goal_codes, goal_setpoint_codes + setpoint_offsets], dim=1)
        features = self.fusion.compute_features(torch.cat([codes, goal_codes]))
        return Encoding(features, self.dynamics.compute_latent(images, features))

    def compute_goal_weights(self, inputs: Sequence[Tensor], features: Tensor, known_only: bool = False) -> Tensor:
        """`InputFusion.compute_goal_weights` for the `inputs` of `encode_with_goals`; (B, 0) with a single input."""
        if self.fusion is None:
            return features[:, :0]
        *_, goal_mask, _ = inputs
        return self.fusion.compute_goal_weights(goal_mask, known_only)

    def compute_goal_error(self, latents: Tensor, goal: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean squared error (B, S) between predicted latents (B, S, D) and the goal's latent (B, D).

        :param weights: (B, F), of the features and of their drift. They apply only with several inputs.
        """
        errors = (self.dynamics.scale_latent(latents) - self.dynamics.scale_latent(goal)[:, None]).square()
        if self.fusion is not None and weights is not None:
            errors = errors * torch.cat([weights, weights], dim=1)[:, None]
        return errors.mean(dim=2)

    def retrieve_chunks(self, start: Tensor, goal: Tensor) -> Tensor:
        """The intuition encoder's features (B, F) to the nearest demonstration's chunk (B, H, A)."""
        return self.bank.retrieve_chunks(*self.intuition.projector(torch.stack([start, goal])).unbind())

    def decode_image(self, features: Tensor, images: Tensor, image_features: Tensor) -> Tensor:
        """The first camera's blurred, half-size uint8 images of `features` (B, F).

        :param images: earlier frames of the same scenes, whose features are `image_features`.
        """
        if isinstance(self.encoder, PredictiveEncoder):
            assert self.change_decoder is not None
            planes = self.change_decoder(self.encoder.resize_images(images), image_features, features)
            return (255 * planes).round().byte().permute(0, 2, 3, 1).contiguous()
        assert self.encoder_heads is not None
        keypoints = self.encoder.estimate_keypoints(features[:, : self.encoder.output_size], images)
        return self.encoder_heads.decode_image(keypoints, self.keypoint_encoder.background[None])


@dataclass(frozen=True)
class CompactWorldModel:
    """The encoder, the action normalizer and the compact dynamics of `networks`, as one `WorldModel`."""

    networks: Networks

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.networks.image_shape

    @property
    def block_length(self) -> int:
        return self.networks.config.block_length

    @property
    def action_statistics(self) -> ActionStatistics:
        return self.networks.action_normalizer.statistics

    def encode(self, images: Tensor) -> Tensor:
        return self.networks.encode(images).latent

    def rollout(self, latent: Tensor, actions: Tensor, history: History | None = None) -> Tensor:
        dynamics = self.networks.compact_dynamics
        assert dynamics is not None
        history_features = dynamics.get_history_features(latent, history)
        actions = self.networks.action_normalizer.clip_blocks(actions)  # as they are when they are executed
        return dynamics.rollout_trajectory(latent[:, : dynamics.feature_size], history_features, actions)[-1]


class _SkipInitialization(TorchFunctionMode):
    """Skips the layers' random initialization, whose meta kernel takes half a second to import."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.init.kaiming_uniform_, nn.init.uniform_):
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def count_elements(
    image_shape: tuple[int, int, int],
    action_bounds: Tensor,
    config: ModelConfig,
    lewm_config: LeWMConfig | None,
    input_shapes: InputShapes,
) -> int:
    """The number of stored elements in networks of these sizes, computed without allocating them."""
    for name, shape in (("image_shape", image_shape), *input_shapes.items()):
        if not 0 < math.prod(shape) <= MAX_IMAGE_ELEMENT_COUNT:
            raise ValueError(f"{name} must have 1 to {MAX_IMAGE_ELEMENT_COUNT:,} elements, got {shape}.")
    _validate_inputs(input_shapes, config)
    with torch.device("meta"), _SkipInitialization():
        networks = Networks(image_shape, action_bounds, config, lewm_config, input_shapes)
    return sum(tensor.numel() for tensor in networks.state_dict().values())


def _validate_inputs(input_shapes: InputShapes, config: ModelConfig) -> None:
    state_size = get_state_size(input_shapes)
    if len(input_shapes) > MAX_INPUT_COUNT or state_size > MAX_STATE_SIZE:
        raise ValueError(
            f"An agent takes at most {MAX_INPUT_COUNT} further inputs and {MAX_STATE_SIZE} state coordinates, "
            f"got {len(input_shapes)} and {state_size}."
        )
    if config.predictive_encoder and not input_shapes:
        raise ValueError("predictive_encoder=True requires observation_keys with a further input, got none.")
    if config.setpoint_actions and not state_size:
        raise ValueError("setpoint_actions=True requires observation_keys with a state vector, got none.")


def get_state_size(input_shapes: InputShapes) -> int:
    """The size of all vectors together."""
    return sum(shape[0] for shape in input_shapes.values() if len(shape) == 1)


def concatenate_states(values: Iterable[Tensor]) -> Tensor:
    """The vectors (B, size) among the further inputs' values, as one."""
    return torch.cat([value for value in values if value.ndim == 2], dim=1)


def format_sizes(config: ModelConfig, lewm_config: LeWMConfig | None) -> str:
    """The parameters on which `count_elements` depends, for an error message."""
    return f"model={config}" if lewm_config is None else f"model={config} with world_model={lewm_config}"


def build_networks(
    image_shape: tuple[int, int, int],
    action_bounds: Tensor,
    config: ModelConfig,
    world_model: WorldModel | LeWMConfig | None,
    seed: int,
    input_shapes: InputShapes | None = None,
) -> Networks:
    """Validate the sizes and create `Networks` whose initial weights depend only on `seed`."""
    input_shapes = input_shapes or {}
    if input_shapes and world_model is not None:
        raise ValueError(
            f"A LeWM or a custom world_model reads one camera, got the further observation_keys {list(input_shapes)}. "
            "Omit world_model, or those keys."
        )
    lewm_config = world_model if isinstance(world_model, LeWMConfig) else None
    if world_model is not None and not isinstance(world_model, LeWMConfig):
        validate_world_model(world_model)
        config = replace(config, block_length=world_model.block_length)
    element_count = count_elements(image_shape, action_bounds, config, lewm_config, input_shapes)
    if element_count > MAX_ELEMENT_COUNT:
        raise ValueError(
            f"{format_sizes(config, lewm_config)} requires {element_count:,} weights; "
            f"expected at most {MAX_ELEMENT_COUNT:,}."
        )
    # The layers initialize from the global generator. Inference tensors could not be trained.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        networks = Networks(image_shape, action_bounds.clone(), config, world_model, input_shapes)
        if isinstance(networks.dynamics, ExternalDynamics):
            networks.dynamics.infer_latent_size(image_shape, networks.action_normalizer)
    return networks


def infer_model_config(networks: Networks, tensor_names: Collection[str]) -> ModelConfig:
    """`networks.config` with the types of encoder and of actions to which these tensors belong."""
    config = networks.config
    if networks.fusion is not None and "fusion.mean" in tensor_names:
        is_predictive = "change_decoder.image_conv.weight" in tensor_names
        config = replace(config, predictive_encoder=is_predictive, setpoint_actions="setpoints.bounds" in tensor_names)
    for name, is_robust in (("encoder.background", False), ("encoder.offset_weight", True)):
        if name in tensor_names:
            config = replace(config, robust_encoder=is_robust)
    return config


def hash_weights(module: nn.Module) -> str:
    """The SHA-256 of the names and values in `module.state_dict()`."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode() + tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
