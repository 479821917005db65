"""Predictions of a window's last action that need no agent."""

import numpy as np

from imwm_agents.data import Demonstrations
from imwm_agents.evaluation.validation.windows import Windows

REPEAT_NAME = "Repeat the previous action"
MEAN_NAME = "The mean action"
RIDGE_NAME = "Ridge regression on the present and goal state"
RIDGE_REGULARIZATION = 1e-2
MAX_RIDGE_ROW_COUNT = 50_000


def predict_baseline_actions(demos: Demonstrations, windows: Windows, block_length: int) -> dict[str, np.ndarray]:
    """Each baseline's prediction (windows, action size), by name."""
    previous_actions = windows.actions[:, 0]
    predictions = {
        REPEAT_NAME: previous_actions,
        MEAN_NAME: np.broadcast_to(demos.actions.mean(axis=0), previous_actions.shape),
    }
    vectors = [column[:] for column in demos.vector_columns.values()]
    step_count = windows.actions.shape[1] - 1
    if vectors and (demos.episode_lengths >= step_count).sum() > 1:
        predictions[RIDGE_NAME] = _predict_by_ridge(demos, np.hstack(vectors), windows, block_length)
    return predictions


def _predict_by_ridge(demos: Demonstrations, states: np.ndarray, windows: Windows, block_length: int) -> np.ndarray:
    """Each episode's regression is fitted to the windows of all other episodes."""
    step_count = windows.actions.shape[1] - 1
    states = states.astype(float)
    states = (states - states.mean(axis=0)) / (states.std(axis=0) + 1e-9)

    def get_inputs(episode_indices: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rows = demos.frame_offsets[episode_indices] + steps // demos.stride
        return np.column_stack([states[rows], states[rows + step_count // demos.stride], np.ones(len(rows))])

    episode_steps = [np.arange(0, length - step_count + 1, demos.stride) for length in demos.episode_lengths]
    episode_indices = np.repeat(np.arange(len(demos)), list(map(len, episode_steps)))
    rows = slice(None, None, 1 + len(episode_indices) // MAX_RIDGE_ROW_COUNT)
    episode_indices, steps = episode_indices[rows], np.concatenate(episode_steps)[rows]
    inputs = get_inputs(episode_indices, steps)
    mean_action = demos.actions.mean(axis=0, dtype=float)
    targets = demos.actions[demos.action_offsets[episode_indices] + steps + step_count - 1] - mean_action
    gram = inputs.T @ inputs + RIDGE_REGULARIZATION * len(inputs) * np.eye(inputs.shape[1])
    moments = inputs.T @ targets

    window_inputs = get_inputs(windows.episode_indices, windows.block_indices * block_length)
    predictions = np.empty(windows.actions[:, 0].shape)
    for episode_index in np.unique(windows.episode_indices):
        is_excluded = episode_indices == episode_index
        excluded_inputs = inputs[is_excluded]
        weights = np.linalg.solve(
            gram - excluded_inputs.T @ excluded_inputs, moments - excluded_inputs.T @ targets[is_excluded]
        )
        is_selected = windows.episode_indices == episode_index
        predictions[is_selected] = window_inputs[is_selected] @ weights + mean_action
    return predictions
