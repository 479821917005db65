"""Seeding of third-party code that uses the global random generators."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_GLOBAL_RNG_LOCK = threading.RLock()


@contextmanager
def fork_global_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed Python, NumPy and torch (on the CPU and on `device`) for the block, and restore their states afterward.

    All threads share these generators, so blocks in different threads run one at a time.
    """
    gpu_indices = [device.index or 0] if device and device.type == "cuda" else []
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(gpu_indices):
        numpy_state = np.random.get_state()  # noqa: NPY002
        python_state = random.getstate()
        seed = int(seed)
        torch.default_generator.manual_seed(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)
