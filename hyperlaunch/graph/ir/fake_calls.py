"""Run each distinct op on fake tensors once. Repeated blocks ask the same questions of the same shapes.

A call is known by its op, its plain arguments, and the layout of each tensor. Nothing about blocks is
assumed, so two that differ in a window or a width differ here too. torch's own cache takes ten times as
long to answer, and leaves out composite views and every op of ours.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperlaunch.compat import FakeTensor, OpOverload, fake_like, is_plain_fake, schema

_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unknown(Exception):
    """The result may depend on more than the call's description."""


class _Result(NamedTuple):
    """How to make one of a call's tensors again."""

    like: Tensor
    is_view: bool  # of the first argument
    is_first_argument: bool

    def make(self, args: Any) -> Tensor:
        return args[0] if self.is_first_argument else fake_like(self.like, args[0] if self.is_view else None)


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


class FakeCalls:
    """For calls in one fake mode, where nothing is left for autograd to see."""

    def __init__(self) -> None:
        # The type of what a call returns, and its tensors. None for a call that must run each time.
        self._known: dict[Hashable, tuple[type, list[_Result]] | None] = {}

    def __call__(self, func: Any, args: Any, kwargs: Any, run: Callable[..., Any] = _run) -> Any:
        """What `run` gives, or has given for a call like this one."""
        if not _is_function_of_layouts(func):
            return None if _only_marks(func) else run(func, args, kwargs)
        try:
            key = func, torch.get_default_dtype(), _describe(args), *kwargs, _describe(kwargs.values())
        except _Unknown:
            return run(func, args, kwargs)
        if known := self._known.get(key):
            kind, results = known
            return results[0].make(args) if kind is FakeTensor else kind(x.make(args) for x in results)
        result = run(func, args, kwargs)
        if key not in self._known:
            self._known[key] = _remembered(result, args, kwargs)
        return result


@cache
def _only_marks(func: Any) -> bool:
    """An op of ours that hands a value over, as `set_gradient` does."""
    return isinstance(func, OpOverload) and func.namespace == "hyperlaunch" and not schema(func).returns


@cache
def _is_function_of_layouts(func: Any) -> bool:
    return isinstance(func, OpOverload) and not schema(func).is_mutable and bool(schema(func).returns)


def _describe(values: Any) -> tuple[Hashable, ...]:
    parts: list[Any] = []
    for x in values:
        kind = type(x)
        if kind in _PLAIN:
            parts += kind, x  # 1, 1.0 and True are equal, and promote differently
        elif is_plain_fake(x):
            parts += x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad
        elif isinstance(x, list | tuple):
            parts.append(_describe(x))
        else:
            raise _Unknown
    return tuple(parts)


def _remembered(result: Any, args: Any, kwargs: Any) -> tuple[type, list[_Result]] | None:
    """Only of tensors that are new, or views of the first argument: capture asks what shares memory."""
    items = result if type(result) in (list, tuple) else [result]
    if not all(is_plain_fake(x) and x.grad_fn is None for x in items):
        return None
    first = args[0] if args and isinstance(args[0], Tensor) else None
    taken, results = _storages([*args[first is not None :], *kwargs.values()]), []
    for x in items:
        storage = x.untyped_storage()
        if any(storage is other for other in taken):
            return None
        is_view = first is not None and storage is first.untyped_storage()
        if not is_view:
            taken.append(storage)
        # A copy, since the model may reshape `x` in place.
        results.append(_Result(fake_like(x, x), is_view, x is first))
    return type(result), results


def _storages(values: Any) -> list[Any]:
    storages = []
    for x in values:
        if isinstance(x, Tensor):
            storages.append(x.untyped_storage())
        elif isinstance(x, list | tuple):
            storages += _storages(x)
    return storages
