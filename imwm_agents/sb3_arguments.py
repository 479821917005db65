"""Validation of the arguments that `learn`, `save` and `load` accept because SB3's algorithms do."""

import warnings
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from imwm_agents.observations import get_image_shape
from imwm_agents.training.config import MAX_STEP_COUNT
from imwm_agents.utils.validation import validate_integer

SAVED_ATTRIBUTES = frozenset(
    {"observation_space", "action_space", "policy_kwargs", "training_config", "num_timesteps", "seed"}
)


def parse_step_count(name: str, value: float | None) -> int | None:
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():  # SB3's users write 1e4
        value = int(value)
    validate_integer(name, value, 1, MAX_STEP_COUNT)
    return int(value)


def validate_saved_attributes(
    agent: BaseAlgorithm, exclude: Iterable[str] | None, include: Iterable[str] | None
) -> None:
    if names := sorted(SAVED_ATTRIBUTES.intersection(exclude or ())):
        raise ValueError(f"exclude must not contain {names}: an agent file always stores them.")
    if names := sorted(set(include or ()).intersection(vars(agent)) - SAVED_ATTRIBUTES - {"policy"}):
        raise ValueError(f"include must not contain {names}: an agent file stores no pickled objects.")


def validate_custom_objects(agent: BaseAlgorithm, replacements: dict[str, Any], image_shape: tuple[int, ...]) -> None:
    for name, value in replacements.items():
        if name not in SAVED_ATTRIBUTES:
            warnings.warn(
                f"custom_objects[{name!r}] has no effect: an agent file does not store it. "
                "Pass training=TrainingConfig(...) to change hyperparameters.",
                stacklevel=3,
            )
        elif value != getattr(agent, name) and not (
            name == "observation_space" and get_image_shape(value) == image_shape
        ):
            raise ValueError(
                f"custom_objects[{name!r}] must equal the stored {getattr(agent, name)}, got {value}. "
                "It cannot be replaced; omit it."
            )
