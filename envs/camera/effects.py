"""The camera effects. Each samples its parameters once, for one episode, and then applies them to any image."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from imwm_envs.camera.backdrop import compute_backdrop_coverage, find_key_colors
from imwm_envs.camera.config import MAX_BACKGROUND_SHIFT, CameraConfig
from imwm_envs.simulator import IMAGE_SIZE

WHITE = 255
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
DARKER_PROBABILITY = 0.75
MIN_DISTRACTOR_CONTRAST = 80  # levels from the backdrop, in at least one channel
# In pixels of a 64 px image.
DISTRACTOR_SPEED = 1
TEXTURE_PERIOD_RANGE = (8, 24)


class Scene:
    """The geometry and the backdrop of an episode's images.

    :param first_frame: uint8 (height, width, 1 or 3).
    """

    def __init__(self, first_frame: np.ndarray) -> None:
        self._first_frame = first_frame.copy()
        self.height, self.width, self.channel_count = first_frame.shape
        self.pixel_scale = min(self.height, self.width) / IMAGE_SIZE
        self.center = ((self.width - 1) / 2, (self.height - 1) / 2)
        self.corner_radius = max(math.hypot(*self.center), 1)
        # Coordinates relative to the center, which broadcast to (height, width, 1).
        self.x = np.arange(self.width, dtype=np.float32)[None, :, None] - self.center[0]
        self.y = np.arange(self.height, dtype=np.float32)[:, None, None] - self.center[1]

    @cached_property
    def key_colors(self) -> np.ndarray:
        return find_key_colors(self._first_frame)

    def project_coordinates(self, angle: float) -> np.ndarray:
        """Return each pixel's coordinate along the direction `angle`."""
        return self.x * math.cos(angle) + self.y * math.sin(angle)

    def compute_squared_radius(self) -> np.ndarray:
        """Return each pixel's squared distance from the center, which is 1 in the corners."""
        return (self.x**2 + self.y**2) / self.corner_radius**2


class FrameContext(NamedTuple):
    """What differs between the images of an episode."""

    step: int | None
    """The environment step of a frame, or None for the goal."""
    rng: np.random.Generator


class Effect(ABC):
    @abstractmethod
    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        """Return a new float32 (height, width, channels) image, in levels that may exceed [0, 255]."""


class Background(Effect):
    """Adds a color shift and a texture to the backdrop, which keeps its own shading."""

    def __init__(self, config: CameraConfig, scene: Scene, rng: np.random.Generator) -> None:
        self._scene = scene
        color_rng, texture_rng = rng.spawn(2)
        amplitude = config.background_texture
        # The shifts at which the texture does not saturate. Saturation would weaken both effects, as on white.
        min_shift = amplitude - scene.key_colors.min(axis=0)
        max_shift = WHITE - amplitude - scene.key_colors.max(axis=0)
        max_magnitude = min(2.25 * config.background_color, MAX_BACKGROUND_SHIFT)
        shift = color_rng.uniform(-1, 1, scene.channel_count)
        shift *= color_rng.uniform(config.background_color, max_magnitude) / np.abs(shift).max()
        is_saturated = (shift < min_shift) | (shift > max_shift)
        shift = np.where(is_saturated, np.copysign(shift, min_shift + max_shift), shift).clip(min_shift, max_shift)
        self._offset = (shift + amplitude * _sample_pattern(scene, texture_rng)).astype(np.float32)

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        return image + self._offset * compute_backdrop_coverage(image, self._scene.key_colors, self._scene.pixel_scale)


class Distractor(Effect):
    """An antialiased disc in front of the scene."""

    def __init__(self, radius: float, speed: float, scene: Scene, rng: np.random.Generator) -> None:
        self._scene = scene
        self._radius = radius * scene.pixel_scale
        self._extent = np.array([scene.width, scene.height]) - 2 * self._radius  # of the disc's center
        self._start = rng.uniform(size=2)  # positions are fractions of the extent
        self._goal_position = (self._start + rng.uniform(0.25, 0.75, 2)) % 1 if speed else self._start
        angle = _sample_angle(rng)
        self._velocity = speed * scene.pixel_scale * np.array([math.cos(angle), math.sin(angle)]) / self._extent
        self._color = scene.key_colors[0]
        while np.abs(self._color - scene.key_colors[0]).max() < MIN_DISTRACTOR_CONTRAST:
            self._color = rng.integers(WHITE + 1, size=scene.channel_count).astype(np.float32)

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        position = self._goal_position
        if context.step is not None:
            position = 1 - np.abs((self._start + context.step * self._velocity) % 2 - 1)  # a triangle wave
        center_x, center_y = ((position - 0.5) * self._extent).tolist()
        distance = np.sqrt((self._scene.x - center_x) ** 2 + (self._scene.y - center_y) ** 2)
        opacity = (self._radius + 0.5 - distance).clip(0, 1)
        return image + opacity * (self._color - image)


class Warp(Effect):
    """Moves pixels, and repeats the border where the source is outside the image."""

    def __init__(self, source_x: np.ndarray, source_y: np.ndarray, scene: Scene) -> None:
        self._source_x = (source_x + scene.center[0]).astype(np.float32)
        self._source_y = (source_y + scene.center[1]).astype(np.float32)

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        warped = cv2.remap(image, self._source_x, self._source_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return warped.reshape(image.shape)


class Pose(Warp):
    def __init__(self, config: CameraConfig, scene: Scene, rng: np.random.Generator) -> None:
        direction = _sample_angle(rng)
        rotation = math.radians(rng.uniform(-1, 1) * config.rotation)
        zoom = 1 + rng.uniform(-1, 1) * config.zoom
        x = (scene.x - config.shift * scene.pixel_scale * math.cos(direction)) / zoom
        y = (scene.y - config.shift * scene.pixel_scale * math.sin(direction)) / zoom
        cosine = math.cos(rotation)
        sine = math.sin(rotation)
        super().__init__(cosine * x - sine * y, sine * x + cosine * y, scene)


class LensDistortion(Warp):
    def __init__(self, distance: float, scene: Scene, rng: np.random.Generator) -> None:
        coefficient = rng.choice([-1, 1]) * distance * scene.pixel_scale / scene.corner_radius
        factor = 1 + coefficient * scene.compute_squared_radius()
        super().__init__(factor * scene.x, factor * scene.y, scene)


class Lighting(Effect):
    """Gain, color cast, gradient and vignette, as one factor per pixel and channel."""

    def __init__(self, config: CameraConfig, scene: Scene, rng: np.random.Generator) -> None:
        self._frame_factor = _sample_lighting(config, scene, rng)
        self._goal_factor = self._frame_factor
        if config.independent_goal_lighting:
            self._goal_factor = _sample_lighting(config, scene, rng)

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        return image * (self._goal_factor if context.step is None else self._frame_factor)


class Blur(Effect):
    def __init__(self, min_std: float, scene: Scene, rng: np.random.Generator) -> None:
        self._std = rng.uniform(1, 9 / 7) * min_std * scene.pixel_scale

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        return cv2.GaussianBlur(image, (0, 0), self._std, borderType=cv2.BORDER_REPLICATE).reshape(image.shape)


class MotionBlur(Effect):
    SAMPLE_COUNT = 64

    def __init__(self, length: float, scene: Scene) -> None:
        half_length = length * scene.pixel_scale / 2
        self._offsets = np.linspace(-half_length, half_length, self.SAMPLE_COUNT)
        self._taps = np.arange(-math.ceil(half_length), math.ceil(half_length) + 1)[:, None]

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        angle = _sample_angle(context.rng)
        # The kernel is the mean of the bilinear weights of points on the streak.
        column_weights = np.maximum(1 - np.abs(self._taps - self._offsets * math.cos(angle)), 0)
        row_weights = np.maximum(1 - np.abs(self._taps - self._offsets * math.sin(angle)), 0)
        kernel = row_weights @ column_weights.T / self.SAMPLE_COUNT
        return cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REPLICATE).reshape(image.shape)


class Gamma(Effect):
    def __init__(self, strength: float, rng: np.random.Generator) -> None:
        self._exponent = float((1 + rng.uniform(1, 5 / 3) * strength) ** rng.choice([-1, 1]))

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        return WHITE * (image.clip(0, WHITE) / WHITE) ** self._exponent


class Noise(Effect):
    def __init__(self, std: float) -> None:
        self._std = std

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        return image.clip(0, WHITE) + self._std * context.rng.standard_normal(image.shape, np.float32)


class DeadPixels(Effect):
    def __init__(self, fraction: float, scene: Scene, rng: np.random.Generator) -> None:
        pixel_count = scene.height * scene.width
        indices = rng.choice(pixel_count, math.ceil(fraction * pixel_count), replace=False)
        self._rows, self._columns = np.divmod(indices, scene.width)
        self._values = WHITE * rng.integers(2, size=(len(indices), 1))

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        image = image.copy()
        image[self._rows, self._columns] = self._values
        return image


class Jpeg(Effect):
    def __init__(self, quality: int) -> None:
        self._quality = quality

    def apply(self, image: np.ndarray, context: FrameContext) -> np.ndarray:
        bgr_image = quantize_image(image)[..., ::-1]
        _, encoded = cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, self._quality])
        decoded = np.atleast_3d(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)))
        return decoded[..., ::-1].astype(np.float32)


def quantize_image(image: np.ndarray) -> np.ndarray:
    return np.rint(image).clip(0, WHITE).astype(np.uint8)


def _sample_angle(rng: np.random.Generator) -> float:
    return rng.uniform(0, math.tau)


def _sample_lighting(config: CameraConfig, scene: Scene, rng: np.random.Generator) -> np.ndarray:
    is_darker = rng.uniform() < DARKER_PROBABILITY
    gain = 1 + config.gain * (-rng.uniform(1, 1.5) if is_darker else rng.uniform(1, 1.25))
    channel_gains = 1 + rng.uniform(1, 1.2) * config.color_cast * rng.permutation([0.4, 0, -0.6])
    if scene.channel_count == 1:
        channel_gains = channel_gains @ LUMA_WEIGHTS
    ramp = scene.project_coordinates(_sample_angle(rng))
    gradient = 1 + config.gradient * ramp / max(ramp.max(), 0.5)
    vignette = 1 - config.vignette * scene.compute_squared_radius()
    return (gain * channel_gains * gradient * vignette).astype(np.float32)


def _sample_pattern(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return blotches, stripes or checks with values from -1 to 1, as (height, width, 1)."""
    period = rng.uniform(*TEXTURE_PERIOD_RANGE) * scene.pixel_scale
    angle = _sample_angle(rng)

    def sample_wave(direction: float) -> np.ndarray:
        return np.sin(math.tau * scene.project_coordinates(direction) / period + _sample_angle(rng))

    match rng.choice(["blotches", "stripes", "checks"]):
        case "blotches":
            grid_shape = (math.ceil(2 * scene.height / period), math.ceil(2 * scene.width / period))
            grid = rng.uniform(-1, 1, grid_shape)
            pattern = 2 * cv2.resize(grid, (scene.width, scene.height), interpolation=cv2.INTER_CUBIC)[..., None]
        case "stripes":
            pattern = 2 * sample_wave(angle)
        case _:
            pattern = 6 * sample_wave(angle) * sample_wave(angle + math.pi / 2)
    return pattern.clip(-1, 1)  # the factors above sharpen the edges
