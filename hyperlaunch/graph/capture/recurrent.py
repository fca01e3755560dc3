"""Record each call of a recurrent layer as one op."""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hyperlaunch.graph.ir.effects import first_input, op_name
from hyperlaunch.graph.ir.recurrent_ops import OP_FOR
from hyperlaunch.graph.ir.step import value

aten = torch.ops.aten


def record_recurrent(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return OP_FOR[function](*args, None, False, False)


def skip_whole_parts(graph: Graph) -> None:
    """Remove cuts and joins that have all of a tensor as their one part, since they seem to mix positions.

    `transformers` does that around a scan, and appends attention's keys to an empty cache.
    """
    for node in graph.nodes:
        whole = _source_of(node)
        if whole is None:
            continue
        source, result = value(whole), value(node)
        if (source.shape, source.dtype) != (result.shape, result.dtype):
            continue
        if source.stride() == result.stride():
            node.replace_all_uses_with(whole)
        elif result.is_contiguous():
            node.target, node.args, node.kwargs = aten.contiguous.default, (whole,), {}


def _source_of(node: Node) -> Node | None:
    """The tensor that the node is a part of, or the last that it joins."""
    if node.target is getitem and op_name(first_input(node)) == "tensor_split":
        return first_input(first_input(node))
    parts: Any = node.args[0] if node.target is aten.cat.default else [None]
    return parts[-1]
