"""The host's side of planning: which environments replan, in what batches, and from which setpoints."""

import copy
import hashlib
import struct
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from imwm_agents.models.encoders.vector import VectorEncoder
from imwm_agents.models.networks import concatenate_states
from imwm_agents.observations import FurtherInputs
from imwm_agents.planning.backends.base import StaticBackend, map_tensors, select_rows
from imwm_agents.planning.episode_state import EpisodeState
from imwm_agents.planning.noise import TABLE_SIZE
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.state import PlannerState, create_initial_state

# Candidates searched at once: what fits a CPU's cache, or fills a GPU.
CPU_CANDIDATE_COUNT = 2**11
GPU_CANDIDATE_COUNT = 2**15
MAX_GOAL_STATE_CHANGE = 0.5  # standard deviations that a goal vector's coordinate may move between two calls


class Scheduler:
    """Calls `planner` for the environments that are due a plan."""

    def __init__(self, planner: Planner) -> None:
        networks = planner.networks
        self.planner = planner
        self._normalizer = copy.deepcopy(networks.action_normalizer).cpu()
        self._setpoints = networks.setpoints and copy.deepcopy(networks.setpoints).cpu()
        encoders = networks.get_encoders().values()
        scales = [encoder.scale.tolist() for encoder in encoders if isinstance(encoder, VectorEncoder)]
        self._state_scale = np.concatenate([[], *scales])
        self._plan_length = networks.config.block_length * networks.config.horizon
        self._replan_period = networks.config.block_length if planner.config.replan_every_block else self._plan_length
        candidate_count = GPU_CANDIDATE_COUNT
        if networks.device.type == "cpu":  # other models are so much larger that one environment fills the cache
            candidate_count = 1 if networks.compact_dynamics is None else CPU_CANDIDATE_COUNT
        self._max_batch_size = max(candidate_count // planner.config.num_samples, 1)
        self._create_initial_state = lru_cache(maxsize=8)(partial(create_initial_state, networks))

    def detect_goal_changes(self, state: EpisodeState, inputs: FurtherInputs, can_restart: bool) -> EpisodeState:
        """Store the goal vectors. If `can_restart`, set `step` to 0 where they differ clearly from the last."""
        vectors = [
            pair[:, 1] if has_goal else np.full_like(pair[:, 1], np.nan)
            for pair, has_goal in zip(inputs.pairs, inputs.has_goal, strict=True)
            if pair.ndim == 3
        ]
        if not vectors:
            return state
        goal_state = np.concatenate(vectors, axis=1)
        is_changed = (np.abs(goal_state - state.goal_state) * self._state_scale > MAX_GOAL_STATE_CHANGE).any(axis=1)
        return state._replace(step=np.where(can_restart & is_changed, 0, state.step), goal_state=goal_state)

    def convert_inputs(self, inputs: FurtherInputs, state: EpisodeState | None = None) -> list[Tensor]:
        """The `inputs` of `Networks.encode_with_goals`, on the host. Without `state`, every episode starts."""
        if not inputs.pairs:
            return []
        pairs = [torch.from_numpy(pair) for pair in inputs.pairs]
        goal_mask = torch.tensor([[True, *inputs.has_goal]] * len(pairs[0]), dtype=torch.float32)
        setpoints = torch.zeros(len(goal_mask), self._normalizer.action_size)
        if self._setpoints is not None:
            states = concatenate_states(pair[:, 0] for pair in pairs)
            setpoints = self._setpoints.estimate_setpoints(states)
            if state is not None:
                last_actions = torch.tensor(state.last_action).clamp(*self._setpoints.bounds)
                limited = self._setpoints.limit_setpoints(last_actions, states)
                # A new goal must not release a grasp, so its episode also continues from a plausible last action.
                is_continued = torch.tensor(state.step > 0) | (limited == last_actions).all(dim=1)
                setpoints = torch.where(is_continued[:, None], limited, setpoints)
        return [*pairs, goal_mask, setpoints]

    def replan(
        self, state: EpisodeState, frames: np.ndarray, goals: np.ndarray, inputs: FurtherInputs, seed: int
    ) -> EpisodeState:
        """The state with a new plan in each environment whose `action_index` is 0."""
        steps = state.step.tolist()
        due_indices = [index for index, action_index in enumerate(state.action_index.tolist()) if not action_index]
        if not due_indices:
            return state
        planner_state = state.planner_state
        tensors = self.convert_inputs(inputs, state)
        for is_start in (True, False):
            env_indices = [index for index in due_indices if (steps[index] == 0) == is_start]
            while env_indices:
                batch_indices = env_indices[: self._max_batch_size]
                noise_offsets = [_compute_noise_offset(state, index, seed) for index in batch_indices]
                images = np.stack([frames[batch_indices], goals[batch_indices]], axis=1)
                try:
                    planner_state = self._replan_batch(
                        planner_state, batch_indices, images, noise_offsets, tensors, is_start
                    )
                    env_indices = env_indices[len(batch_indices) :]
                except torch.OutOfMemoryError:  # nothing has been written, so retry with half as many
                    if len(batch_indices) == 1:
                        raise
                    self._max_batch_size = len(batch_indices) // 2
        blocks = planner_state.plan.cpu()  # the only synchronization with a GPU
        steps = self._normalizer.denormalize(blocks.view(len(blocks), -1, self._normalizer.action_size))
        actions = steps.numpy()
        if self._setpoints is not None:  # the other environments' plans started from earlier setpoints
            actions = state.actions.copy()
            actions[due_indices] = self._setpoints.interpolate_actions(tensors[-1], steps)[due_indices].numpy()
        if not np.isfinite(actions).all():
            raise FloatingPointError("The plan is NaN, so the networks' weights have diverged. Train the agent again.")
        return state._replace(actions=actions, **planner_state._asdict())

    def _replan_batch(
        self,
        state: PlannerState,
        env_indices: list[int],
        images: np.ndarray,
        noise_offsets: list[int],
        inputs: list[Tensor],
        is_start: bool,
    ) -> PlannerState:
        """`state` with new plans in the rows `env_indices`, to which `images` and `noise_offsets` belong.

        :param inputs: of all environments.
        """
        batch_size = len(env_indices)
        padding = 0
        if isinstance(self.planner.backend, StaticBackend) and batch_size < len(state.plan):
            padding = min(2 ** (batch_size - 1).bit_length(), len(state.plan)) - batch_size  # to need few graphs
            images = np.concatenate([images, images[:1].repeat(padding, axis=0)])
        arguments = (torch.from_numpy(images), torch.tensor(noise_offsets + [0] * padding))
        if batch_size == len(state.plan):
            batch_state = self._create_initial_state(batch_size) if is_start else state
            return self.planner(*arguments, batch_state, *inputs, is_start=is_start)
        indices = torch.tensor(env_indices + env_indices[:1] * padding)
        inputs = [tensor[indices] for tensor in inputs]
        indices = indices.to(state.plan.device, non_blocking=True)
        batch_state = self._create_initial_state(len(indices)) if is_start else select_rows(state, indices)
        batch_state = self.planner(*arguments, batch_state, *inputs, is_start=is_start)
        return map_tensors(
            lambda old, new: old.index_copy(0, indices[:batch_size], new[:batch_size]), state, batch_state
        )

    def pop_actions(self, state: EpisodeState) -> tuple[np.ndarray, EpisodeState]:
        """Each environment's next action, and the state after it."""
        actions = state.actions[np.arange(len(state.step)), state.action_index]
        action_index = state.action_index + 1
        action_index[action_index % self._replan_period == 0] = 0  # another planner's state may be past the period
        return actions, EpisodeState(state.step + 1, action_index, actions, *state[3:])


def _compute_noise_offset(state: EpisodeState, env_index: int, seed: int) -> int:
    """It depends only on the agent's seed and on this environment's own episode and step."""
    key = struct.pack("<4q", seed, state.start_hash[env_index], state.goal_hash[env_index], state.step[env_index])
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) % TABLE_SIZE
