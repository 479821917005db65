"""The strengths of the camera effects, and their presets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from types import MappingProxyType
from typing import Any

from imwm_envs.validation import validate_integer

MAX_JPEG_QUALITY = 100
MAX_BACKGROUND_SHIFT = 127  # the largest shift that fits into [0, 255] from every value, in one direction


def _define_strength(maximum: float) -> Any:
    return field(default=0.0, metadata={"maximum": maximum})


@dataclass(frozen=True, kw_only=True)
class CameraConfig:
    """The strength of each effect; 0 disables it. Lengths are in pixels of a 64 px image, and scale with the image."""

    background_color: float = _define_strength(MAX_BACKGROUND_SHIFT)
    """The backdrop's color moves by 1 to 2.25 times this many levels (at most 127) in one channel, less in others."""
    background_texture: float = _define_strength(127)
    """The amplitude, in levels, of blotches, stripes or checks on the backdrop."""
    static_distractor: float = _define_strength(16)
    """The radius of a disc that is at one position in the frames and the goal."""
    moving_distractor: float = _define_strength(16)
    """The radius of a disc that moves 1 px per step and bounces off the borders. It is elsewhere in the goal."""
    shift: float = _define_strength(32)
    """The distance by which the image's center moves."""
    rotation: float = _define_strength(180)
    """The largest rotation about the center, in degrees."""
    zoom: float = _define_strength(0.5)
    """The largest relative change of scale."""
    gain: float = _define_strength(0.6)
    """Three episodes in four are darker by 1 to 1.5 times this fraction; the rest are brighter by 1 to 1.25 times."""
    color_cast: float = _define_strength(1)
    """The channels' gains span 1 to 1.2 times this value. 0.25 gives at least 1.1, 1 and 0.85, in random order."""
    gradient: float = _define_strength(1)
    """A linear ramp of the gain across the image, from 1 minus this value to 1 plus this value."""
    vignette: float = _define_strength(1)
    """The fraction by which the corners are darker than the center."""
    lens_distortion: float = _define_strength(8)
    """The distance by which barrel or pincushion distortion moves the corners."""
    blur: float = _define_strength(8)
    """A Gaussian blur's standard deviation is 1 to 9/7 times this length."""
    motion_blur: float = _define_strength(16)
    """The length of a streak whose direction differs in each image."""
    gamma: float = _define_strength(3)
    """The tone curve's exponent is 1 plus 1 to 5/3 times this value, or the reciprocal of that."""
    noise: float = _define_strength(255)
    """The standard deviation, in levels, of Gaussian noise that differs in each image."""
    dead_pixels: float = _define_strength(1)
    """The fraction of pixels that are stuck at black or white."""
    jpeg_quality: int | None = None
    """The quality of JPEG compression, from 1 to 100. None disables it."""
    independent_goal_lighting: bool = False
    """Sample `gain`, `color_cast` and `gradient` for the goal independently of the frames."""

    def __post_init__(self) -> None:
        for config_field in fields(self):
            if "maximum" in config_field.metadata:
                self._validate_strength(config_field.name, config_field.metadata["maximum"])
        if self.jpeg_quality is not None:
            quality = validate_integer("jpeg_quality", self.jpeg_quality, MAX_JPEG_QUALITY)
            object.__setattr__(self, "jpeg_quality", quality)
        if not isinstance(self.independent_goal_lighting, bool):
            raise ValueError(f"independent_goal_lighting must be a bool, got {self.independent_goal_lighting!r}.")

    def _validate_strength(self, name: str, maximum: float) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= maximum:
            raise ValueError(f"{name} must be a number from 0 to {maximum}, got {value!r}.")
        object.__setattr__(self, name, float(value))  # so that equal configs have equal JSON


_COMBINED_EFFECTS: dict[str, dict[str, Any]] = {
    "gain": {"gain": 0.2},
    "color-cast": {"color_cast": 0.25},
    "gamma": {"gamma": 0.3},
    "gradient": {"gradient": 0.2},
    "noise": {"noise": 8},
    "blur": {"blur": 0.7},
    "jpeg": {"jpeg_quality": 60},
    "shift": {"shift": 2, "rotation": 2, "zoom": 0.03},
    "background-color": {"background_color": 40},
    "background-texture": {"background_texture": 25},
    "static-distractor": {"static_distractor": 3},
    "moving-distractor": {"moving_distractor": 3},
}


def _combine_effects(*names: str, **extra_fields: Any) -> CameraConfig:
    strengths = {key: value for name in names for key, value in _COMBINED_EFFECTS[name].items()}
    return CameraConfig(**strengths, **extra_fields)


CAMERA_PRESETS: Mapping[str, CameraConfig] = MappingProxyType(
    {
        **{name: _combine_effects(name) for name in _COMBINED_EFFECTS},
        "all": _combine_effects(*_COMBINED_EFFECTS),
        "goal-lighting": _combine_effects("gain", "color-cast", "gradient", independent_goal_lighting=True),
        "lens-distortion": CameraConfig(lens_distortion=2),
        "motion-blur": CameraConfig(motion_blur=3),
        "dead-pixels": CameraConfig(dead_pixels=0.01),
        "vignette": CameraConfig(vignette=0.35),
    }
)


def get_camera_config(camera: str | CameraConfig) -> CameraConfig:
    """Return the config of a preset's name, or `camera` itself."""
    if isinstance(camera, CameraConfig):
        return camera
    if not isinstance(camera, str) or camera not in CAMERA_PRESETS:
        raise ValueError(f"camera must be a CameraConfig or one of {', '.join(CAMERA_PRESETS)}; got {camera!r}.")
    return CAMERA_PRESETS[camera]
