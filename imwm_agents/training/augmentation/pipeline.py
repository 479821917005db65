"""The order of the augmentation's effects, and the images of a batch that each one changes."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from imwm_agents.models.encoders.robust import convert_to_planes
from imwm_agents.training.augmentation.effects import Effects
from imwm_agents.training.config import AUGMENTATION_FRACTIONS

SEVERITY_WEIGHT = 1.5  # correlates the choices, so that some images stay clean and others get every effect


def augment_images(
    images: Tensor, backgrounds: Tensor, generator: torch.Generator, disabled: Collection[str] = ()
) -> tuple[Tensor, Tensor]:
    """Apply random effects to uint8 images (B, height, width, channels).

    :param backgrounds: the same images without their moving objects.
    :param disabled: keys of `AUGMENTATION_FRACTIONS`.
    :return: float (B, channels, height, width) in [0, 1], and each camera's `Effects.sample_poses`.
    """
    effects = Effects(generator)
    batch_size, height, width, _ = images.shape
    planes, backgrounds = map(convert_to_planes, (images, backgrounds))
    severities = effects.sample_uniform(0, SEVERITY_WEIGHT, batch_size)
    poses = torch.eye(2, 3, device=images.device).repeat(batch_size, 1, 1)

    def apply_effect(name: str, effect: Callable[..., Tensor], *arguments: Tensor, scale: float = 1) -> Tensor:
        fraction = 0 if name in disabled else scale * AUGMENTATION_FRACTIONS[name]
        return _apply_to_fraction(
            effect, fraction, severities + effects.sample_uniform(0, 1, batch_size), planes, *arguments
        )

    original = planes.clone()
    apply_effect("background", effects.change_background, backgrounds)
    backgrounds = backgrounds + planes - original
    for scale in (1, 0.6, 0.2):
        apply_effect("distractors", effects.add_distractor, backgrounds, scale=scale)
    moved_poses = effects.sample_poses(batch_size, height, width)
    moved_indices = apply_effect("pose", effects.move_camera, moved_poses)
    poses[moved_indices] = moved_poses[moved_indices]
    apply_effect("lighting", effects.change_lighting)
    apply_effect("color", effects.change_color)
    apply_effect("blur", effects.blur_images)
    apply_effect("noise", effects.add_noise)
    apply_effect("compression", effects.compress_images)
    return planes.clamp_(0, 1), poses


def augment_pairs(
    frames: Tensor, goals: Tensor, generator: torch.Generator, pose_strength: float, disabled: Collection[str] = ()
) -> Tensor:
    """Apply the effects that need no background. A frame and its goal, both uint8, get the same camera.

    :param pose_strength: from 0 to 1, scales the camera's motion.
    :return: float (2 x B, channels, height, width) in [0, 1]: the frames, followed by the goals.
    """
    effects = Effects(generator)
    batch_size, height, width, _ = frames.shape

    def apply_effect(name: str, effect: Callable[..., Tensor], planes: Tensor) -> None:
        fraction = 0 if name in disabled else AUGMENTATION_FRACTIONS[name]
        _apply_to_fraction(effect, fraction, effects.sample_uniform(0, 1, batch_size), planes)

    stacked = convert_to_planes(torch.cat([frames, goals], dim=3))
    if "pose" not in disabled:
        identity = torch.eye(2, 3, device=frames.device)
        poses = identity.lerp(effects.sample_poses(batch_size, height, width), pose_strength)
        stacked = effects.move_camera(stacked, poses)
    apply_effect("lighting", effects.change_lighting, stacked)
    adjacent = torch.cat(stacked.chunk(2, dim=1), dim=3)  # color mixes the channels, so the pair lies side by side
    apply_effect("color", effects.change_color, adjacent)
    apply_effect("blur", effects.blur_images, adjacent)
    apply_effect("noise", effects.add_noise, adjacent)
    return torch.cat(adjacent.chunk(2, dim=3)).clamp_(0, 1)


def _apply_to_fraction(
    effect: Callable[..., Tensor], fraction: float, priorities: Tensor, planes: Tensor, *arguments: Tensor
) -> Tensor:
    """Change in place the `fraction` of `planes` with the highest `priorities`, and return their indices."""
    count = int(fraction * len(planes))
    indices = priorities.topk(count).indices
    if count:
        planes.index_copy_(0, indices, effect(*(values.index_select(0, indices) for values in (planes, *arguments))))
    return indices
