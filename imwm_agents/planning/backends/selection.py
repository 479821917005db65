"""Choosing a backend, and noticing when the networks that it compiled have changed."""

from dataclasses import replace
from functools import cache
from typing import Any

from torch import nn

from imwm_agents.models import Networks, Rollout
from imwm_agents.models.networks import WorldModelKind
from imwm_agents.planning.backends.base import Backend
from imwm_agents.planning.backends.cuda_graph import CudaGraphBackend
from imwm_agents.planning.backends.onnx import OnnxBackend
from imwm_agents.planning.config import PlannerConfig

STOCK_PACKAGES = ("imwm_agents.", "torch.nn.")
# The fewest candidates that are worth another thread.
MIN_COMPACT_SHARD_SIZE = 64
MIN_LEWM_SHARD_SIZE = 16


def select_backend(networks: Networks, config: PlannerConfig, rollout: Rollout | None) -> Backend:
    """A caller's code runs eagerly, since it may have side effects or depend on state that a trace would freeze."""
    has_user_functions = rollout is not None or bool(config.cost_terms)
    if has_user_functions or networks.kind is WorldModelKind.CUSTOM or any(map(_is_customized, networks.modules())):
        return Backend()
    device = networks.device
    if device.type == "cuda" and config.cuda_graph:
        return CudaGraphBackend(device, config.fuse_kernels)
    if device.type == "cpu" and config.compiled and not config.bfloat16:
        traced_config = replace(config, num_samples=2, num_iterations=0, num_elites=1, initial_std=1.0, solver="cem")
        shapes = (networks.image_shape, networks.input_shapes)
        settings = (traced_config, networks.config, shapes, networks.lewm and networks.lewm.config)
        return OnnxBackend(networks, repr(settings), MIN_LEWM_SHARD_SIZE if networks.lewm else MIN_COMPACT_SHARD_SIZE)
    return Backend()


def compute_fingerprint(networks: Networks) -> list[object]:
    """A value that changes with any submodule, hook, replaced method or weight, except for writes through `.data`."""
    # `modules()`, `parameters()` and `buffers()` would take a fifth of the fast planner's episode.
    modules: list[Any] = [networks]
    fingerprint: list[object] = []
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        fingerprint += (id(module), len(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                fingerprint += (tensor.data_ptr(), tensor.is_inference() or tensor._version)
    return fingerprint


def _is_customized(module: nn.Module) -> bool:
    """Whether `module` is of a caller's class, has a forward hook, or has a method replaced on the instance."""
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    has_overrides = not _get_method_names(type(module)).isdisjoint(vars(module))  # type: ignore[arg-type]
    return has_hooks or has_overrides or not type(module).__module__.startswith(STOCK_PACKAGES)


@cache
def _get_method_names(module_type: type) -> set[str]:
    return {name for name in dir(module_type) if callable(getattr(module_type, name))}
