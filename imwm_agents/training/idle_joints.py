"""Joints that a small dataset does not use. Standardizing them would magnify their noise and their drift."""

import numpy as np
import torch
from torch import Tensor

from imwm_agents.data import Demonstrations
from imwm_agents.training.config import SMALL_DATASET_EPISODE_COUNT

MIN_STD_FRACTION = 0.25  # of the median over the coordinates that vary
MAX_MOTION_FRACTION = 0.3  # of a coordinate's variance


def compute_min_stds(demos: Demonstrations, values: np.ndarray) -> Tensor:
    """For `values` (frames, size), a lower bound of each idle coordinate's standard deviation, and zero for the others.

    A small range alone does not make a coordinate idle: a gripper may have meters where the joints have degrees. Most
    of its variance must also be noise, or differences between episodes.
    """
    training_indices, _ = demos.split_episodes()
    if len(training_indices) // demos.copy_count >= SMALL_DATASET_EPISODE_COUNT:  # these cover the drift
        return torch.zeros(values.shape[1])
    episodes = [torch.tensor(values[demos.get_frame_slice(index)]).double() for index in training_indices]
    variances = torch.cat(episodes).var(dim=0)
    centered = [episode - episode.mean(dim=0) for episode in episodes]
    motion_variances = torch.cat([episode[1:] * episode[:-1] for episode in centered]).mean(dim=0)
    median_std = variances[variances > 0].sqrt().median().nan_to_num()
    return MIN_STD_FRACTION * median_std * (motion_variances < MAX_MOTION_FRACTION * variances)
