"""The workaround for a crash between Triton and Mesa."""

import importlib
import os
import sys
from importlib.util import find_spec


def import_triton() -> None:
    """Import Triton so that it can share a process with Mesa's OpenGL, whichever of the two is loaded first.

    Both contain LLVM. A plain import after Mesa binds Triton to Mesa's LLVM symbols and segfaults, and constructing
    any `torch.optim` optimizer imports Triton. `RTLD_DEEPBIND` makes Triton prefer its own symbols.
    Does nothing where Triton is not installed or the platform has no `RTLD_DEEPBIND`.
    """
    if not hasattr(os, "RTLD_DEEPBIND") or find_spec("triton") is None:
        return
    previous_flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_DEEPBIND)
    try:
        importlib.import_module("triton")
    finally:
        sys.setdlopenflags(previous_flags)
