"""Conversion of rendered images."""

import numpy as np
import pytest

from imwm_envs.images import resize_image

RGBD = np.random.default_rng(0).integers(256, size=(10, 12, 4), dtype=np.uint8)
RGB = RGBD[..., :3]
MASK = RGB > 127


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        pytest.param(RGB, RGB, id="rgb"),
        pytest.param(RGBD, RGBD, id="rgbd"),
        pytest.param(np.dstack([RGB, np.full((10, 12), 255, np.uint8)]), RGB, id="opaque alpha"),
        pytest.param(RGB[..., 0], RGB[..., [0, 0, 0]], id="no channel axis"),
        pytest.param(RGB[..., :2], RGB[..., [0, 0, 0, 1]], id="gray and depth"),
        pytest.param(np.moveaxis(RGB, -1, 0), RGB, id="channel-first rgb"),
        pytest.param(np.moveaxis(RGBD, -1, 0), RGBD, id="channel-first rgbd"),
        pytest.param(RGBD / np.float32(255), RGBD, id="unit range"),
        pytest.param(RGBD.astype(float), RGBD, id="float byte range"),
        pytest.param(RGB * 0.999, RGB, id="fractional byte range"),
        pytest.param(RGB.astype(int), RGB, id="int64"),
        pytest.param(MASK.astype(float), MASK * 255, id="only zeros and ones"),
        pytest.param(MASK, MASK * 255, id="bool"),
    ],
)
def test_resize_image_preserves_content(image, expected):
    np.testing.assert_array_equal(resize_image(image, (10, 12), grey=False), expected.astype(np.uint8), strict=True)


def test_resize_image_with_fewer_rows_than_channels_stays_channel_last():
    np.testing.assert_array_equal(resize_image(RGB[:2], (2, 12), grey=False), RGB[:2])


def test_resize_image_grey_keeps_depth():
    image = resize_image(RGBD, (10, 12), grey=True)
    assert image.shape == (10, 12, 2)
    np.testing.assert_allclose(image[..., 0], RGB @ [0.299, 0.587, 0.114], atol=1)
    np.testing.assert_array_equal(image[..., 1], RGBD[..., 3])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        pytest.param(None, "render_mode='rgb_array'", id="none"),
        pytest.param(np.zeros((9, 9, 9), np.uint8), r"got shape \(9, 9, 9\)", id="no channel axis"),
        pytest.param(np.zeros((0, 9, 3), np.uint8), r"got shape \(0, 9, 3\)", id="empty"),
        pytest.param(RGB / 127.5 - 1, "scale is unknown", id="negative"),
        pytest.param(RGB / 200, "scale is unknown", id="overexposed"),
        pytest.param(RGBD / 255 * [1, 1, 1, 50], "scale is unknown", id="depth in meters"),
        pytest.param(RGB.astype(np.uint16) * 256, "scale is unknown", id="16 bits"),
        pytest.param(RGB * np.nan, "scale is unknown", id="nan"),
    ],
)
def test_resize_image_rejects_ambiguous_image(image, message):
    with pytest.raises(ValueError, match=message):
        resize_image(image, 8, grey=False)


@pytest.mark.parametrize("size", [0, 10**9, 10**30, (64, 10**5), 6.5, True, (1, 2, 3), "64", None])
def test_resize_image_rejects_invalid_size(size):
    with pytest.raises(ValueError, match="image_size must be"):
        resize_image(RGB, size, grey=False)
