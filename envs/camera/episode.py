"""One episode's camera: the effects of a config in their physical order, with parameters from a seed."""

import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from imwm_envs.camera import effects
from imwm_envs.camera.config import CameraConfig
from imwm_envs.images import MAX_CHANNEL_COUNT, is_channel_first, split_color_channels, to_channel_last
from imwm_envs.spaces import FRAME_KEY, get_goal_key, is_input_key


class EpisodeCamera:
    """Perturbs uint8 images of `first_frame`'s shape. A result depends only on the seed, the image and the step.

    :param first_frame: gray or RGB, with its channel axis first, last or absent. A depth channel after the colors
        follows the pose and the lens distortion, and no other effect.
    """

    def __init__(self, config: CameraConfig, seed: int, first_frame: np.ndarray) -> None:
        validate_image_shape(first_frame.shape)
        self._seed = seed
        colors, _ = split_color_channels(to_channel_last(first_frame[None])[0])
        self._effects = list(_sample_effects(config, effects.Scene(colors), seed))

    def perturb_frame(self, frame: np.ndarray, step: int) -> np.ndarray:
        return self._perturb_image(frame, effects.FrameContext(step, create_generator(self._seed, "frame", step)))

    def perturb_goal(self, goal: np.ndarray) -> np.ndarray:
        return self._perturb_image(goal, effects.FrameContext(None, create_generator(self._seed, "goal")))

    def _perturb_image(self, image: np.ndarray, context: effects.FrameContext) -> np.ndarray:
        colors, depth = split_color_channels(to_channel_last(image[None])[0].astype(np.float32, order="C"))
        for effect in self._effects:
            colors = effect.apply(colors, context)
            if depth.size and isinstance(effect, effects.Warp):
                depth = effect.apply(depth, context)
        result = effects.quantize_image(np.concatenate([colors, depth], axis=2) if depth.size else colors)
        if is_channel_first(image.shape):
            result = np.moveaxis(result, 2, 0)
        return np.ascontiguousarray(result).reshape(image.shape)


class EpisodeCameras:
    """An `EpisodeCamera` with its own parameters for each camera of an observation. Other keys are passed through.

    The first camera's parameters depend only on `seed`, and a further camera's only on `seed` and its key.
    """

    def __init__(self, config: CameraConfig, seed: int, first_observation: Mapping[str, Any]) -> None:
        self.by_key = {FRAME_KEY: EpisodeCamera(config, seed, first_observation[FRAME_KEY])}
        for key, value in first_observation.items():
            if key != FRAME_KEY and is_input_key(key) and _is_camera_image(value):
                camera_seed = int(create_generator(seed, f"camera {key}").integers(2**63))
                self.by_key[key] = EpisodeCamera(config, camera_seed, value)
        self._goal_cache: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # the latest clean and perturbed image

    def perturb_observation(self, observation: Mapping[str, Any], step: int) -> dict[str, Any]:
        """Return a copy of `observation` with every camera's frame perturbed, and its goal if it has one."""
        perturbed = dict(observation)
        for key, camera in self.by_key.items():
            perturbed[key] = camera.perturb_frame(observation[key], step)
            if (goal_key := get_goal_key(key)) in observation:
                perturbed[goal_key] = self._perturb_goal(key, observation[goal_key])
        return perturbed

    def _perturb_goal(self, key: str, goal: np.ndarray) -> np.ndarray:
        if key not in self._goal_cache or not np.array_equal(goal, self._goal_cache[key][0]):
            self._goal_cache[key] = (goal.copy(), self.by_key[key].perturb_goal(goal))
        return self._goal_cache[key][1].copy()


def _is_camera_image(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and _is_camera_shape(value.shape)


def _is_camera_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and shape[0 if is_channel_first(shape) else 2] <= MAX_CHANNEL_COUNT)


def validate_image_shape(shape: tuple[int, ...]) -> None:
    if _is_camera_shape(shape):
        return
    raise ValueError(
        f"A camera requires images with 1 to {MAX_CHANNEL_COUNT} channels, got shape {shape}. "
        "Apply it before any wrapper that stacks frames."
    )


def create_generator(seed: int, stream: str, index: int = 0) -> np.random.Generator:
    """Return a generator that is independent of other streams, and of the environment's own for the same seed."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(stream.encode()), index)))


def _sample_effects(config: CameraConfig, scene: effects.Scene, seed: int) -> Iterator[effects.Effect]:
    """Yield the effects of the scene, the pose, the lighting, the optics, the sensor and the codec.

    Each has its own generator, so that its parameters do not depend on which others are enabled.
    """
    create_stream = partial(create_generator, seed)
    if config.background_color or config.background_texture:
        yield effects.Background(config, scene, create_stream("background"))
    if config.static_distractor:
        yield effects.Distractor(config.static_distractor, 0, scene, create_stream("static distractor"))
    if config.moving_distractor:
        rng = create_stream("moving distractor")
        yield effects.Distractor(config.moving_distractor, effects.DISTRACTOR_SPEED, scene, rng)
    if config.shift or config.rotation or config.zoom:
        yield effects.Pose(config, scene, create_stream("pose"))
    if config.gain or config.color_cast or config.gradient or config.vignette:
        yield effects.Lighting(config, scene, create_stream("lighting"))
    if config.lens_distortion:
        yield effects.LensDistortion(config.lens_distortion, scene, create_stream("lens distortion"))
    if config.blur:
        yield effects.Blur(config.blur, scene, create_stream("blur"))
    if config.motion_blur:
        yield effects.MotionBlur(config.motion_blur, scene)
    if config.gamma:
        yield effects.Gamma(config.gamma, create_stream("gamma"))
    if config.noise:
        yield effects.Noise(config.noise)
    if config.dead_pixels:
        yield effects.DeadPixels(config.dead_pixels, scene, create_stream("dead pixels"))
    if config.jpeg_quality is not None:
        yield effects.Jpeg(config.jpeg_quality)
