"""IMWM reaches goals from pixels. Importing this package also registers the environments."""

import lazy_loader

import imwm_envs  # noqa: F401

# __init__.pyi lists the public names. Each is imported on first use, so `imwm --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
