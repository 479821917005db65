import json
from dataclasses import asdict, fields

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT

from imwm_agents import TrainingConfig
from imwm_agents.training.config import COMMON_STAGE_NAMES, TASK_DEFAULTS, get_default_step_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disabled_augmentations": "color"}, "disabled_augmentations must be a tuple of names from .*, got 'color'"),
        ({"disabled_augmentations": ["colour"]}, r"names from \['background', .*got \['colour'\]"),
        ({"distillation_fraction": 1}, "distillation_fraction must be < 1, got 1"),
        ({"encoder_batch_size": 10**9}, "encoder_batch_size must be an integer from 2 to 8192, got 1000000000"),
        ({"lewm_batch_size": 1}, "lewm_batch_size must be"),
        ({"moves_batch_size": 64.5}, "moves_batch_size must be"),
        ({"scorer_learning_rate": -1e-3}, "scorer_learning_rate must be a number from 0 to 1, got -0.001"),
        ({"drift_weight": float("nan")}, "drift_weight must be"),
        ({"predictor_fraction": "0.3"}, "predictor_fraction must be"),
        ({"subgoal_step_limit": 10**9}, "subgoal_step_limit must be"),
        ({"cuda_graph": "no"}, "cuda_graph must be True or False"),
        ({"distance_fraction": 0.9}, r"distance_fraction \+ moves_fraction must be <= 1, got 1.1"),
        ({f"{name}_fraction": 0 for name in COMMON_STAGE_NAMES}, "at least one of"),
    ],
)
def test_training_config_invalid_field_raises(options, message):
    with pytest.raises(ValueError, match=message):
        TrainingConfig(**options)


def test_training_config_numpy_scalars_survive_json():
    config = TrainingConfig(encoder_batch_size=np.int64(8), drift_weight=np.float32(0.5))
    assert TrainingConfig(**json.loads(json.dumps(asdict(config)))) == config


def test_training_config_docs_state_every_default():
    text = (REPOSITORY_ROOT / "docs" / "training.md").read_text()
    rows = [
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| `")
    ]
    documented = {row[0]: row[1] for row in rows if len(row) == 3}
    for stage_name, *values in (row for row in rows if len(row) == 4):
        names = [f"{stage_name}_{suffix}" for suffix in ("fraction", "batch_size", "learning_rate")]
        documented.update(zip(names, values, strict=True))
    expected = {field.name: str(field.default) for field in fields(TrainingConfig)}
    assert {name: documented.get(name) for name in expected} == expected


def test_default_step_count_follows_task_or_frame_count():
    assert get_default_step_count("cube", 7) == 64_000
    assert [get_default_step_count(None, count) for count in (7, 60_000, 10**7)] == [14_000, 40_000, 120_000]


def test_episode_count_is_proportional_for_short_runs():
    assert [TASK_DEFAULTS["tworoom"].get_episode_count(count) for count in (1, 7000, 10**6)] == [50, 1000, 2000]
