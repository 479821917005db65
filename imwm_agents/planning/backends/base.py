"""The interface through which the planner executes its tensor functions, and the eager implementation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


class Backend:
    """Runs functions in PyTorch as they are. It reads masks on the host, to skip the environments that need no work.

    The functions take tensors and named tuples of tensors, all with one row per environment, and integer keywords.
    """

    def compile[F: Callable[..., Any]](self, function: F) -> F:
        """Return an equivalent of one step of the search."""
        return function

    def capture[F: Callable[..., Any]](self, function: F) -> F:
        """Return an equivalent of the whole search."""
        return function

    def activate(self) -> AbstractContextManager[object]:
        """The context in which the compiled functions are called."""
        return nullcontext()

    def update_where[T](self, mask: Tensor, function: Callable[..., T], current: T, *arguments: Any) -> T:
        """`function(current, *arguments)` in the environments of `mask` (B,), and `current` in the others."""
        flags = mask.tolist()
        if all(flags):
            return function(current, *arguments)
        if not any(flags):
            return current
        indices = mask.nonzero()[:, 0]
        updated = function(*(select_rows(argument, indices) for argument in (current, *arguments)))
        return map_tensors(lambda old, new: old.index_copy(0, indices, new), current, updated)

    def group_by_value(self, values: Tensor, maximum: int) -> Iterator[tuple[int, Tensor]]:
        """Partition the environments by their `values` (B,). Yields each group's largest value and its mask."""
        for value in sorted(set(values.tolist())):
            yield value, values == value


class StaticBackend(Backend):
    """Computes every environment and selects by mask, so that no shape or branch depends on a tensor's values."""

    def update_where[T](self, mask: Tensor, function: Callable[..., T], current: T, *arguments: Any) -> T:
        return select_where(mask, function(current, *arguments), current)

    def group_by_value(self, values: Tensor, maximum: int) -> Iterator[tuple[int, Tensor]]:
        yield maximum, values <= maximum


def map_tensors[T](function: Callable[..., Tensor], first: T, *others: T) -> T:
    """Apply `function` to tensors, or field by field to named tuples of tensors."""
    if isinstance(first, tuple):
        return type(first)(*map(function, first, *others, strict=True))
    return function(first, *others)  # type: ignore[return-value]


def select_rows[T](values: T, indices: Tensor) -> T:
    return map_tensors(lambda tensor: tensor.index_select(0, indices), values)


def select_where[T](mask: Tensor, if_true: T, if_false: T) -> T:
    """Choose each environment's rows by `mask` (B,)."""
    return map_tensors(lambda new, old: torch.where(mask.view(-1, *[1] * (new.ndim - 1)), new, old), if_true, if_false)


def flatten_tensors(arguments: tuple[Any, ...]) -> list[Tensor]:
    """The tensors in `arguments`, with each named tuple replaced by its fields."""
    return [tensor for value in arguments for tensor in (value if isinstance(value, tuple) else (value,))]


def unflatten_tensors(tensors: Iterable[Tensor], template: tuple[Any, ...]) -> list[Any]:
    """The inverse of `flatten_tensors`: arrange `tensors` as in `template`."""
    remaining = iter(tensors)
    return [map_tensors(lambda _: next(remaining), value) for value in template]
