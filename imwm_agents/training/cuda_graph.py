"""Capture of a gradient step as one CUDA graph, which replaces about a thousand kernel launches with one."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

EAGER_CALL_COUNT = 3  # they create the optimizer state and the libraries' workspaces, which a capture cannot

type Step = Callable[[], dict[str, Tensor]]


class CudaGraphStep:
    """Runs a step eagerly a few times, then captures it once, and replays it for every further call.

    :param generator: the CUDA generator that the step uses besides the global one. A replay reads its current seed.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._stream = torch.cuda.Stream(generator.device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: dict[str, Tensor] = {}
        self._eager_call_count = 0

    def run(self, step: Step) -> dict[str, Tensor]:
        """Return the outputs of `step`, which the next call overwrites.

        :param step: must launch the same kernels on every call, read no tensor on the host, and detach its outputs.
        """
        with torch.cuda.device(self._generator.device):
            if self._eager_call_count < EAGER_CALL_COUNT:
                self._eager_call_count += 1
                return self._run_on_capture_stream(step)
            if self._graph is None:
                self._graph = self._capture(step)
            self._graph.replay()
        return self._outputs

    def _run_on_capture_stream(self, step: Step) -> dict[str, Tensor]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            outputs = step()
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture(self, step: Step) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)
        with torch.cuda.graph(graph, stream=self._stream):
            self._outputs = step()
        return graph
