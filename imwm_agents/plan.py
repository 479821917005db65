"""A plan as `compute_plan` returns it, for inspection."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from imwm_agents.models import Networks
from imwm_agents.models.layers import select_candidates
from imwm_agents.planning.episode_state import EpisodeState
from imwm_agents.planning.planner import Planner

DESCRIPTION_BATCH_SIZE = 16
GOAL_ERROR_THRESHOLD = 0.06  # root mean square, in the latent's standard deviations


@dataclass(frozen=True, eq=False)
class Plan:
    """What the agent would do from one observation."""

    actions: np.ndarray
    """(steps, *action shape), in the environment's units, up to the plan's arrival."""
    predicted_error: float
    """The root mean square error between the latent that the world model predicts at that point and the goal's."""
    is_goal_reached: bool
    """Whether the observation's own latent is already within `GOAL_ERROR_THRESHOLD` of the goal's."""
    _render: Callable[[], np.ndarray] = field(repr=False)

    def render(self) -> np.ndarray:
        """The predicted image after each block, as uint8 (blocks, height, width, channels)."""
        return self._render()


class PlanBatch(tuple[Plan, ...]):
    """One `Plan` per environment. Plans differ in length, so their actions and images are lists."""

    @property
    def actions(self) -> list[np.ndarray]:
        return [plan.actions for plan in self]

    @property
    def predicted_error(self) -> np.ndarray:
        return np.array([plan.predicted_error for plan in self])

    @property
    def is_goal_reached(self) -> np.ndarray:
        return np.array([plan.is_goal_reached for plan in self])

    def render(self) -> list[np.ndarray]:
        return [plan.render() for plan in self]


@torch.inference_mode()
def describe_plans(
    planner: Planner, state: EpisodeState, frames: np.ndarray, inputs: list[Tensor], action_space: spaces.Box
) -> PlanBatch:
    """The first plan of each environment of `state`, which were made from `frames`.

    :param inputs: from `Scheduler.convert_inputs`.
    """
    networks = planner.networks
    plans = []
    for start in range(0, len(frames), DESCRIPTION_BATCH_SIZE):
        rows = slice(start, start + DESCRIPTION_BATCH_SIZE)
        images, goals = (torch.tensor(values[rows], device=networks.device) for values in (frames, state.goal))
        batch_inputs = [tensor[rows].to(networks.device) for tensor in inputs]
        batch = planner.encode_start(images, goals, *batch_inputs)
        chunks, arrivals = state.plan[rows, None], state.arrival[rows]
        trajectories = torch.cat(planner.cost_model.predict_trajectory(batch, chunks), dim=1)
        final_latents = select_candidates(trajectories, arrivals - 1)[:, None]
        predicted_errors = networks.compute_goal_error(final_latents, batch.goal_latent, batch.goal_weights).sqrt()
        known_weights = networks.compute_goal_weights(batch_inputs, batch.features, known_only=True)
        current_errors = networks.compute_goal_error(batch.latent[:, None], batch.goal_latent, known_weights).sqrt()
        for index, block_count in enumerate(arrivals.tolist()):
            steps = state.actions[start + index, : block_count * networks.config.block_length]
            chunk = chunks[index, None, :, :block_count]
            render = partial(render_chunk, networks, images[index, None], batch.features[index, None], chunk)
            is_reached = current_errors[index].item() <= GOAL_ERROR_THRESHOLD
            plans.append(Plan(convert_actions(steps, action_space), predicted_errors[index].item(), is_reached, render))
    return PlanBatch(plans)


def convert_actions(actions: np.ndarray, action_space: spaces.Box) -> np.ndarray:
    """Flat actions (N, action size) to the shape, the dtype and the bounds of `action_space`."""
    actions = actions.reshape(-1, *action_space.shape).astype(action_space.dtype)
    return np.minimum(np.maximum(actions, action_space.low), action_space.high)


@torch.inference_mode()
def render_chunk(networks: Networks, frames: Tensor, features: Tensor, chunk: Tensor) -> np.ndarray:
    """The image after each block of `chunk` (1, 1, blocks, A), from one frame and its features."""
    dynamics = networks.compact_dynamics
    if dynamics is None:
        raise ValueError(
            f"render() needs the compact world model, got {type(networks.world_model).__name__}, which has no decoder."
        )
    latents = torch.cat(dynamics.rollout_trajectory(features, features.new_zeros(1, dynamics.history_size), chunk))
    images = networks.decode_image(
        latents[:, 0, : dynamics.feature_size], frames.repeat(len(latents), 1, 1, 1), features.repeat(len(latents), 1)
    )
    planes = F.interpolate(images.permute(0, 3, 1, 2).float(), networks.image_shape[:2], mode="bilinear")
    return planes.round().byte().permute(0, 2, 3, 1).cpu().numpy()
