"""The GPU backend, which replays the whole search as one CUDA graph per input shape."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from imwm_agents.planning.backends.base import StaticBackend, flatten_tensors, map_tensors, unflatten_tensors

MAX_SHAPE_COUNT = 256


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Any


class CudaGraphBackend(StaticBackend):
    """:param fuse_kernels: also compile each step with `torch.compile`."""

    def __init__(self, device: torch.device, fuse_kernels: bool) -> None:
        self._device = device
        self._fuse_kernels = fuse_kernels
        self._memory_pool = torch.cuda.graph_pool_handle()  # graphs replay one at a time, so they can share memory

    def compile[F: Callable[..., Any]](self, function: F) -> F:
        if not self._fuse_kernels:
            return function
        limits: dict[str, Any] = {"recompile_limit": MAX_SHAPE_COUNT, "isolate_recompiles": True}
        return cast(F, torch.compile(function, dynamic=False, fullgraph=True, **limits))

    def capture[F: Callable[..., Any]](self, function: F) -> F:
        graphs: dict[object, _Graph] = {}

        def replay(*arguments: Any, **options: int) -> Any:
            tensors = flatten_tensors(arguments)
            key = (*(tensor.shape for tensor in tensors), *options.items())
            with torch.cuda.device(self._device):
                if key not in graphs:
                    graphs[key] = self._record(function, arguments, options)
                graph, inputs, output = graphs[key]
                for static_input, tensor in zip(inputs, tensors, strict=True):
                    static_input.copy_(tensor, non_blocking=True)
                graph.replay()
                return map_tensors(torch.clone, output)

        return cast(F, replay)

    def _record(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, int]) -> _Graph:
        inputs = [tensor.to(self._device, copy=True) for tensor in flatten_tensors(arguments)]
        static_arguments = unflatten_tensors(inputs, arguments)
        # Libraries allocate their workspaces in a first call, which must run on a side stream and not be captured.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*static_arguments, **options)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory_pool, capture_error_mode="thread_local"):
            output = function(*static_arguments, **options)
        return _Graph(graph, inputs, output)
