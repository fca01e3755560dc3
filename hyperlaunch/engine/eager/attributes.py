"""What a model keeps from call to call beside its weights: counters, memories, and unsaved buffers."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.python_state import state_of
from hyperlaunch.objectives.terms import ModelWithLoss
from hyperlaunch.user_code.reachable import Reachable, Route, name_of

Attributes = list[tuple[Any, dict[str, Any]]]
_OF_EVERY_MODULE = {f".{name}" for name in vars(nn.Module())}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}


def holders_of(module: nn.Module) -> list[Any]:
    """Its modules, and the user's objects that these reach."""
    reachable = Reachable({"": module}, lambda x: isinstance(x, nn.Module))
    objects = (
        x for _, x in reachable if reachable.has_attributes(x) and not isinstance(x, type | ModuleType)
    )
    return list({id(x): x for x in (*module.modules(), *objects)}.values())


def copies_of_attributes(holders: Iterable[Any]) -> Attributes:
    """With their buffers. Parameters and activations are not copied."""
    return [(holder, {name: _copied(x) for name, x in vars(holder).items()}) for holder in holders]


def _copied(value: Any) -> Any:
    if (
        isinstance(value, Tensor) and value.grad_fn is not None
    ):  # It would keep an earlier call's graph alive.
        return value.detach().requires_grad_()
    if isinstance(value, Tensor):
        return value if value.requires_grad or isinstance(value, nn.Parameter) else value.clone()
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return (
        copy.copy(value)
        if isinstance(value, list | set | deque | Counter | defaultdict | np.ndarray)
        else value
    )


@contextmanager
def with_attributes(attributes: Attributes) -> Iterator[None]:
    """The holders have these meanwhile, and then their own again. Their parameters stay as they are."""
    with ExitStack() as stack:
        for holder, values in attributes:
            own = {name: x for name, x in vars(holder).items() if name == "_parameters"}
            stack.enter_context(patch.dict(vars(holder), {**values, **own}, clear=True))
        yield


class ChangingState:
    """Finds, saves and restores the values that have changed since the model was built.

    It follows what capture follows: attributes of modules and of the user's objects, and the variables that
    the user's functions name. `saved_buffers` are left to the checkpoint's own tensors.
    """

    def __init__(self, model: ModelWithLoss, saved_buffers: Collection[str], device: torch.device) -> None:
        self._model, self._reachable, self._device = model, state_of(model), device
        self._saved_buffers = saved_buffers
        self._first = self._values()

    def changed(self) -> dict[Route, Any]:
        values = self._values().items()
        return {route: x for route, x in values if not _is_same(x, self._first.get(route, _Unsavable))}

    def restore(self, values: Mapping[Route, Any]) -> None:
        for route, value in values.items():
            try:
                self._reachable.put(route, _from_plain(value, self._reachable.at(route), self._device))
            except (AttributeError, KeyError) as error:
                raise InputError(
                    f"The checkpoint holds {name_of(route)}, which this model has no place for. Make what "
                    "holds it in __init__, or restore the code that the run trained with."
                ) from error

    def _values(self) -> dict[Route, Any]:
        found = {
            route: x
            for route, x in self._reachable
            if len(route) > 1 and not route[-1].startswith("[") and _OF_EVERY_MODULE.isdisjoint(route)
        }
        for path, module in self._model.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if f"{path}.{name}".lstrip(".") not in self._saved_buffers:
                    found[path or type(module).__name__, f".{name}"] = buffer
        values = {}
        for route, value in found.items():
            with suppress(_Unsavable):  # It is code, or an object whose own attributes are among these.
                values[route] = _to_plain(value)
        return values


class _Unsavable(Exception):
    pass


def _to_plain(value: Any) -> Any:
    """A copy that `torch.load` takes without running code. A container becomes its kind and its items."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is Tensor and not value.is_meta:
        return "on the host" if value.is_cpu else "on the device", value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "number", torch.from_numpy(np.array(value))
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return name, [_to_plain(item) for item in value]
    if type(value) is deque:
        return "deque", [_to_plain(list(value)), value.maxlen]
    if isinstance(value, dict):
        return "dict", [_to_plain(item) for item in value.items()]
    raise _Unsavable


def _from_plain(plain: Any, present: Any, device: torch.device) -> Any:
    """`present` is the value that this replaces, if any. It has the class of a dict or a named tuple."""
    if not isinstance(plain, tuple):
        return plain
    kind, content = plain
    if isinstance(content, Tensor):
        if kind in ("array", "number"):
            return content.numpy() if kind == "array" else content.numpy()[()]
        return content.to(device if kind == "on the device" else "cpu")
    if kind == "dict":
        mapping = copy.copy(present) if isinstance(present, dict) else {}
        mapping.clear()
        for _, (plain_key, item) in content:
            key = _from_plain(plain_key, None, device)
            mapping[key] = _from_plain(
                item, mapping[key] if isinstance(mapping, defaultdict) else None, device
            )
        return mapping
    items = [_from_plain(item, None, device) for item in content]
    if kind == "deque":
        return deque(*items)
    return type(present)(*items) if hasattr(present, "_fields") else _SEQUENCES[kind](items)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) is type(other) and repr(one) == repr(other)
