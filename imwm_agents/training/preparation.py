"""Validation of the caller's demonstrations, their action statistics, and their conversion for training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from imwm_agents.data import Demonstrations
from imwm_agents.data.resampling import resample_to_blocks
from imwm_agents.models import ActionStatistics, ModelConfig
from imwm_agents.models.encoders.vector import VectorEncoder
from imwm_agents.models.networks import Networks, WorldModelKind
from imwm_agents.observations import ensure_channel_axis, resize_images
from imwm_agents.training.action_validation import validate_actions
from imwm_agents.training.backgrounds import has_static_background
from imwm_agents.training.config import SMALL_DATASET_EPISODE_COUNT
from imwm_agents.training.idle_joints import compute_min_stds
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.setpoints import fit_setpoint_model, has_setpoint_actions
from imwm_envs.spaces import FRAME_KEY

LATENT_SCALE_EPISODE_COUNT = 32
ACTION_DELTA_EPISODE_COUNT = 1000
MAX_STD_TO_DELTA_RATIO = 4
MIN_STD_FRACTION = 0.2


def compute_action_statistics(demos: Demonstrations) -> ActionStatistics:
    """The mean and standard deviation of the actions in the noise-free training episodes."""
    actions = torch.from_numpy(demos.get_actions(get_noise_free_episodes(demos))).double()
    if len(actions) < 2:
        raise ValueError(
            f"Action statistics require at least 2 actions in the noise-free training episodes of demos, got "
            f"{len(actions)} in {len(demos)} episodes."
        )
    return ActionStatistics(actions.mean(dim=0), actions.std(dim=0).clamp_min(1e-6))


def compute_action_scale(demos: Demonstrations) -> ActionStatistics:
    """The statistics for a world model that `learn` trains. Their std is the unit of the planner's noise.

    It is limited by the actions' change per step, because absolute actions, such as target positions, vary far more
    across states than plausible actions in one state do.
    """
    mean, std = compute_action_statistics(demos)
    episode_indices = get_noise_free_episodes(demos)[:ACTION_DELTA_EPISODE_COUNT]
    deltas = np.concatenate([np.diff(demos.get_episode_actions(index), axis=0) for index in episode_indices])
    rms_delta = torch.from_numpy(deltas).double().square().mean(dim=0).sqrt()
    return ActionStatistics(mean, (MAX_STD_TO_DELTA_RATIO * rms_delta).clamp(MIN_STD_FRACTION * std, std))


def fit_action_normalizer(networks: Networks, demos: Demonstrations) -> None:
    """Set the action statistics, unless a frozen world model needs those that it was trained with."""
    if networks.frozen_dynamics is not None:
        return
    if networks.setpoints is not None:
        fit_setpoint_model(networks, demos)
        return
    networks.action_normalizer.set_statistics(compute_action_scale(demos))
    if networks.lewm is not None:
        networks.lewm.action_statistics = networks.action_normalizer.statistics


def fit_vector_encoders(networks: Networks, demos: Demonstrations) -> None:
    """Set the statistics of each state vector from the training episodes."""
    stop = demos.frame_offsets[len(demos.split_episodes()[0])]
    for key, encoder in networks.get_encoders().items():
        if isinstance(encoder, VectorEncoder):
            values = demos.inputs[key]
            encoder.fit_statistics(torch.tensor(values[:stop]), compute_min_stds(demos, values))


def resolve_model_config(networks: Networks, demos: Demonstrations) -> ModelConfig:
    """Choose the fields that depend on the data and are None. `demos` are from `prepare_demonstrations`."""
    config = networks.config
    if config.predictive_encoder is None:
        sampler = WindowSampler(demos, demos.split_episodes()[0], networks.action_normalizer, bool(networks.setpoints))
        sampler.set_seed(0)
        has_enough_episodes = sampler.recorded_episode_count >= SMALL_DATASET_EPISODE_COUNT
        is_predictive = not (has_enough_episodes and has_static_background(sampler, networks.encoder))
        config = replace(config, predictive_encoder=is_predictive)
    if config.setpoint_actions is None:
        config = replace(config, setpoint_actions=config.horizon > 1 and has_setpoint_actions(demos))
    return config


def get_noise_free_episodes(demos: Demonstrations) -> np.ndarray:
    """The indices of the training episodes that have no action noise and more than one step."""
    indices, _ = demos.split_episodes()
    return indices[(demos.episode_noise[indices] == 0) & (demos.episode_lengths[indices] > 1)]


@contextmanager
def prepare_demonstrations(
    demos: Demonstrations, networks: Networks, progress_bar: bool, workspace: Path | None
) -> Iterator[Demonstrations]:
    """Validate `demos`, fit a frozen model's latent scale, and yield them with one frame per action block."""
    demos = demos.select_inputs(list(networks.input_shapes))
    _validate_shapes(demos, networks)
    validate_actions(demos.actions, *networks.action_bounds.cpu().numpy())
    _validate_episode_lengths(demos, networks)
    if networks.frozen_dynamics is not None:
        episode_indices = demos.split_episodes()[0][:LATENT_SCALE_EPISODE_COUNT]
        end_frames = np.concatenate([demos.frames[demos.get_frame_slice(index)][[0, -1]] for index in episode_indices])
        networks.frozen_dynamics.fit_scale(_resize_to_observation(networks, end_frames).to(networks.device))
    resize_frames = partial(_resize_for_training, networks)
    with resample_to_blocks(demos, networks.config.block_length, resize_frames, progress_bar, workspace) as resampled:
        yield resampled


def _resize_to_observation(networks: Networks, frames: np.ndarray) -> Tensor:
    """Resize to the agent's image size by the antialiased bilinear filter that LeWM's own pipeline uses."""
    return torch.tensor(resize_images(frames, networks.image_shape[:2], bilinear=True))


def _resize_for_training(networks: Networks, key: str, frames: np.ndarray) -> np.ndarray:
    if key != FRAME_KEY:
        return networks.get_encoders()[key].resize_images(torch.tensor(frames)).numpy()
    images = _resize_to_observation(networks, frames)
    if networks.kind is not WorldModelKind.TRAINED_LEWM:  # only the LeWM stage reads images at their full size
        images = networks.encoder.resize_images(images)
    return images.numpy()


def _validate_shapes(demos: Demonstrations, networks: Networks) -> None:
    frame_shape = tuple(demos.frames.shape[1:])
    is_resizable = networks.lewm is not None and frame_shape[2] == networks.image_shape[2]
    if frame_shape != networks.image_shape and not is_resizable:
        raise ValueError(f"demos must have frames of shape {networks.image_shape}, the agent's, got {frame_shape}.")
    for key, shape in networks.input_shapes.items():
        expected_shape = shape if len(shape) == 1 else ensure_channel_axis(shape)
        if (actual_shape := tuple(demos.inputs[key].shape[1:])) != expected_shape:
            raise ValueError(f"demos must have {key!r} of shape {expected_shape}, the agent's, got {actual_shape}.")


def _validate_episode_lengths(demos: Demonstrations, networks: Networks) -> None:
    if not len(demos.split_episodes()[0]):
        raise ValueError(f"demos are too few: all {len(demos)} episodes are held out. Record more episodes.")
    context = networks.lewm.config.context if networks.lewm is not None else 0
    min_length = networks.config.block_length * max(networks.config.horizon, context)
    is_usable = (demos.episode_lengths >= min_length) & (demos.episode_noise == 0)
    for split_name, indices in zip(("training", "held-out"), demos.split_episodes(), strict=True):
        if not is_usable[indices].any():
            raise ValueError(
                f"demos are too few or too short: expected a noise-free episode of at least {min_length} steps among "
                f"the {len(indices)} {split_name} episodes, got none. Record more or longer episodes."
            )
