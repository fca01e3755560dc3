"""Rewrite the model's in-place ops as functions of values, so that passes may move and repeat them.

x.add_(y)             x2 = x + y
x[:, 0] = y           x2 = select_scatter(x, y, 1, 0)
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from hyperlaunch.compat import OpOverload, schema
from hyperlaunch.errors import CannotCapture
from hyperlaunch.graph.ir.effects import first_input, op_name
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import StepGraph, label, value, where

aten = torch.ops.aten


def mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def remove_mutations(step: StepGraph) -> None:
    graph = step.graph
    if any(mutates(node) for node in graph.nodes):
        rewriter = _Rewriter(step)
        with rewriter.recorder.recording():
            for node in graph.nodes:
                if node.op != "output":
                    rewriter.visit(node)


class _Rewriter:
    """Keeps the latest value of each node. A view is derived again once its root has been written."""

    def __init__(self, step: StepGraph) -> None:
        self.recorder = Recorder(step)
        self.values: dict[Node, Any] = {}
        self.parents: dict[Node, Node] = {}
        self.writes: Counter[Node] = Counter()  # by root
        self.seen: dict[Node, int] = {}  # the writes to its root that a view's value shows

    def visit(self, node: Node) -> None:
        self.recorder.label = label(node)
        args, kwargs = map_arg((node.args, node.kwargs), self.read)
        if mutates(node):
            self.write(first_input(node), _out_of_place(node, args, kwargs), node)
            self.parents[node], self.seen[node] = first_input(node), -1
            return
        self.values[node] = self.recorder.run(node, args, kwargs)
        if node.args and isinstance(node.args[0], Node) and _shares_memory(node, node.args[0]):
            # What was made without a gradient, and is seen by no other name, may gain one by a write.
            if (
                op_name(node) == "detach"
                and len(node.args[0].users) == 1
                and _is_fresh(node.args[0], self.parents)
            ):
                return
            self.parents[node], self.seen[node] = node.args[0], self.writes[self.root(node.args[0])]

    def root(self, node: Node) -> Node:
        while node in self.parents:
            node = self.parents[node]
        return node

    def read(self, node: Node) -> Any:
        if node in self.parents and self.seen[node] != self.writes[self.root(node)]:
            self.values[node] = self.derive(node, self.read(self.parents[node]))
            self.seen[node] = self.writes[self.root(node)]
        return self.values[node]

    def derive(self, view: Node, parent: Any) -> Any:
        if mutates(view):
            return parent
        return self.recorder.run(view, (parent, *map_arg(view.args[1:], self.read)), view.kwargs)

    def write(self, node: Node, new: Tensor, cause: Node) -> None:
        while node in self.parents:
            # One of several views, as from split, is reached in two steps.
            steps = [self.parents[node], node] if node.target is operator.getitem else [node]
            view, node = node, self.parents[steps[0]]
            old = self.read(node)
            if op_name(view) == "detach" and op_name(self.root(view)) != "detach":
                raise CannotCapture(
                    f"{where(cause)}: {op_name(cause)} changes a value behind autograd's back. Compute a new "
                    "tensor instead."
                )
            if view.target is aten.slice.Tensor:
                new = aten.slice_scatter(old, new, *view.args[1:])
            elif view.target is aten.select.int:
                new = aten.select_scatter(old, new, *view.args[1:])
            elif op_name(view) in (
                "reshape",
                "flatten",
                "unsqueeze",
                "squeeze",
                "alias",
                "contiguous",
                "detach",
            ):
                new = new.reshape(old.shape)
            elif rule_of(view.target).sharding is Sharding.TRANSPOSE:
                with self.recorder.paused():  # With sizes 0, 1, 2, the result's shape is the order of dims.
                    order = self.derive(view, old.new_empty(tuple(range(old.dim())))).shape
                new = new.permute([order.index(dim) for dim in range(old.dim())])
            elif not mutates(view):
                places = torch.arange(old.numel(), device=old.device).reshape(old.shape)
                for taken in steps:
                    places = self.derive(taken, places)
                new = old.flatten().index_put((places.flatten(),), new.flatten()).reshape(old.shape)
        if node.op == "placeholder":
            raise CannotCapture(
                f"{where(cause)}: {op_name(cause)} changes {node.meta['input'].name} in place. State that "
                "changes in forward would differ from layout to layout. Work on a copy, or leave it constant."
            )
        self.values[node] = new
        self.writes[node] += 1


def _is_fresh(node: Node, parents: dict[Node, Node]) -> bool:
    return node.op != "placeholder" and node not in parents


def _shares_memory(node: Node, parent: Node) -> bool:
    def storage(of: Node) -> Any:
        result = value(of)
        result = result[0] if isinstance(result, list | tuple) and result else result
        return result.untyped_storage() if isinstance(result, Tensor) else None

    if node.target is operator.getitem:
        return (
            bool(parent.args) and isinstance(parent.args[0], Node) and _shares_memory(parent, parent.args[0])
        )
    return storage(node) is not None and storage(node) is storage(parent)


def _assigns_by_mask(x: Tensor, indices: Any, new: Tensor, accumulate: bool = False) -> bool:
    """`x[mask] = number`, which treats each element alone."""
    is_mask = len(indices) == 1 and indices[0].dtype == torch.bool and indices[0].shape == x.shape
    return is_mask and not new.dim() and not accumulate


def _out_of_place(node: Node, args: Any, kwargs: Any) -> Tensor:
    name, old = op_name(node), args[0]
    if name == "copy_" or (name == "fill_" and isinstance(args[1], Tensor)):
        return args[1].to(old.device, old.dtype).expand(old.shape).clone()
    if name in ("fill_", "zero_"):
        return torch.full_like(old, args[1] if name == "fill_" else 0)
    if name == "index_put_" and _assigns_by_mask(*args):
        return args[2].to(old.device, old.dtype).where(args[1][0], old)
    if name == "bernoulli_" and not any(isinstance(x, Tensor) for x in args[1:]):
        return (torch.rand_like(old, dtype=torch.float32) < (args[1] if args[1:] else 0.5)).to(old.dtype)
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    op = getattr(aten, f"{plain}_functional", None) or getattr(aten, plain, None)
    if op is None or plain == name:
        raise CannotCapture(
            f"{where(node)}: {name} writes into one of its arguments. Use a form that does not."
        )
    return op(*args, **kwargs).to(old.dtype)
