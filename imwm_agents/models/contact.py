"""The split of the features into the object's, which only contact changes, and the end effector's."""

import torch
from torch import Tensor, nn

from imwm_agents.models.layers import select_candidates

REFERENCE_COUNT = 4096
NEIGHBOR_COUNT = 32


class ContactModel(nn.Module):
    """`training.contact` fits it. All buffers are zero if the demonstrations show no such object.

    Errors are root mean square over all F features, so that they compare with the goal error.
    """

    object_projection: Tensor
    """(F, F): the orthogonal projection onto the directions that stay constant without contact."""
    noise_std: Tensor
    """The object's apparent change over one block while it rests."""
    rest_duration: Tensor
    """The mean number of blocks from one contact to the next."""
    mean: Tensor
    """(F,), of the demonstrations' features."""
    effector_whitening: Tensor
    """(F, F): maps centered features to the strongest other directions, with unit variance."""
    effector_radius: Tensor
    """The norm of that result within which the end effector is usually found."""
    references: Tensor
    """(`REFERENCE_COUNT`, F): the features of demonstration frames."""
    novelty_threshold: Tensor
    """The error between a goal and its nearest reference that few demonstration frames exceed."""

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        for name in ("object_projection", "effector_whitening"):
            self.register_buffer(name, torch.zeros(feature_size, feature_size))
        for name in ("noise_std", "rest_duration", "effector_radius", "novelty_threshold"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("mean", torch.zeros(feature_size))
        self.register_buffer("references", torch.zeros(REFERENCE_COUNT, feature_size))

    @property
    def has_object(self) -> bool:
        return bool(self.object_projection.any())

    def compute_object_error(self, differences: Tensor) -> Tensor:
        """The error (...) in the object's part of feature differences (..., F)."""
        return (differences @ self.object_projection).square().mean(dim=-1).sqrt()

    def compute_effector_excess(self, features: Tensor) -> Tensor:
        """The standard deviations (...) by which the end effector is outside its usual region."""
        norms = ((features - self.mean) @ self.effector_whitening).square().sum(dim=-1).sqrt()
        return (norms - self.effector_radius).clamp_min(0)

    def find_familiar_goal(self, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, F) with the goal's object, and the most similar end effector that was seen with such an object.

        :return: those features, and their errors (B,) to `goal`.
        """
        objects = self.references @ self.object_projection
        similarities = goal @ objects.T - 0.5 * objects.square().sum(dim=1)
        neighbors = self.references[similarities.topk(NEIGHBOR_COUNT, dim=1).indices]
        differences = neighbors - goal[:, None]
        differences = differences - differences @ self.object_projection
        errors, indices = differences.square().mean(dim=2).min(dim=1)
        return goal + select_candidates(differences, indices), errors.sqrt()
