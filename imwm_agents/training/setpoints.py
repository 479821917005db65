"""Recognizing actions that are absolute targets for the robot's state, and fitting the `SetpointModel`."""

import numpy as np
import torch
from torch import Tensor

from imwm_agents.data import Demonstrations
from imwm_agents.models import ActionStatistics, Networks
from imwm_agents.models.encoders.vector import find_varying_coordinates
from imwm_agents.training.idle_joints import compute_min_stds

MIN_MEDIAN_CORRELATION = 0.7
MAX_MEDIAN_INCREMENT = 1  # root mean square per block, in standard deviations; 1.4 for independent actions
ALIGNMENT_BONUS = 0.3  # added to the correlation of the state coordinate whose position matches the action's
MIN_MATCH_CORRELATION = 0.5
# A state coordinate has its action's units if it is this near, in the action's standard deviations. It also has them if
# their scales are similar, and a fitted scale and offset would not bring it much nearer.
MAX_SAME_UNIT_GAP = 0.25
MAX_SCALE_RATIO = 3
MAX_GAP_RATIO = 1.5


def compute_setpoints(demos: Demonstrations) -> np.ndarray:
    """(frames, action size): the last action before each frame, or the first action after an episode's first."""
    episode_indices = np.repeat(np.arange(len(demos)), np.diff(demos.frame_offsets))
    steps = (np.arange(len(episode_indices)) - demos.frame_offsets[episode_indices]) * demos.stride
    action_indices = demos.action_offsets[episode_indices] + np.maximum(steps - 1, 0)
    return demos.actions[np.minimum(action_indices, len(demos.actions) - 1)].astype(np.float32)


def has_setpoint_actions(demos: Demonstrations) -> bool:
    """Whether most action coordinates vary slowly, and follow a coordinate of the state vectors."""
    if not demos.vector_columns:
        return False
    states, setpoints, increments = _load_training_rows(demos)
    is_varying = find_varying_coordinates(setpoints)
    if not is_varying.any():
        return False
    correlations = _compute_correlations(states, setpoints).abs().amax(dim=0)[is_varying]
    is_slow = _compute_increment_scale(setpoints, increments) < MAX_MEDIAN_INCREMENT
    return is_slow and correlations.median().item() > MIN_MEDIAN_CORRELATION


@torch.no_grad()
def fit_setpoint_model(networks: Networks, demos: Demonstrations) -> None:
    """Set the map from states to setpoints, and the statistics and the bounds of the increments."""
    model = networks.setpoints
    assert model is not None and networks.compact_dynamics is not None
    states, setpoints, increments = _load_training_rows(demos)
    frame_setpoints = compute_setpoints(demos)
    model.encoder.fit_statistics(setpoints, compute_min_stds(demos, frame_setpoints))
    training_indices, _ = demos.split_episodes()
    first_actions = frame_setpoints[demos.frame_offsets[training_indices]]
    weight, bias = _match_coordinates(states, setpoints, torch.from_numpy(first_actions).double().median(dim=0).values)
    model.state_weight.copy_(weight)
    model.state_bias.copy_(bias)
    model.max_gap.copy_((states @ weight + bias - setpoints).abs().amax(dim=0))

    # One scale for all coordinates: that of a coordinate with rare jumps would make the solver's noise too large.
    scale = _compute_increment_scale(setpoints, increments)
    normalizer = networks.action_normalizer
    std = torch.where(model.encoder.scale > 0, scale / model.encoder.scale, 1e-12).cpu()
    normalizer.set_statistics(ActionStatistics(torch.zeros_like(std), std))
    limits = increments.abs().amax(dim=0) * find_varying_coordinates(setpoints)
    normalizer.bounds.copy_(torch.stack([-limits, limits]))
    networks.compact_dynamics.setpoint_gain.fill_(scale)
    networks.proposal.setpoint_gain.fill_(scale)


def _load_training_rows(demos: Demonstrations) -> tuple[Tensor, Tensor, Tensor]:
    """The states and the setpoints of the training frames that an action precedes, and their last increments."""
    training_indices, _ = demos.split_episodes()
    stop = demos.frame_offsets[len(training_indices)]
    rows = np.setdiff1d(np.arange(stop), demos.frame_offsets)
    states = np.hstack([column[:stop] for column in demos.vector_columns.values()])
    setpoints = compute_setpoints(demos)
    current, previous = (torch.from_numpy(setpoints[indices]).double() for indices in (rows, rows - 1))
    return torch.from_numpy(states[rows]).double(), current, current - previous


def _compute_increment_scale(setpoints: Tensor, increments: Tensor) -> float:
    """The median over the varying coordinates of their increments' size, in standard deviations of the setpoints."""
    ratios = increments.square().mean(dim=0).sqrt() / setpoints.std(dim=0, correction=0)
    return ratios[find_varying_coordinates(setpoints)].median().nan_to_num(1).clamp_min(1e-3).item()


def _compute_correlations(states: Tensor, setpoints: Tensor) -> Tensor:
    """(state size, action size); zero for a constant coordinate."""
    state_size = states.shape[1]
    columns = torch.cat([states, setpoints], dim=1)
    return (columns * find_varying_coordinates(columns)).T.corrcoef()[:state_size, state_size:].nan_to_num()


def _match_coordinates(states: Tensor, setpoints: Tensor, initial_action: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and the bias that predict each action coordinate from one state coordinate, or else as at the start.

    Least squares would pull every estimate toward the mean, and mix joints that the demonstrations move together.
    Either would make a robot at rest jump.
    """
    correlations = _compute_correlations(states, setpoints)
    state_size, action_size = correlations.shape
    # Actions usually have the order of a run of state coordinates.
    shift = max(range(1 - action_size, state_size), key=lambda shift: correlations.diagonal(-shift).abs().sum().item())
    is_aligned = torch.arange(state_size)[:, None] == torch.arange(action_size) + shift
    best_indices = (correlations.abs() + ALIGNMENT_BONUS * is_aligned).argmax(dim=0)
    weight = torch.zeros_like(correlations)
    bias = initial_action.clone()
    for index, (values, best_index) in enumerate(zip(setpoints.T, best_indices, strict=True)):
        has_aligned = 0 <= index + shift < state_size
        if has_aligned and _has_same_units(states[:, index + shift], values, correlations[index + shift, index]):
            weight[index + shift, index] = 1
            bias[index] = 0
        elif (correlation := correlations[best_index, index]).abs() > MIN_MATCH_CORRELATION:
            weight[best_index, index] = correlation.sign() * values.std() / states[:, best_index].std()
            bias[index] = values.mean() - weight[best_index, index] * states[:, best_index].mean()
    return weight, bias


def _has_same_units(states: Tensor, setpoints: Tensor, correlation: Tensor) -> bool:
    """For one coordinate's (N,) values."""
    gap = (states - setpoints).square().mean().sqrt()
    if gap <= MAX_SAME_UNIT_GAP * setpoints.std():
        return True
    has_similar_scale = 1 / MAX_SCALE_RATIO < states.std() / setpoints.std() < MAX_SCALE_RATIO
    fitted_gap = (2 - 2 * correlation.abs()).clamp_min(0).sqrt() * setpoints.std()
    return bool(has_similar_scale and correlation > 0 and gap <= MAX_GAP_RATIO * fitted_gap)
