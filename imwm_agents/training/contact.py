"""Fitting the contact model to cached features, without labels: an object often rests, and an end effector seldom."""

from itertools import product

import scipy.linalg
import torch
from torch import Tensor

from imwm_agents.models.contact import REFERENCE_COUNT, ContactModel
from imwm_agents.training.sampler import WindowSampler

SAMPLE_COUNT = 2**14
# The object is assumed to rest in at least these fractions.
RESTING_WINDOW_FRACTION = 0.2
RESTING_BLOCK_FRACTION = 0.3
WINDOW_LENGTH = 3  # blocks
ITERATION_COUNT = 6
REGULARIZATION = 2e-3  # of the mean variance, so that a constant direction does not count as an object
# A direction's ratio is its standard deviation in the resting blocks, over that in all. The selection of those blocks
# alone lowers it to between 0.1 and 0.3.
MAX_BEST_RATIO = 0.09
MAX_OBJECT_RATIO = 0.3
MIN_DIRECTION_COUNT = 2  # with more, the selection drifts to the blocks in which the end effector pauses
MIN_OBJECT_VARIANCE_FRACTION = 0.2
MIN_NOISE_STD = 1e-3
MAX_RESTING_MOTION = 0.2  # of the root mean square motion
EFFECTOR_VARIANCE_FLOOR = 0.01
# Of the largest variance. A weaker direction is a noisy part of the object, whose pose must not count as an excess.
MIN_EFFECTOR_VARIANCE_FRACTION = 0.25
EFFECTOR_QUANTILE = 0.8
NOVELTY_SAMPLE_COUNT = 1024
NOVELTY_QUANTILE = 0.9


@torch.no_grad()
def fit_contact_model(model: ContactModel, training: WindowSampler, validation: WindowSampler) -> None:
    for buffer in model.buffers():
        buffer.zero_()
    if not len(training.get_window_starts(WINDOW_LENGTH)):
        return
    starts = training.sample_window_starts(SAMPLE_COUNT, WINDOW_LENGTH)
    windows = training.features[starts[:, None] + torch.arange(WINDOW_LENGTH + 1, device=starts.device)].cpu().double()
    features = windows[:, 0]
    projection, resting_changes = find_object_subspace(windows)
    if not projection.any():
        return
    model.object_projection.copy_(projection)
    model.noise_std.copy_((resting_changes @ projection).square().mean().sqrt().clamp_min(MIN_NOISE_STD))
    motions = (windows.diff(dim=1) @ projection).norm(dim=2)
    is_resting = motions < MAX_RESTING_MOTION * motions.square().mean().sqrt()
    model.rest_duration.copy_(is_resting[:, 0].sum() / (is_resting[:, 0] & ~is_resting[:, 1]).sum().clamp_min(1))
    fit_effector_region(model, features, projection)

    model.references.copy_(features[:REFERENCE_COUNT].half())  # which halves their size in a file
    _, errors = model.find_familiar_goal(validation.features[validation.sample_window_starts(NOVELTY_SAMPLE_COUNT, 0)])
    model.novelty_threshold.copy_(errors.quantile(NOVELTY_QUANTILE))


def fit_effector_region(model: ContactModel, features: Tensor, object_projection: Tensor) -> None:
    model.mean.copy_(features.mean(dim=0))
    projection = torch.eye(len(object_projection)) - object_projection
    effectors = (features - features.mean(dim=0)) @ projection
    variances, directions = torch.linalg.eigh(effectors.T.cov())
    is_effector = variances > MIN_EFFECTOR_VARIANCE_FRACTION * variances.max()
    whitening = directions * is_effector * (variances + EFFECTOR_VARIANCE_FLOOR).rsqrt()
    model.effector_whitening.copy_(projection @ whitening)
    model.effector_radius.copy_((effectors @ whitening).norm(dim=1).quantile(EFFECTOR_QUANTILE))


def find_object_subspace(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Alternate between the directions that change least in the resting blocks, and the blocks that change them least.

    :param windows: (N, frames, F), consecutive features.
    :return: the projection (F, F), which is zero if there is no object, and the changes (M, F) in the resting blocks.
    """
    features = windows[:, 0]
    window_changes = windows.diff(dim=1)
    changes = window_changes[:, window_changes.shape[1] // 2]
    covariance = changes.T @ changes / len(changes)
    ridge = (REGULARIZATION * covariance.diagonal().mean() + 1e-12) * torch.eye(len(covariance))

    def sort_directions(numerator: Tensor, denominator: Tensor) -> tuple[Tensor, Tensor]:
        variances, directions = map(torch.from_numpy, scipy.linalg.eigh(numerator + ridge, denominator + ridge))
        return variances.sqrt(), directions

    _, directions = sort_directions(covariance, features.T.cov())
    candidates = directions[:, :1]  # the slowest
    # Whole windows come first: a single block in which one direction is constant may be a lift, or a pause in a grasp.
    passes = [(window_changes, RESTING_WINDOW_FRACTION), (changes[:, None], RESTING_BLOCK_FRACTION)]
    for (compared_changes, fraction), _ in product(passes, range(ITERATION_COUNT)):
        distances = (compared_changes @ candidates).norm(dim=(1, 2))
        resting_changes = changes[distances <= distances.quantile(fraction)]
        ratios, directions = sort_directions(resting_changes.T @ resting_changes / len(resting_changes), covariance)
        candidates = (directions / ratios)[:, : max(int((ratios < MAX_OBJECT_RATIO).sum()), MIN_DIRECTION_COUNT)]
    basis = torch.linalg.qr(directions[:, ratios < MAX_OBJECT_RATIO]).Q
    projection = basis @ basis.T
    variance_fraction = (features @ projection).var(dim=0).sum() / features.var(dim=0).sum()
    has_object = ratios[0] < MAX_BEST_RATIO and variance_fraction > MIN_OBJECT_VARIANCE_FRACTION
    return projection * has_object, resting_changes
