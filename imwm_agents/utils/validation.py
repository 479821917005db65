"""Range checks of integer parameters."""

from numbers import Integral


def validate_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise `ValueError`, naming the parameter, unless `value` is an integer from `minimum` to `maximum`."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}.")
