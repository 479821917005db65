import json
from dataclasses import asdict, fields

import numpy as np
import pytest
from helpers import TWOROOM

from imwm_agents import IMWMAgent
from imwm_agents.models import LeWMConfig, ModelConfig

CONFIG_CLASSES = [ModelConfig, LeWMConfig]


def get_size_names(config_class):
    return [field.name for field in fields(config_class) if field.type is int]


@pytest.mark.parametrize("config_class", CONFIG_CLASSES)
@pytest.mark.parametrize("value", [0, 10**9, 2.0, None])
def test_config_invalid_size_names_field(config_class, value):
    size_names = get_size_names(config_class)
    assert len(size_names) > 10
    for name in size_names:
        with pytest.raises(ValueError, match=rf"^{name} must be an integer from 1 to \d+, got {value}\.$"):
            config_class(**{name: value})


@pytest.mark.parametrize("config_class", CONFIG_CLASSES)
def test_config_numpy_sizes_serialize_to_json(config_class):
    default = config_class()
    config = config_class(**{name: np.int64(getattr(default, name)) for name in get_size_names(config_class)})
    assert json.dumps(asdict(config)) == json.dumps(asdict(default))


@pytest.mark.parametrize(
    ("config_class", "settings", "message"),
    [
        (ModelConfig, {"predictor_activation": "tanh"}, "predictor_activation must be one of"),
        (ModelConfig, {"horizon": 1, "block_length": 1}, r"horizon \* block_length must be >= 2"),
        (LeWMConfig, {"encoder_heads": 5}, "encoder_heads must divide encoder_width=192, got 5"),
        (LeWMConfig, {"projector_norm": "group"}, "projector_norm must be one of"),
        (LeWMConfig, {"dropout": 1}, "dropout must be"),
        (LeWMConfig, {"dropout": "0.1"}, "dropout must be"),
    ],
)
def test_config_invalid_settings_raise(config_class, settings, message):
    with pytest.raises(ValueError, match=message):
        config_class(**settings)


@pytest.mark.parametrize(
    "options",
    [
        {"model": ModelConfig(width=16_384)},
        {"world_model": LeWMConfig(patch_size=16, encoder_width=16_384, encoder_heads=4)},
    ],
)
def test_agent_too_many_weights_names_sizes(options):
    with pytest.raises(ValueError, match=r"width=16384.* requires [\d,]+ weights"):
        IMWMAgent(TWOROOM, device="cpu", **options)
