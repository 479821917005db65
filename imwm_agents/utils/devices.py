"""Device selection."""

import os

import torch
from stable_baselines3.common.utils import get_device


def resolve_device(device: torch.device | str) -> torch.device:
    """Resolve `device` as SB3 does, except that requesting an unavailable GPU raises `ValueError`."""
    try:
        resolved = get_device(device)
    except RuntimeError as error:
        raise ValueError(f"Unknown device {device!r}; expected 'auto', 'cpu' or 'cuda'.") from error
    if device != "auto" and torch.device(device).type != resolved.type:
        raise ValueError(f"device={device!r} requires a GPU, but PyTorch sees no GPU. Use 'cpu' or 'auto'.")
    if resolved.type == "cuda" and resolved.index is None and torch.distributed.is_torchelastic_launched():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))  # torchrun starts one process per GPU
    return resolved
