import pytest
import torch

from imwm_agents.models.encoders.base import make_grid_coordinates
from imwm_agents.models.encoders.robust import convert_to_planes, transform_points
from imwm_agents.training.augmentation.pipeline import augment_images
from imwm_agents.training.config import AUGMENTATION_FRACTIONS

BATCH_SIZE = 32


def make_scene(height=48, width=80, channel_count=3, gray=60):
    """Images of one bright square on a uniform background, and that background."""
    backgrounds = torch.full((BATCH_SIZE, height, width, channel_count), gray, dtype=torch.uint8)
    images = backgrounds.clone()
    images[:, 10:16, 20:26] = 250
    return images, backgrounds


def apply_augmentations(names, scene, seed=0):
    return augment_images(*scene, torch.Generator().manual_seed(seed), set(AUGMENTATION_FRACTIONS) - set(names))


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("name", AUGMENTATION_FRACTIONS)
def test_augmentation_changes_at_most_its_fraction(name, channel_count):
    scene = make_scene(36, 52, channel_count)
    planes, _ = apply_augmentations([name], scene)
    changed_count = (planes != convert_to_planes(scene[0])).flatten(1).any(dim=1).sum()
    expected_count = int(AUGMENTATION_FRACTIONS[name] * BATCH_SIZE)
    assert 0.7 * expected_count <= changed_count <= expected_count * (1.8 if name == "distractors" else 1)
    assert 0 <= planes.min() <= planes.max() <= 1


def test_disabling_everything_returns_original():
    scene = make_scene()
    planes, poses = apply_augmentations([], scene)
    assert planes.equal(convert_to_planes(scene[0]))
    assert (poses == torch.eye(2, 3)).all()


def test_result_depends_only_on_generator():
    first, second, other = (apply_augmentations(AUGMENTATION_FRACTIONS, make_scene(), seed)[0] for seed in (0, 0, 1))
    assert first.equal(second)
    assert not first.equal(other)


def test_pose_maps_moved_object_to_original_position():
    scene = make_scene(gray=0)
    planes, poses = apply_augmentations(["pose"], scene)
    coordinates = torch.cartesian_prod(*(make_grid_coordinates(size, "cpu") for size in planes.shape[2:]))
    moved, original = (
        torch.nn.functional.normalize(values[:, :1].flatten(2), p=1, dim=2) @ coordinates
        for values in (planes, convert_to_planes(scene[0]))
    )
    assert (moved - original).abs().max() > 0.1
    torch.testing.assert_close(transform_points(moved, poses), original, atol=3e-3, rtol=0)


def test_background_change_leaves_objects_unchanged():
    scene = make_scene()
    planes, _ = apply_augmentations(["background"], scene)
    assert planes[:, :, 10:16, 20:26].equal(convert_to_planes(scene[0])[:, :, 10:16, 20:26])


def test_gray_scene_stays_gray_without_color_and_scene_changes():
    planes, _ = apply_augmentations(["pose", "lighting", "blur", "compression"], make_scene())
    assert (planes.amax(dim=1) - planes.amin(dim=1)).max() < 1e-4
