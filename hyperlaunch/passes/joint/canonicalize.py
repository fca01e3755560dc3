"""Fold views and casts that change nothing, and spare an embedding's gradient its own dense copy.

t(t(x)), detach(x), x.to(x.dtype)          x
view(view(x, a), b)                        view(x, b)
dw + embedding_backward(dy, tokens)        add_rows(dw, tokens, dy)
"""

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import CAST, UNSAFE_VIEW
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, is_sole_use, remove_dead
from hyperlaunch.graph.ir.step import StepGraph, value
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten
_RESHAPES = (aten.view.default, UNSAFE_VIEW)


class Canonicalize(GraphPass):
    name = "canonicalize"

    def run(self, step: StepGraph) -> str:
        before = sum(len(graph.nodes) for graph in step.graphs)
        # A cast makes a copy, which matters once something writes in place.
        may_alias = all(effect(node) is not Effect.BARRIER or node.op == "output" for node in step.nodes())
        for node in step.nodes():
            if (same := _same_as(node, may_alias)) is not None:
                node.replace_all_uses_with(same)
                node.graph.erase_node(node)
            elif node.target in _RESHAPES and first_input(node).target in _RESHAPES:
                _skip_inner_reshape(node)
        for graph in step.graphs:
            remove_dead(graph)
        for node in step.nodes():
            if node.target is aten.add.Tensor and step.target.hardware.device == "cpu":
                _add_rows_in_place(step, node)
        return f"{before - sum(len(graph.nodes) for graph in step.graphs)} nodes folded"


def _layout(node: Node) -> object:
    x = value(node)
    if not isinstance(x, Tensor):
        return node
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return (x.shape, strides, x.storage_offset(), x.dtype, x.device, x.is_conj(), x.is_neg())


def _same_as(node: Node, may_alias: bool) -> Node | None:
    """An earlier node that shows the very same elements."""
    if node.target is CAST and may_alias:
        return first_input(node) if _layout(node) == _layout(first_input(node)) else None
    same, earlier = None, node
    while effect(earlier) is Effect.VIEW:
        earlier = first_input(earlier)
        same = earlier if _layout(earlier) == _layout(node) else same
    return same


def _skip_inner_reshape(node: Node) -> None:
    source = first_input(first_input(node))
    if value(source).is_contiguous() and isinstance(node.args[1], list | tuple):
        node.replace_input_with(first_input(node), source)


def _add_rows_in_place(step: StepGraph, node: Node) -> None:
    """On CPUs only: a GPU would add the rows with atomics, in no fixed order."""
    for dense, sparse in (node.args, node.args[::-1]):
        if not isinstance(dense, Node) or not isinstance(sparse, Node) or node.kwargs:
            return
        is_plain = sparse.target is aten.embedding_dense_backward.default and sparse.args[3:] == (-1, False)
        if is_plain and is_sole_use(dense) and len(sparse.users) == 1 and _layout(dense) == _layout(sparse):
            node.replace_all_uses_with(step.insert(node, ops.add_rows, dense, sparse.args[1], sparse.args[0]))
            node.graph.erase_node(node)
            node.graph.erase_node(sparse)
            return
