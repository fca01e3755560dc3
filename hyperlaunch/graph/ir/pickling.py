"""A step as bytes, for the cache. The bytes say all that the passes can see of it.

Other people's code has no such form: its name stays the same when it is edited.
"""

import io
import pickle
from dataclasses import fields
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hyperlaunch.compat import FakeTensor, OpOverload, real_tensors
from hyperlaunch.graph.ir.attention import Attention, attentions_named, learn
from hyperlaunch.graph.ir.step import StepGraph

_KNOWN_OPS = ("aten", "prims", "hyperlaunch")
_KNOWN_CODE = ("hyperlaunch", "torch", "builtins", "_operator", "collections", "copyreg", "functools")
_OF_THIS_PROCESS = ("objective", "fake_mode", "fake_calls", "gather", "capture_again", "rank")


class NotPicklable(Exception):
    pass


def dumps(step: StepGraph, *more: Any) -> bytes:
    parts = {x.name: getattr(step, x.name) for x in fields(step) if x.name not in _OF_THIS_PROCESS}
    del parts["model_inputs"]  # A set has another order in each process.
    file = io.BytesIO()
    try:
        _Pickler(file).dump((parts, sorted(step.model_inputs), more))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise NotPicklable(str(error)) from error
    return file.getvalue()


def load_into(step: StepGraph, content: bytes) -> None:
    """Values that are laid out alike become one fake tensor, so no pass that edits a graph may follow."""
    with step.fake_mode:
        parts, model_inputs, _ = pickle.loads(content)
    vars(step).update(parts, model_inputs=set(model_inputs))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._fakes: dict[Any, Tensor] = {}

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Node):  # Its inputs have come before it.
            meta = (
                x.meta | {"val": map_aggregate(x.meta["val"], self._first_alike)}
                if "val" in x.meta
                else x.meta
            )
            return _node, (x.graph, x.op, x.target, x.args, x.kwargs, x.name, meta, attentions_named(x.args))
        if isinstance(x, Graph):
            return Graph, (), list(x.nodes), None, None, _has_its_nodes
        if isinstance(x, FakeTensor):
            return _fake, _layout(x)
        if isinstance(x, Tensor):
            with real_tensors():
                content = x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return _real, (content, tuple(x.shape), x.dtype, x.device)
        if isinstance(x, OpOverload):
            if x.namespace not in _KNOWN_OPS:
                raise NotPicklable(str(x))
            return _op, tuple(str(x).split("."))
        is_code = isinstance(x, type | FunctionType | BuiltinFunctionType)
        if is_code and (x.__module__ or "builtins").partition(".")[0] not in _KNOWN_CODE:
            raise NotPicklable(repr(x))
        return NotImplemented

    def _first_alike(self, x: Any) -> Any:
        return self._fakes.setdefault(_layout(x), x) if isinstance(x, FakeTensor) else x


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad


def _node(
    graph: Graph,
    op: str,
    target: Any,
    args: Any,
    kwargs: Any,
    name: str,
    meta: dict[str, Any],
    attentions: dict[str, Attention],
) -> Node:
    learn(attentions)
    node = graph.create_node(op, target, args, kwargs, name)
    node.meta = meta
    return node


def _has_its_nodes(graph: Graph, nodes: list[Node]) -> None:
    """Each has added itself."""


def _fake(shape: Any, stride: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device, requires_grad=requires_grad)


def _real(content: bytes, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    with real_tensors():
        flat = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
        return flat.view(shape).to(device)


def _op(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)
