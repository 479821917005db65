"""The SB3 policy: it validates observations, and carries each environment's plan between calls."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from io import BufferedIOBase
from itertools import starmap
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from imwm_agents.checkpoint.metadata import AgentMetadata
from imwm_agents.checkpoint.pretrained import resolve_checkpoint_path
from imwm_agents.checkpoint.serialization import Checkpoint, get_action_bounds, load_checkpoint, save_checkpoint
from imwm_agents.models import LeWMConfig, ModelConfig, Networks, Rollout, WorldModel
from imwm_agents.models.config import choose_model_config
from imwm_agents.models.layers import split_halves
from imwm_agents.models.networks import build_networks
from imwm_agents.observations import (
    FurtherInputs,
    describe_shape_mismatch,
    ensure_channel_axis,
    get_image_shape,
    get_input_shapes,
    is_resizable,
    read_inputs,
    read_observation,
)
from imwm_agents.plan import Plan, PlanBatch, convert_actions, describe_plans
from imwm_agents.planning.backends.selection import compute_fingerprint
from imwm_agents.planning.config import PlannerConfig, get_planner_config
from imwm_agents.planning.episode_detection import InterleavingDetector
from imwm_agents.planning.episode_state import (
    EpisodeState,
    create_episode_state,
    detect_episode_starts,
    validate_state,
)
from imwm_agents.planning.gate import Calibration, Gate, GateScores, compute_gate_scores, get_gate, set_gate
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.scheduler import Scheduler
from imwm_agents.utils.devices import resolve_device
from imwm_agents.utils.files import PathOrBuffer
from imwm_agents.utils.validation import validate_integer
from imwm_envs.spaces import FRAME_KEY, make_pixel_goal_space

MAX_SEED = 2**63 - 1
GATE_BATCH_SIZE = 64


class IMWMPolicy(BasePolicy):
    """Plans from a frame and a goal image. It also works without an `IMWMAgent`.

    :param planner: a named planner, or its settings.
    :param seed: determines the initial weights and the planner's noise.
    :param world_model: None for the compact model, a `LeWMConfig` to train, or a frozen model.
    :param observation_keys: the inputs. "observation" is the first camera.
    :param networks: existing networks, in place of new ones built from `model`, `world_model` and `observation_keys`.
    """

    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        model: ModelConfig | None = None,
        planner: str | PlannerConfig = "paper",
        seed: int = 0,
        world_model: WorldModel | LeWMConfig | None = None,
        *,
        observation_keys: Sequence[str] = (FRAME_KEY,),
        networks: Networks | None = None,
    ) -> None:
        super().__init__(observation_space, action_space)
        if not (isinstance(action_space, spaces.Box) and action_space.is_bounded()):
            raise ValueError(f"action_space must be a bounded Box, got {action_space}.")
        self._scheduler: Scheduler | None = None
        self._fingerprint: list[object] = []
        self._planner_rollout: Rollout | None = None
        self.planner = get_planner_config(planner)
        self.seed = seed
        self.metadata = AgentMetadata()
        self.image_shape = get_image_shape(observation_space)
        self.rollout: Rollout | None = None  # replaces the world model's, as oracle dynamics do
        if networks is None:
            image_shape = ensure_channel_axis(self.image_shape)
            input_shapes = get_input_shapes(observation_space, observation_keys)
            bounds = get_action_bounds(action_space)
            model = model or choose_model_config(input_shapes, bounds.shape[1])
            networks = build_networks(image_shape, bounds, model, world_model, self.seed, input_shapes)
        self.networks = networks
        self._state: EpisodeState | None = None
        self._interleaving_detector = InterleavingDetector()

    @property
    def seed(self) -> int:
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        validate_integer("seed", seed, 0, MAX_SEED)
        self._seed = int(seed)

    @property
    def observation_keys(self) -> tuple[str, ...]:
        return (FRAME_KEY, *self.networks.input_shapes)

    @property
    def gate(self) -> Gate | None:
        """`r_inv`, `r_lag` and `recipe`. None until training has finished."""
        return get_gate(self.networks)

    @property
    def planner(self) -> PlannerConfig:
        """The planner's settings. Assign a `PlannerConfig` or a name to change them."""
        return self._planner_config

    @planner.setter
    def planner(self, planner: str | PlannerConfig) -> None:
        self._planner_config = get_planner_config(planner)
        if self._scheduler is not None:
            self.compile_planner()

    def with_planner(
        self, planner: str | PlannerConfig, *, seed: int | None = None, rollout: Rollout | None = None
    ) -> Self:
        """A policy that shares these networks, with other settings and no episode in progress."""
        policy = type(self)(
            self.observation_space,
            self.action_space,
            planner=planner,
            seed=self.seed if seed is None else seed,
            networks=self.networks,
        )
        policy.metadata = self.metadata
        policy.rollout = rollout
        return policy

    def compile_planner(self, *, force: bool = True) -> None:
        """Build the planner from the current weights, so that no later `predict` waits for a compilation.

        `load`, `learn` and `evaluate` call this. Call it after a write through a tensor's `.data`, which is undetected.

        :param force: also rebuild a planner whose networks show no change.
        """
        if force:
            self._scheduler = None
        self._get_scheduler(validate_networks=True)

    def _get_scheduler(self, validate_networks: bool) -> Scheduler:
        """The long-lived scheduler and its planner, rebuilt if what they depend on has changed."""
        fingerprint = compute_fingerprint(self.networks) if validate_networks else self._fingerprint
        if self._scheduler is None or fingerprint != self._fingerprint or self.rollout is not self._planner_rollout:
            planner = Planner(self.networks, self.planner, self.rollout)
            planner.compile()
            self._scheduler = Scheduler(planner)
            self._fingerprint = fingerprint
            self._planner_rollout = self.rollout
        return self._scheduler

    def __getstate__(self) -> dict[str, Any]:
        # Sessions and CUDA graphs cannot be pickled, and the detector holds megabytes of earlier images.
        return super().__getstate__() | {"_scheduler": None, "_interleaving_detector": InterleavingDetector()}

    def reset(self) -> None:
        """Discard the plans that `predict` keeps when it is called without `state`."""
        self._state = None
        self._interleaving_detector = InterleavingDetector()

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        """The next action for one observation or a batch, and the new state. `deterministic` has no effect."""
        frames, goals, inputs, is_batch = self._read_observation(observation)
        if episode_start is not None:
            episode_start = np.asarray(episode_start, bool).ravel()
            if len(episode_start) != len(frames):
                raise ValueError(f"episode_start must have {len(frames)} flags, got {len(episode_start)}.")
        current_state = self._resolve_state(state, frames, goals, episode_start)
        if inputs.pairs:
            scheduler = self._get_scheduler(validate_networks=False)
            current_state = scheduler.detect_goal_changes(current_state, inputs, can_restart=episode_start is None)
        current_state = detect_episode_starts(current_state, frames, goals, episode_start)
        scheduler = self._get_scheduler(validate_networks=not all(current_state.step.tolist()))
        actions, next_state = scheduler.pop_actions(scheduler.replan(current_state, frames, goals, inputs, self.seed))
        if state is None:
            self._state = next_state
        elif state is self._state:  # the caller continues this episode, so the policy's copy would become stale
            self.reset()
        actions = convert_actions(actions, self.action_space)
        return actions if is_batch else actions[0], next_state

    def compute_plan(self, observation: Any) -> Plan | PlanBatch:
        """The plan with which an episode would start from one observation, or from each of a batch.

        It changes no episode's state.
        """
        frames, goals, inputs, is_batch = self._read_observation(observation)
        scheduler = self._get_scheduler(validate_networks=True)
        state = detect_episode_starts(create_episode_state(self.networks, goals), frames, goals, None)
        state = scheduler.replan(state, frames, goals, inputs, self.seed)
        plans = describe_plans(scheduler.planner, state, frames, scheduler.convert_inputs(inputs), self.action_space)
        return plans if is_batch else plans[0]

    def _read_observation(self, observation: Any) -> tuple[np.ndarray, np.ndarray, FurtherInputs, bool]:
        networks = self.networks
        frames, goals, is_batch = read_observation(observation, self.image_shape, bilinear=networks.lewm is not None)
        return frames, goals, read_inputs(observation, networks.input_shapes, len(frames)), is_batch

    def _resolve_state(
        self, state: Any, frames: np.ndarray, goals: np.ndarray, episode_start: np.ndarray | None
    ) -> EpisodeState:
        if state is not None:
            return validate_state(state, len(frames), self.networks.device)
        if episode_start is not None and episode_start.all():
            self.reset()
        self._interleaving_detector.record_call(frames, goals)
        if self._state is None or len(self._state.step) != len(frames):
            return create_episode_state(self.networks, goals)
        return validate_state(self._state, len(frames), self.networks.device)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return torch.from_numpy(self.predict(observation)[0]).to(self.device)

    def calibrate(self, observation: Any) -> Gate:
        """Measure the gate on the first observations of a batch of episodes, and store it if the batch is conclusive.

        :return: the gate in effect afterwards, whose `calibration` holds the batch's intervals.
        """
        scores = self._compute_gate_scores(observation)
        calibration = Calibration.from_scores(scores)
        if calibration.is_conclusive:
            set_gate(self.networks, Gate.from_scores(scores))
            self.compile_planner()
        else:
            warnings.warn(
                f"calibrate kept the stored {self.gate}: {calibration} allow several recipes. Pass more episodes.",
                stacklevel=2,
            )
        assert self.gate is not None
        return replace(self.gate, calibration=calibration)

    def measure_gate(self, observation: Any) -> Gate:
        """The gate by the paper's rule, from the first observations of a batch of episodes. It is not stored."""
        return Gate.from_scores(self._compute_gate_scores(observation))

    def _compute_gate_scores(self, observation: Any) -> GateScores:
        if self.gate is None:
            raise RuntimeError("The gate needs the demonstration bank, which is empty until learn() has finished.")
        frames, goals, inputs, _ = self._read_observation(observation)
        tensors = [torch.tensor(frames), torch.tensor(goals)]
        if inputs.pairs:
            tensors += self._get_scheduler(validate_networks=True).convert_inputs(inputs)
        batches = zip(*(tensor.to(self.device).split(GATE_BATCH_SIZE) for tensor in tensors), strict=True)
        return compute_gate_scores(self.networks, starmap(self._encode_for_intuition, batches), self.seed)

    def _encode_for_intuition(self, frames: Tensor, goals: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        networks = self.networks
        if (encoder := networks.intuition.encoder) is not None:
            return encoder(frames), encoder(goals)
        block_counts = torch.full((len(frames),), networks.config.horizon, device=self.device)
        return split_halves(networks.encode_with_goals(torch.cat([frames, goals]), inputs, block_counts).features)

    def validate_task(self, source: str, task: str | None, visuals: str | None) -> None:
        """Raise `ValueError` if `source` is of another built-in task or render style than this policy."""
        self.metadata.validate_task(source, task, visuals)

    def validate_observation_space(self, space: spaces.Space) -> None:
        """Raise `ValueError` unless `predict` accepts the observations of `space`."""
        shape = get_image_shape(space)
        if not is_resizable(shape, self.image_shape):
            raise ValueError(describe_shape_mismatch("The image space of env", shape, self.image_shape))
        for key, shape in get_input_shapes(space, self.observation_keys).items():
            expected_shape = self.networks.input_shapes[key]
            if shape != expected_shape and not (len(shape) > 1 and is_resizable(shape, expected_shape)):
                raise ValueError(f"The space of {key!r} in env must have the shape {expected_shape}, got {shape}.")

    def save(self, path: PathOrBuffer) -> None:
        save_checkpoint(path, self.get_checkpoint())

    def get_checkpoint(self) -> Checkpoint:
        return Checkpoint(self.networks, self.metadata, self.image_shape, self.action_space, self.seed)

    @classmethod
    def load(
        cls,
        path: PathOrBuffer,
        device: torch.device | str = "auto",
        *,
        planner: str | PlannerConfig = "paper",
        seed: int | None = None,
        world_model: WorldModel | None = None,
        revision: str | None = None,
    ) -> Self:
        """Load a pretrained agent by name, a saved one, or an `hf://` id. `seed=None` keeps the saved seed."""
        file = path if isinstance(path, BufferedIOBase) else resolve_checkpoint_path(path, revision)
        planner = get_planner_config(planner)
        device = resolve_device(device)
        checkpoint = load_checkpoint(file, world_model)
        input_shapes = {key: _move_channels_first(shape) for key, shape in checkpoint.networks.input_shapes.items()}
        policy = cls(
            make_pixel_goal_space(_move_channels_first(checkpoint.image_shape), input_shapes),
            checkpoint.action_space,
            planner=planner,
            seed=checkpoint.seed if seed is None else seed,
            networks=checkpoint.networks.to(device),
        )
        policy.metadata = checkpoint.metadata
        if policy.gate is None:
            warnings.warn(_describe_unfinished_training(file, policy.metadata), stacklevel=2)
        policy.compile_planner()
        return policy


def _move_channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The layout that SB3's algorithms store."""
    return (*shape[2:], *shape[:2])


def _describe_unfinished_training(file: PathOrBuffer, metadata: AgentMetadata) -> str:
    progress = "before training"
    if metadata.training:
        record = metadata.training[-1]
        progress = f"during training, at step {record.steps_done:,} of {sum(record.steps.values()):,}"
    return (
        f"{file} was saved {progress}. It has no gate, so every planner uses the world model alone and reaches "
        "fewer goals. Use the agent that is saved after learn() returns."
    )
