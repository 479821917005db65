"""Export of a tensor function to an ONNX Runtime session, with a disk cache of the graphs."""

import hashlib
import io
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor, nn

from imwm_agents.utils.files import atomic_write

OPSET_VERSION = 20
CHECKSUM_SIZE = 32
EXAMPLE_SIZE = 3  # of each dynamic axis while tracing; 0 or 1 would be broadcast
TRACED_PACKAGES = ("models", "planning")

type TensorFunction = Callable[..., list[Tensor]]
type DynamicAxes = list[dict[int, str]]

_export_lock = threading.Lock()  # the exporter has global state


class _ExportWrapper(nn.Module):
    """Presents a function and the module whose weights it reads as one module, which the exporter requires."""

    def __init__(self, function: TensorFunction, module: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.module = module
        self.training = module.training  # the exporter restores every submodule to this mode

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def create_session(
    function: TensorFunction, module: nn.Module, inputs: list[Tensor], dynamic_axes: DynamicAxes, key: str
) -> Any:
    """A single-threaded session that computes `function` with a copy of `module`'s current weights.

    :param inputs: examples. The session's inputs are named by their indices, and it omits those that are unused.
    :param key: identifies the graph, that is, all that `function` depends on except the values of the weights.
    """
    import onnx

    wrapper = _ExportWrapper(function, module)
    weights = wrapper.state_dict()
    # The exporter gives tied weights one name, so their graph must not serve untied ones.
    path = _get_cache_path(f"{key} {_list_canonical_names(weights)}")
    content = _read_cached_graph(path)
    if content is None:
        content = _simplify_graph(_export_graph(wrapper, inputs, dynamic_axes))
        with suppress(OSError), atomic_write(path) as temporary_path:  # a read-only cache only costs time
            temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
    model = onnx.load_from_string(content)

    used_names = {name for node in model.graph.node for name in node.input} | {out.name for out in model.graph.output}
    graph_inputs = [value for value in model.graph.input if value.name in used_names]
    del model.graph.input[:]
    for value in graph_inputs:
        if value.name in weights:
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights[value.name].numpy(), value.name))
        else:
            model.graph.input.append(value)

    return _load_session(model.SerializeToString())


def _load_session(content: bytes, **settings: Any) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    for name, value in {"intra_op_num_threads": 1, "log_severity_level": 3, **settings}.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _simplify_graph(content: bytes) -> bytes:
    """Fold the constants that depend on no weight, so that each later load has fewer nodes to optimize."""
    level = import_onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC  # its result is standard ONNX, for any CPU
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.onnx")
        _load_session(content, graph_optimization_level=level, optimized_model_filepath=str(path))
        return path.read_bytes()


@torch.inference_mode(False)
@torch.no_grad()
def _export_graph(wrapper: _ExportWrapper, inputs: list[Tensor], dynamic_axes: DynamicAxes) -> bytes:
    """The graph with the weights as further inputs, so that it serves every agent of these sizes."""
    examples = tuple(
        torch.zeros(
            [EXAMPLE_SIZE if axis in axes else size for axis, size in enumerate(tensor.shape)], dtype=tensor.dtype
        )
        for tensor, axes in zip(inputs, dynamic_axes, strict=True)
    )
    names = [f"input{index}" for index in range(len(inputs))]
    file = io.BytesIO()
    with _export_lock, warnings.catch_warnings(action="ignore"), torch.autocast("cpu", enabled=False):
        torch.onnx.export(
            wrapper,
            examples,
            file,  # type: ignore[arg-type]
            input_names=names,
            dynamic_axes=dict(zip(names, dynamic_axes, strict=True)),
            opset_version=OPSET_VERSION,
            export_params=False,
            keep_initializers_as_inputs=True,  # or weights that happen to be equal would be merged
            do_constant_folding=False,  # ONNX Runtime folds them when it has their values
            dynamo=False,  # the newer exporter takes 40 times as long
        )
    return file.getvalue()


def _list_canonical_names(weights: dict[str, Tensor]) -> list[str]:
    """For each tensor, the name of the first that has the same memory."""
    names: dict[int, str] = {}
    return [names.setdefault(tensor.data_ptr(), name) for name, tensor in weights.items()]


def _read_cached_graph(path: Path) -> bytes | None:
    """The graph that follows its SHA-256 in the file, or None if the file is missing, unreadable or corrupt."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[CHECKSUM_SIZE:]
    return content if hashlib.sha256(content).digest() == stored[:CHECKSUM_SIZE] else None


def _get_cache_path(key: str) -> Path:
    digest = hashlib.sha256(f"{_hash_source()} {torch.__version__} {key}".encode()).hexdigest()
    return platformdirs.user_cache_path("imwm") / "onnx" / f"{digest[:32]}.onnx"


@cache
def _hash_source() -> str:
    """A hash of the code that is traced, so that an edit or an upgrade invalidates the cache."""
    package_directory = Path(__file__).parents[2]
    paths = sorted(path for name in TRACED_PACKAGES for path in (package_directory / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry disabled. It reads the variable only during the import."""
    is_set_by_caller = "ORT_DISABLE_TELEMETRY" in os.environ
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    finally:
        if not is_set_by_caller:
            del os.environ["ORT_DISABLE_TELEMETRY"]
    return onnxruntime
