"""`CameraConfig` and the presets."""

from dataclasses import asdict

import pytest

from imwm_envs import CAMERA_PRESETS, CameraConfig
from imwm_envs.camera.config import get_camera_config


def get_enabled_fields(config):
    return {name: value for name, value in asdict(config).items() if value}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("gain", -0.1),
        ("gain", 0.7),
        ("noise", float("nan")),
        ("blur", "1"),
        ("shift", True),
        ("jpeg_quality", 0),
        ("jpeg_quality", 60.5),
        ("independent_goal_lighting", 1),
    ],
)
def test_camera_config_invalid_value_raises(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value!r}"):
        CameraConfig(**{name: value})


@pytest.mark.parametrize("camera", ["dark", None, {"gain": 0.2}])
def test_get_camera_config_unknown_preset_lists_presets(camera):
    with pytest.raises(ValueError, match=", ".join(CAMERA_PRESETS)):
        get_camera_config(camera)


def test_all_preset_combines_twelve_presets_at_equal_strengths():
    excluded_names = {"all", "goal-lighting", "lens-distortion", "motion-blur", "dead-pixels", "vignette"}
    names = CAMERA_PRESETS.keys() - excluded_names
    expected = {key: value for name in names for key, value in get_enabled_fields(CAMERA_PRESETS[name]).items()}
    assert len(names) == 12
    assert get_enabled_fields(CAMERA_PRESETS["all"]) == expected
