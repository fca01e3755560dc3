"""Refuse a forward whose Python state changes from call to call: a counter, a memory, a generator.

A step replays the ops of one call, so such state would stay as it was then. A table that forward computes
once and keeps does no harm, and nor does a tensor that it only leaves behind. A second call tells them apart.
"""

import itertools
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.fx import Node

from hyperlaunch.compat import tree_leaves
from hyperlaunch.errors import CannotCapture
from hyperlaunch.graph.capture.dataflow import is_trainable, owner, reached
from hyperlaunch.graph.capture.mutations import mutates
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.source import is_the_models
from hyperlaunch.graph.ir.step import InputKind, value, where
from hyperlaunch.objectives.terms import ModelWithLoss
from hyperlaunch.user_code.reachable import Reachable, Route, is_of_library, name_of

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SHARED_GENERATORS = {
    "Python's generator": random.random.__self__,  # type: ignore[attr-defined]
    "NumPy's generator": np.random.random.__self__,  # type: ignore[attr-defined]
}
_STANDARD_LIBRARY, _PACKAGES = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
_ONCE = "The step is captured once and then replayed"


def has_users_code(model: nn.Module) -> bool:
    """False for a built-in model, and for one that is wholly of `transformers`."""
    parts = [part for module in model.modules() for part in (type(module), module.forward)]
    return type(model).__module__.startswith("torch.") or not all(map(is_of_library, parts))


def state_of(model_with_loss: ModelWithLoss) -> Reachable:
    roots: dict[str, Any] = {
        path or type(module).__name__: module
        for prefix, model in model_with_loss.by_prefix().items()
        for path, module in model.named_modules(prefix=prefix)
    }
    return Reachable(
        {**roots, "objective": model_with_loss, **_SHARED_GENERATORS}, lambda x: isinstance(x, nn.Module)
    )


@contextmanager
def restored(state: Reachable) -> Iterator[None]:
    """Whatever forward keeps meanwhile is fake, so it is undone."""
    holders: dict[int, Any] = {}
    caches = []
    for _, found in state:
        if isinstance(found, dict | list | set | deque):
            holders[id(found)] = found
        elif isinstance(found, FunctionType):
            holders |= {id(found.__globals__): found.__globals__} if state.is_users(found) else {}
        elif state.has_attributes(found):
            holder = found if isinstance(found, type) else vars(found)
            holders[id(holder)] = holder
        elif hasattr(type(found), "cache_clear") and state.is_users(found):
            caches.append(found)
    before = [(holder, _contents(holder)) for holder in holders.values()]
    try:
        yield
    finally:
        for holder, contents in before:
            _put_back(holder, contents)
        for cache in caches:
            cache.cache_clear()


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, type):
        return dict(vars(holder))
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def _put_back(holder: Any, before: dict[Any, Any]) -> None:
    now = _contents(holder)
    added = now.keys() - before.keys()
    changed = {key: item for key, item in before.items() if key not in now or now[key] is not item}
    if isinstance(holder, type):
        for key in added:
            delattr(holder, key)
        for key, item in changed.items():
            setattr(holder, key, item)
    elif isinstance(holder, dict):
        for key in added:
            del holder[key]
        holder.update(changed)
    elif added or changed:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(before.values())


def refuse_changing_state(state: Reachable, recorder: Recorder, call: Callable[[], Any]) -> None:
    """`call` runs the forward, and `recorder` records it."""
    call()
    first, after_first = list(recorder.graph.nodes), dict(state)
    summaries = {route: _summary(found) for route, found in after_first.items()}
    call()
    known, after_second = set(first), dict(state)
    second = [node for node in recorder.graph.nodes if node not in known]
    for route, found in after_second.items():
        if route in summaries and _summary(found) != summaries[route]:
            line = _line_that_changes(lambda: _summary(state.at(route)), call)  # noqa: B023
            raise CannotCapture(f"{line}: {_fault_of(route, found)}")
    tensors = {route: x for route, x in after_first.items() if isinstance(x, Tensor)}
    replaced = {id(x) for route, x in tensors.items() if after_second.get(route) is not x}
    _refuse_memory(recorder, first, second, tensors, replaced)
    _refuse_other_ops(first, second)


def _summary(found: Any) -> Any:
    """What shows a change of this value itself. Its parts have their own."""
    if isinstance(found, (*_GENERATORS, np.ndarray)) and not isinstance(found, random.SystemRandom):
        return hash(pickle.dumps(found))
    if isinstance(found, int | float | str | np.generic | itertools.count):
        return repr(found)
    return len(found) if isinstance(found, dict | list | tuple | set | deque) else type(found)


def _fault_of(route: Route, found: Any) -> str:
    if isinstance(found, _GENERATORS):
        return (
            f"this draws from {name_of(route)}. {_ONCE}, so every step would get the same numbers. Use "
            "torch.rand, and torch.where in place of `if`."
        )
    return (
        f"this changes {name_of(route)} in every call. {_ONCE}, so it would keep its first value. Remove "
        "that, or give the value with the batch, to an objective of your own."
    )


def _line_that_changes(read: Callable[[], Any], call: Callable[[], Any]) -> str:
    """Follows one more call, line by line."""
    before, lines, is_found = read(), ["forward"], False

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal is_found
        file = frame.f_code.co_filename
        is_standard = file.startswith(_STANDARD_LIBRARY) and not file.startswith(_PACKAGES)
        if is_found or is_standard or not is_the_models(file):
            return None
        is_found = read() != before
        if not is_found:
            running = frame.f_back if event == "return" else frame
            if running and is_the_models(running.f_code.co_filename):
                lines.append(f"{running.f_code.co_filename}:{running.f_lineno}")
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return lines[-1]


def _is_feed(node: Node) -> bool:
    return node.op == "placeholder" and node.meta["input"].kind is InputKind.FEED


def _refuse_memory(
    recorder: Recorder,
    first: list[Node],
    second: list[Node],
    kept: Mapping[Route, Tensor],
    replaced: set[int],
) -> None:
    """Of the tensors that the first call has made, the second may only read those that never change."""
    varying = reached(first, lambda node: _is_feed(node) or is_trainable(recorder.step, node))
    earlier = {node for node in first if node.op != "placeholder"}
    for node in second:
        for source in filter(earlier.__contains__, node.all_input_nodes):
            if (
                source in varying
                or id(value(source)) in replaced
                or (mutates(node) and owner(node) in earlier)
            ):
                name = next((name_of(route) for route, x in kept.items() if x is value(source)), "a tensor")
                raise CannotCapture(
                    f"{where(node)}: this reads {name}, which the call before has left behind. {_ONCE}, and "
                    "carries nothing from one batch to the next. Compute it anew in each call."
                )


def _refuse_other_ops(first: list[Node], second: list[Node]) -> None:
    """Only ops on the batch are compared, since the second call may find a table where the first made it."""
    of_batch = reached([*filter(_is_feed, second), *first, *second], _is_feed)
    calls = ([x for x in each if x in of_batch and x.op != "placeholder"] for each in (first, second))
    for one, other in itertools.zip_longest(*calls):
        if _as_text(one) != _as_text(other):
            raise CannotCapture(
                f"{where(one or other)}: the model computes something else here when it is called again. "
                f"{_ONCE}, so every step would be like the first. Make each call do the same."
            )


def _as_text(node: Node | None) -> str:
    if node is None:
        return ""
    plain = [repr(x) for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, int | float)]
    return f"{getattr(node.target, '__name__', '')}{plain}"
