import numpy as np
import pytest
import torch
from gymnasium import spaces

from imwm_agents.observations import get_image_shape, read_observation, resize_images
from imwm_envs.spaces import make_pixel_goal_space

SHAPE = (10, 12, 4)
IMAGES = np.random.default_rng(0).integers(256, size=(2, 3, *SHAPE), dtype=np.uint8)  # frames and goals


def make_observation(frames, goals):
    return {"observation": frames, "desired_goal": goals}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((10, 12), (10, 12)),
        ((10, 12, 3), (10, 12, 3)),
        ((130, 9, 4), (130, 9, 4)),
        ((1, 10, 12), (10, 12, 1)),
        ((4, 10, 12), (10, 12, 4)),
        ((9, 10, 12), (10, 12, 9)),
    ],
)
def test_get_image_shape_puts_channels_last(shape, expected):
    assert get_image_shape(make_pixel_goal_space(shape)) == expected


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, SHAPE, np.uint8),
        spaces.Dict(make_observation(spaces.Box(0, 1, SHAPE), spaces.Box(0, 1, SHAPE))),
        spaces.Dict(make_observation(spaces.Box(0, 255, SHAPE, np.uint8), spaces.Box(0, 255, (8, 8), np.uint8))),
    ],
    ids=["not a Dict", "float", "unequal"],
)
def test_get_image_shape_rejects_other_spaces(space):
    with pytest.raises(ValueError, match="PixelGoal"):
        get_image_shape(space)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("channel_axis", [-1, -3])
@pytest.mark.parametrize("is_batch", [True, False])
def test_read_observation_returns_channel_last_batches(is_batch, channel_axis, convert):
    expected = IMAGES if is_batch else IMAGES[:, :1]
    images = np.moveaxis(IMAGES if is_batch else IMAGES[:, 0], -1, channel_axis)
    frames, goals, actual_is_batch = read_observation(make_observation(*convert(images)), SHAPE)
    np.testing.assert_array_equal([frames, goals], expected)
    assert frames.flags.c_contiguous
    assert actual_is_batch == is_batch


def test_read_observation_adds_channel_axis():
    frames, goals, _ = read_observation(make_observation(*IMAGES[..., 0]), SHAPE[:2])
    np.testing.assert_array_equal([frames, goals], IMAGES[..., :1])


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ((make_observation(*IMAGES), {}), "Unpack"),
        ({"observation": IMAGES[0]}, r"lacks the keys \['desired_goal'\]"),
        (make_observation(*IMAGES / 255), "uint8"),
        (make_observation(*(IMAGES > 127).astype(np.float32)), "got dtype float32"),
        (make_observation(*IMAGES[:, :, 2:]), r"has shape \(3, 8, 12, 4\).*takes \(10, 12, 4\).*Crop"),
        (make_observation(*IMAGES[..., :3]), r"has shape \(3, 10, 12, 3\).*takes \(10, 12, 4\).*channels"),
        (make_observation(*IMAGES[:, :, :0, :0]), "has shape"),
        (make_observation(IMAGES[0, :1], IMAGES[1, 0]), "pairs"),
        (make_observation(IMAGES, IMAGES), "alone or in a batch"),
        (make_observation(IMAGES[0], IMAGES[1, :2]), "pairs"),
        (make_observation(*IMAGES[:, :0]), "empty batch"),
    ],
)
def test_read_observation_rejects_invalid_input(observation, message):
    with pytest.raises(ValueError, match=message):
        read_observation(observation, SHAPE)


@pytest.mark.parametrize("shape", [(10, 12), (10, 12, 1), (10, 12, 3), (10, 12, 9)])
@pytest.mark.parametrize("channel_axis", [-1, -3])
@pytest.mark.parametrize("batch_shape", [(), (1,), (3,)])
def test_read_observation_other_sizes_averages_areas(shape, channel_axis, batch_shape):
    rng = np.random.default_rng(0)
    inputs = []
    expected = []
    for factor in (3, 5):  # of the frames and of the goals
        images = rng.integers(256, size=(*batch_shape, 10 * factor, 12 * factor, *shape[2:]), dtype=np.uint8)
        blocks = images.reshape(np.prod(batch_shape, dtype=int), 10, factor, 12, factor, -1)
        expected.append(blocks.mean(axis=(2, 4)).round())
        inputs.append(np.moveaxis(images, -1, channel_axis).copy() if len(shape) == 3 else images)
    frames, goals, is_batch = read_observation(make_observation(*inputs), shape)
    np.testing.assert_array_equal([frames, goals], expected)
    assert is_batch == bool(batch_shape)


@pytest.mark.parametrize(
    ("actual_shape", "shape"),
    [
        ((1080, 1920, 3), (48, 85, 3)),
        ((481, 480, 3), (64, 64, 3)),
        ((31, 32, 3), (64, 64, 3)),
        ((25, 31, 9), (10, 12, 9)),
    ],
)
def test_read_observation_accepts_rounded_aspect_ratio(actual_shape, shape):
    image = np.full(actual_shape, 7, np.uint8)
    frames, _, _ = read_observation(make_observation(image, image[..., ::-1]), shape)
    np.testing.assert_array_equal(frames, np.full((1, *shape), 7))


@pytest.mark.parametrize(
    ("actual_shape", "shape"),
    [
        ((480, 640, 3), (64, 64, 3)),
        ((128, 128), (64, 64, 3)),
        ((5, 128, 128), (64, 64, 3)),
        ((128, 128, 3), (64, 64)),
        ((128, 128, 3), (64, 64, 1)),
        ((3, 128, 128), (64, 64, 1)),
    ],
)
def test_read_observation_other_aspect_ratio_or_channels_raises(actual_shape, shape):
    image = np.zeros(actual_shape, np.uint8)
    with pytest.raises(ValueError, match="Crop") as error:
        read_observation(make_observation(image, image), shape)
    assert str(actual_shape) in str(error.value)
    assert str(shape) in str(error.value)


def test_resize_images_bilinear_matches_antialiased_torch_filter():
    planes = torch.tensor(IMAGES[0]).permute(0, 3, 1, 2).float()
    expected = torch.nn.functional.interpolate(planes, (5, 6), mode="bilinear", antialias=True).permute(0, 2, 3, 1)
    np.testing.assert_allclose(resize_images(IMAGES[0], (5, 6), bilinear=True), expected, atol=1)
