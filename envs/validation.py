"""Checks of numeric arguments."""

from numbers import Integral
from typing import Any

import numpy as np


def validate_integer(name: str, value: Any, maximum: int) -> int:
    """Return `value` as an int, or raise ValueError unless it is an integer from 1 to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer from 1 to {maximum}, got {value!r}.")
    return int(value)


def validate_vector(name: str, value: Any, size: int) -> np.ndarray:
    """Return `value` as a new float64 vector, or raise ValueError unless it has `size` finite elements."""
    vector = np.array(value, dtype=np.float64)
    if vector.shape != (size,):
        raise ValueError(f"{name} must have shape {(size,)}, got {vector.shape}.")
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} must be finite, got {vector}.")
    return vector
