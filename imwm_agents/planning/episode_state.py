"""The state that `predict` carries between calls, and where episodes start in it."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.networks import get_state_size
from imwm_agents.planning.episode_detection import GOAL_MOTION_RADIUS, detect_changes
from imwm_agents.planning.state import PlannerState, create_initial_state


class EpisodeState(NamedTuple):
    """SB3's recurrent `state`, with one row per environment. It is never modified, so an old one can be used again.

    The host's arrays come first, so that a call without a replan touches no device. `PlannerState`'s fields follow.
    """

    step: np.ndarray
    """Actions taken in this episode."""
    action_index: np.ndarray
    """The index in `actions` of the next action. At 0, a replan is due."""
    last_action: np.ndarray
    """(B, action size): the action returned last. NaN before the first, and after a caller's `episode_start`."""
    actions: np.ndarray
    """(B, steps, action size): the plan in the environment's units, clipped."""
    goal: np.ndarray
    """The last goal image."""
    start_hash: np.ndarray
    """The CRC-32 of the episode's first frame."""
    goal_hash: np.ndarray
    """The CRC-32 of the episode's first goal image."""
    has_moved: np.ndarray
    """Whether a frame has differed from the first."""
    goal_state: np.ndarray
    """(B, state size): the last goal vectors. NaN where they were absent."""
    plan: Tensor
    arrival: Tensor
    mode: Tensor
    search_attempt_count: Tensor
    refinement_count: Tensor
    stall_count: Tensor
    reference_error: Tensor
    goal_settling_count: Tensor
    goal_features: Tensor
    features: Tensor
    latent: Tensor
    subgoal: Tensor

    @property
    def planner_state(self) -> PlannerState:
        return PlannerState(*self[-len(PlannerState._fields) :])  # type: ignore[arg-type]


def create_episode_state(networks: Networks, goals: np.ndarray) -> EpisodeState:
    """The state before the first call, in which every environment starts an episode."""
    batch_size = len(goals)
    zeros = np.zeros(batch_size, np.int64)
    plan_length = networks.config.block_length * networks.config.horizon
    actions = np.zeros((batch_size, plan_length, networks.action_normalizer.action_size), np.float32)
    return EpisodeState(
        step=zeros,
        action_index=zeros,
        last_action=np.full_like(actions[:, 0], np.nan),
        actions=actions,
        goal=goals.copy(),
        start_hash=zeros,
        goal_hash=zeros,
        has_moved=zeros.astype(bool),
        goal_state=np.full((batch_size, get_state_size(networks.input_shapes)), np.nan, np.float32),
        **create_initial_state(networks, batch_size)._asdict(),
    )


def validate_state(state: tuple[Any, ...], batch_size: int, device: torch.device) -> EpisodeState:
    """Check a caller's `state`, which may have been sliced, concatenated or converted to arrays field by field."""
    if not isinstance(state, tuple | list) or len(state) != len(EpisodeState._fields):
        raise ValueError(f"state must be None or a value that predict returned, got {type(state).__name__}.")
    if len(state[0]) != batch_size:
        raise ValueError(
            f"state has batch size {len(state[0])}, but observation has batch size {batch_size}. "
            "Pass state=None to reset it."
        )
    if isinstance(state, EpisodeState) and isinstance(state.plan, Tensor) and state.plan.device == device:
        return state
    host_count = len(state) - len(PlannerState._fields)
    tensors = [torch.as_tensor(values, device=device) for values in state[host_count:]]
    return EpisodeState._make([*map(np.asarray, state[:host_count]), *tensors])


def detect_episode_starts(
    state: EpisodeState, frames: np.ndarray, goals: np.ndarray, episode_start: np.ndarray | None
) -> EpisodeState:
    """Set `step` to 0 where an episode starts, which `episode_start` decides if it is given.

    Without it, an episode starts where the goal differs clearly, or where the first frame returns after another one.
    """
    # Python's `any` and `all` are faster than NumPy's on so few elements, and this runs at every step.
    has_same_goals = state.goal.tobytes() == goals.tobytes()
    is_running = all(state.has_moved.tolist())
    if has_same_goals and is_running and episode_start is not None and not any(episode_start.tolist()):
        return state
    frame_hash = np.array([zlib.crc32(frame) for frame in frames])
    is_first_frame = frame_hash == state.start_hash
    if episode_start is not None:
        state = state._replace(last_action=np.where(episode_start[:, None], np.nan, state.last_action))
    else:
        # Standing still starts no episode: the same plan would be made and begun forever.
        episode_start = is_first_frame & state.has_moved
        if not has_same_goals:
            episode_start |= detect_changes(state.goal, goals, GOAL_MOTION_RADIUS)
    is_start = episode_start | (state.step == 0)
    goal = state.goal if has_same_goals else goals.copy()
    if not any(is_start.tolist()):
        return state._replace(goal=goal, has_moved=state.has_moved | ~is_first_frame)
    return state._replace(
        step=np.where(is_start, 0, state.step),
        action_index=np.where(is_start, 0, state.action_index),
        goal=goal,
        start_hash=np.where(is_start, frame_hash, state.start_hash),
        goal_hash=np.where(is_start, [zlib.crc32(image) for image in goals], state.goal_hash),
        has_moved=(state.has_moved | ~is_first_frame) & ~is_start,
    )
