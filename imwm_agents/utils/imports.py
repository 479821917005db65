"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def import_optional(module_name: str, purpose: str, extra: str | None = None) -> ModuleType:
    """Import a module from an extra, or raise `ValueError` with the install command.

    :param extra: None means the extra that has the module's top-level name.
    """
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise ValueError(
            f'{purpose} requires {package}. In a clone of imwm, run: pip install ".[{extra or package}]"'
        ) from error
