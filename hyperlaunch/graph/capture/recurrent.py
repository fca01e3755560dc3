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


def record_recurrent(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return OP_FOR[function](*args, None, 0, False)


def skip_whole_parts(graph: Graph) -> None:
    """`transformers` cuts a scan's sequence into all of it and nothing, and joins the one result.

    Those ops would seem to mix positions, and would copy.
    """
    for node in graph.nodes:
        if (whole := _whole_of(node)) and value(whole).shape == value(node).shape:
            node.replace_all_uses_with(whole)


def _whole_of(node: Node) -> Node | None:
    if node.target is getitem and op_name(first_input(node)) == "tensor_split":
        return first_input(first_input(node))
    parts: Any = node.args[0] if node.target is torch.ops.aten.cat.default else ()
    return parts[0] if len(parts) == 1 and value(parts[0]).stride() == value(node).stride() else None
