"""The strength of each preset, measured on synthetic images for several seeds."""

from dataclasses import fields

import cv2
import numpy as np
import pytest

from imwm_envs import CAMERA_PRESETS, CameraConfig
from imwm_envs.camera.episode import EpisodeCamera

SEEDS = range(20)
GRAY = np.full((64, 64, 3), 128, np.uint8)
RANDOM_IMAGE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def make_cameras(preset, image=GRAY):
    return [EpisodeCamera(CAMERA_PRESETS[preset], seed, image) for seed in SEEDS]


def perturb_image(preset, image=GRAY):
    """Return (seeds, height, width, channels)."""
    return np.array([camera.perturb_frame(image, 0) for camera in make_cameras(preset, image)], float)


def make_spot(size, row, column, radius):
    image = np.zeros((size, size, 3), np.uint8)
    image[row - radius : row + radius + 1, column - radius : column + radius + 1] = 255
    return image


def compute_moments(weights):
    """Return the centroid and the covariance of a (height, width) array."""
    coordinates = np.indices(weights.shape).reshape(2, -1)
    centroid = np.average(coordinates, axis=1, weights=weights.ravel())
    return centroid, np.cov(coordinates, aweights=weights.ravel(), bias=True)


def compute_disc_opacity(image):
    difference = np.abs(image.astype(float) - 128).max(axis=2)
    assert difference.max() >= 80
    return difference / difference.max()


def assert_between(values, low, high):
    assert low <= np.min(values)
    assert np.max(values) <= high


def test_gain_is_20_to_30_percent_darker_or_20_to_25_percent_brighter():
    gains = perturb_image("gain")[:, 0, 0, 0] / 128
    assert_between(gains[gains < 1], 0.695, 0.805)
    assert_between(gains[gains > 1], 1.195, 1.255)
    assert (gains < 1).mean() > 0.5


def test_color_cast_has_minimum_spread_in_random_order():
    gains = perturb_image("color-cast")[:, 0, 0] / 128
    assert_between(gains.max(axis=1), 1.095, 1.125)
    assert_between(gains.min(axis=1), 0.815, 0.855)
    assert set(gains.argmax(axis=1)) == {0, 1, 2}


def test_gamma_exponent_is_in_range_or_reciprocal():
    exponents = np.log(perturb_image("gamma")[:, 0, 0, 0] / 255) / np.log(128 / 255)
    assert_between(exponents[exponents > 1], 1.29, 1.51)
    assert_between(1 / exponents[exponents < 1], 1.29, 1.51)


def test_gradient_spans_20_percent_in_random_directions():
    gains = perturb_image("gradient")[..., 0].reshape(len(SEEDS), -1) / 128
    np.testing.assert_allclose(gains.min(axis=1), 0.8, atol=0.005)
    np.testing.assert_allclose(gains.max(axis=1), 1.2, atol=0.005)
    assert len(set(gains.argmax(axis=1))) >= 4


def test_vignette_darkens_corners_by_35_percent():
    gains = perturb_image("vignette") / 128
    np.testing.assert_allclose(gains[:, ::63, ::63], 0.65, atol=0.005)
    np.testing.assert_array_equal(gains[:, 32, 32], 1)


def test_noise_has_std_8_and_differs_in_each_image():
    camera = make_cameras("noise")[0]
    images = [camera.perturb_frame(GRAY, 0), camera.perturb_frame(GRAY, 1), camera.perturb_goal(GRAY)]
    noise = np.reshape(images, (3, -1)) - 128.0
    np.testing.assert_allclose(noise @ noise.T / GRAY.size, 64 * np.eye(3), atol=3)


@pytest.mark.parametrize("scale", [1, 2])
def test_blur_std_is_in_range_and_scales_with_image(scale):
    spot = make_spot(64 * scale, 32, 32, 1)
    _, spot_covariance = compute_moments(spot[..., 0])
    variances = [compute_moments(image[..., 0])[1] - spot_covariance for image in perturb_image("blur", spot)]
    assert_between(np.sqrt(np.array(variances)[:, 0, 0]) / scale, 0.68, 0.92)


def test_motion_blur_is_3_px_streak_with_direction_per_frame():
    spot = make_spot(64, 32, 32, 0)
    camera = make_cameras("motion-blur")[0]
    covariances = np.array([compute_moments(camera.perturb_frame(spot, step)[..., 0])[1] for step in range(20)])
    variances = np.linalg.eigvalsh(covariances)
    assert_between(np.sqrt(12 * (variances[:, 1] - variances[:, 0])), 2.9, 3.45)  # a streak's variance is length² / 12
    assert np.ptp(covariances[:, 0, 1]) > 0.5


def test_jpeg_equals_codec_at_quality_60():
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(RANDOM_IMAGE, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 60])
    np.testing.assert_array_equal(perturb_image("jpeg", RANDOM_IMAGE)[0], cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


@pytest.mark.parametrize("scale", [1, 2])
def test_shift_moves_center_2_px_with_bounded_rotation_and_zoom(scale):
    size = 64 * scale + 1
    center = size // 2
    spots = make_spot(size, center, center, 2)
    spots[..., 1] = make_spot(size, center, center + 24, 2)[..., 0]
    images = perturb_image("shift", spots)
    centers, ends = (
        np.array([compute_moments(image[..., channel])[0] @ [1j, 1] for image in images]) for channel in (0, 1)
    )
    np.testing.assert_allclose(np.abs(centers - center * (1 + 1j)), 2 * size / 64, atol=0.08)
    assert_between(np.abs(np.angle(ends - centers, deg=True)).max(), 1.5, 2.2)
    assert_between(np.abs(np.abs(ends - centers) / 24 - 1).max(), 0.02, 0.034)
    np.testing.assert_array_equal(perturb_image("shift"), 128)  # no dark border


def test_lens_distortion_moves_corners_2_px_in_either_direction():
    spot = make_spot(64, 4, 4, 1)
    offsets = np.array([compute_moments(image[..., 0])[0] - 4 for image in perturb_image("lens-distortion", spot)])
    expected = 2 * (27.5 / 31.5) ** 3  # the displacement is cubic in the radius
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), expected, rtol=0.15)
    assert set(np.sign(offsets[:, 0])) == {-1, 1}


def test_dead_pixels_are_one_percent_and_fixed():
    camera = make_cameras("dead-pixels")[0]
    image = camera.perturb_frame(GRAY, 0)
    assert (image[..., 0] != 128).sum() == 41
    assert set(image.ravel()) == {0, 128, 255}
    np.testing.assert_array_equal([camera.perturb_frame(GRAY, 9), camera.perturb_goal(GRAY)], [image, image])


@pytest.mark.parametrize("color", [(255, 255, 255), (0, 0, 0), (41, 66, 92)])
def test_background_effects_keep_strength_on_any_backdrop(color):
    backdrop = np.full((64, 64, 3), color, np.uint8)
    assert_between(np.abs(perturb_image("background-color", backdrop) - backdrop).max(axis=3), 40, 90)
    assert_between(np.ptp(perturb_image("background-texture", backdrop), axis=(1, 2)), 49, 51)


def test_static_distractor_has_radius_3_and_one_position():
    for camera in make_cameras("static-distractor"):
        image = camera.perturb_frame(GRAY, 0)
        assert compute_disc_opacity(image).sum() == pytest.approx(np.pi * 9, rel=0.04)
        np.testing.assert_array_equal([camera.perturb_frame(GRAY, 9), camera.perturb_goal(GRAY)], [image, image])


def test_moving_distractor_moves_1_px_per_step_inside_image():
    for camera in make_cameras("moving-distractor")[:4]:
        opacities = [compute_disc_opacity(camera.perturb_frame(GRAY, step)) for step in range(100)]
        np.testing.assert_allclose(np.sum(opacities, axis=(1, 2)), np.pi * 9, rtol=0.04)
        positions = np.array([compute_moments(opacity)[0] for opacity in opacities])
        distances = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        assert np.median(distances) == pytest.approx(1, abs=0.03)
        assert distances.max() < 1.1
        goal_position, _ = compute_moments(compute_disc_opacity(camera.perturb_goal(GRAY)))
        assert np.linalg.norm(goal_position - positions[0]) > 14


def test_goal_lighting_differs_between_goal_and_frames_only():
    for camera in make_cameras("goal-lighting"):
        frame = camera.perturb_frame(GRAY, 0)
        np.testing.assert_array_equal(camera.perturb_frame(GRAY, 9), frame)
        assert cv2.absdiff(camera.perturb_goal(GRAY), frame).max() > 5


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 5), (64, 64, 3), (9, 200, 1)])
def test_maximum_strengths_give_valid_images(shape):
    maximums = {field.name: field.metadata["maximum"] for field in fields(CameraConfig) if field.metadata}
    image = np.zeros(shape, np.uint8)
    result = EpisodeCamera(CameraConfig(**maximums, jpeg_quality=1), 0, image).perturb_frame(image, 3)
    assert (result.shape, result.dtype) == (shape, np.uint8)
