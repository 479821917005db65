"""Kernel slow feature analysis, for scenes that change so much in one block that their keypoints do not follow objects.

The keypoints then outline the scene's shape. They still determine its pose, but jump as it turns, so that no small
model predicts them. The functions of them that change least over a block are smooth in the pose.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_AUTOCORRELATION = 0.75  # over one block. Reacher-v5 has 0.6, and the built-in tasks over 0.9.
CENTER_COUNT = 1000
BANDWIDTH = 0.35  # root mean square, in the features' standard deviations
REGULARIZATION = 1e-3
WEIGHT_EXPONENT = 2  # of a slow feature's autocorrelation, by which it is scaled
BATCH_SIZE = 4096


def is_fast_moving(keypoints: Tensor, next_keypoints: Tensor) -> bool:
    """Whether keypoints (N, F) are only weakly correlated with those one block later."""
    change_variance = (next_keypoints - keypoints).var(dim=0).sum()
    return bool(change_variance > 2 * (1 - MAX_AUTOCORRELATION) * keypoints.var(dim=0).sum())


def fit_slow_features(features: Tensor, next_features: Tensor) -> Callable[[Tensor], Tensor]:
    """From features (N, F) of unit variance and those one block later, a map to F slow ones of unit variance."""
    feature_size = features.shape[1]
    centers = features[torch.linspace(0, len(features) - 1, CENTER_COUNT).long()]

    def expand(values: Tensor) -> Tensor:
        return (torch.cdist(values, centers).square() / (-feature_size * BANDWIDTH**2)).softmax(dim=1).clamp_min(1e-12)

    current, following = expand(features), expand(next_features)
    mean = current.mean(dim=0)
    current -= mean
    following -= mean
    variances, directions = torch.linalg.eigh((current.T @ current).double())
    whitening = directions * (variances + REGULARIZATION * variances.max()).rsqrt()
    lagged_covariance = whitening.T @ (current.T @ following).double() @ whitening
    autocorrelations, directions = torch.linalg.eigh((lagged_covariance + lagged_covariance.T) / 2)
    weights = autocorrelations[-feature_size:].clamp_min(0) ** WEIGHT_EXPONENT
    matrix = (whitening @ directions[:, -feature_size:] * weights).float()
    matrix /= (current @ matrix).var(dim=0).mean().sqrt().clamp_min(1e-12)
    return lambda values: torch.cat([(expand(batch) - mean) @ matrix for batch in values.split(BATCH_SIZE)])
