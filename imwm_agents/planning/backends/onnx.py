"""The CPU backend. ONNX Runtime spends a fraction of PyTorch's time on each small operation."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import Any, cast, get_type_hints

import numpy as np
import torch
from torch import Tensor, nn

from imwm_agents.models.networks import hash_weights
from imwm_agents.planning.backends.base import Backend, flatten_tensors, unflatten_tensors
from imwm_agents.planning.backends.onnx_export import create_session

MAX_CACHED_AGENT_COUNT = 2
CANDIDATE_NDIM = 4  # a float argument with this many axes is (B, S, H, A)
MIN_SHARD_ENV_COUNT = 4

_thread_count = ContextVar("thread_count", default=1)
# Sessions by agent, so that a worker builds them once, and not for each job that brings a copy of the agent.
_session_cache: OrderedDict[tuple[str, str], dict[object, _Session]] = OrderedDict()


class OnnxBackend(Backend):
    """Compiles functions with a copy of `module`'s current weights.

    :param settings: describes everything else that the functions depend on.
    :param min_shard_size: the fewest candidates that are worth another thread.
    """

    def __init__(self, module: nn.Module, settings: str, min_shard_size: int) -> None:
        self._module = module
        self._settings = f"{settings} {module}"
        self._min_shard_size = min_shard_size
        key = (self._settings, hash_weights(module))
        self._sessions = _session_cache.pop(key, {})
        _session_cache[key] = self._sessions
        if len(_session_cache) > MAX_CACHED_AGENT_COUNT:
            _session_cache.popitem(last=False)

    def compile[F: Callable[..., Any]](self, function: F) -> F:
        name = function.__qualname__

        def run(*arguments: Any, **options: int) -> Any:
            arrays = [tensor.numpy() for tensor in flatten_tensors(arguments)]
            # The batch size and the number of candidates are dynamic. Any other shape has its own session.
            key = (name, *options.items(), *[array.shape[1 + _has_candidates(array) :] for array in arrays])
            if key not in self._sessions:
                self._sessions[key] = _Session(function, arguments, options, self._module, f"{self._settings} {key}")
            return self._sessions[key].run(arrays, self._min_shard_size)

        return cast(F, run)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Move PyTorch's threads to the sessions. Its own would spin on the cores between operations."""
        thread_count = torch.get_num_threads()
        if thread_count == 1:  # another thread may have lowered it, and will restore it
            yield
            return
        token = _thread_count.set(thread_count)
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)
            _thread_count.reset(token)


class _Session:
    """One function for one set of shapes. It keeps no reference to the function or the module."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, int],
        module: nn.Module,
        key: str,
    ) -> None:
        def call_flat(*inputs: Tensor) -> list[Tensor]:
            return flatten_tensors((function(*unflatten_tensors(inputs, arguments), **options),))

        tensors = flatten_tensors(arguments)
        dynamic_axes = [{0: "batch", 1: "candidates"} if _has_candidates(t.numpy()) else {0: "batch"} for t in tensors]
        self._session = create_session(call_flat, module, tensors, dynamic_axes, key)
        self._output_type = get_type_hints(function)["return"]
        self._output_names = [value.name for value in self._session.get_outputs()]
        self._inputs = [(value.name, int(value.name.removeprefix("input"))) for value in self._session.get_inputs()]
        self._candidate_index = next((index for index, axes in enumerate(dynamic_axes) if len(axes) > 1), None)

    def run(self, arrays: list[np.ndarray], min_shard_size: int) -> Any:
        """Each thread takes its shard through all layers. Splitting each layer would move data between the caches."""
        axis, shards = self._split_inputs(arrays, min_shard_size)
        try:
            futures = [_get_thread_pool(os.getpid()).submit(self._run_shard, shard) for shard in shards[1:]]
        except RuntimeError:  # a thread may plan after the main one has ended, when pools accept no more work
            futures = []
        if futures:
            shard_outputs = [self._run_shard(shards[0]), *(future.result() for future in futures)]
            outputs = [np.concatenate(pieces, axis) for pieces in zip(*shard_outputs, strict=True)]
        else:
            outputs = self._run_shard(arrays)
        tensors = map(torch.from_numpy, outputs)
        return next(tensors) if self._output_type is Tensor else self._output_type(*tensors)

    def _split_inputs(self, arrays: list[np.ndarray], min_shard_size: int) -> tuple[int, list[list[np.ndarray]]]:
        """Split by candidates if the function has them, and otherwise by environments. Returns the axis too."""
        index = self._candidate_index
        if index is None:
            bounds = _get_shard_bounds(len(arrays[0]), len(arrays[0]) // MIN_SHARD_ENV_COUNT)
            return 0, [[array[start:end] for array in arrays] for start, end in bounds]
        batch_size, candidate_count = arrays[index].shape[:2]
        bounds = _get_shard_bounds(candidate_count, batch_size * candidate_count // min_shard_size)
        return 1, [[*arrays[:index], arrays[index][:, start:end], *arrays[index + 1 :]] for start, end in bounds]

    def _run_shard(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(self._output_names, {name: arrays[index] for name, index in self._inputs})


def _has_candidates(array: np.ndarray) -> bool:
    return array.ndim == CANDIDATE_NDIM and array.dtype != np.uint8


def _get_shard_bounds(size: int, max_shard_count: int) -> list[tuple[int, int]]:
    """The start and the end of each thread's shard, or nothing if one thread does all the work."""
    shard_count = min(_thread_count.get(), max_shard_count, size)
    return list(pairwise(size * index // shard_count for index in range(shard_count + 1))) if shard_count > 1 else []


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor()
