"""The ops that run on a shard as they would on the whole, and where their result is sharded.

An op is local only if `op_kinds` lists it. Anything else goes to the axis's own `otherwise`.
"""

import operator
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from hyperlaunch.compat import OpOverload, tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.loss_terms import is_whole_term, only_for_added_terms
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, is_pointwise, op_name
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, tensors, value, where
from hyperlaunch.graph.sharding.op_kinds import (
    ELEMENTWISE,
    NEW,
    PRODUCTS,
    RESHAPES,
    TRANSPOSES,
    decomposed,
    touched_dims,
)
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard


class Sharder(ABC):
    """Records the forward graph again, with each value whole, or `Placed` along `axis`."""

    axis: str

    def __init__(self, step: StepGraph) -> None:
        self.step = step
        self.size = step.target.mesh.size([self.axis])
        self.recorder = Recorder(step)
        self._only_for_added_terms: set[Node] = set()

    @abstractmethod
    def special(self, node: Node, args: Any, kwargs: Any) -> Any:
        """The result of an op that this axis treats in its own way, else NotImplemented."""

    @abstractmethod
    def shard(self, x: Any, shard: Shard) -> Tensor:
        """This rank's part of `x`, which may be whole or placed in another way."""

    @abstractmethod
    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        """The result of an op without a rule."""

    @abstractmethod
    def whole(self, x: Any) -> Any:
        """`x` as the plain model has it."""

    def run(self) -> None:
        graph = decomposed(self.step)
        self._only_for_added_terms = only_for_added_terms(graph)
        with self.recorder.recording():
            self.recorder.replay(graph, self.visit)

    def visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        if effect(node) is Effect.RANDOM:
            raise InputError(
                f"{where(node)}: "
                f"{op_name(node)} draws numbers that the ranks of {self.axis}.size={self.size} "
                f"cannot agree on. Use rand, randn or bernoulli without generator=, or {self.axis}.size=1."
            )
        # The loss is the sum of every rank's share. A cross entropy gives a share, and other terms the whole.
        if node.target is ops.add_loss and node in self._only_for_added_terms:
            return ops.add_loss(self.whole(args[0]).float() / self.size)
        result = self.by_rule(node, args, kwargs)
        if node.target is ops.cross_entropy and not is_whole_term(node):
            return ops.all_reduce(result, self.axis, self.size, "sum")
        return result

    def by_rule(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            return args[0][args[1]]
        try:
            result = self.special(node, args, kwargs)
            return self.local(node, args, kwargs) if result is NotImplemented else result
        except NoRule:
            if node in self._only_for_added_terms:
                return self.on_wholes(node, args, kwargs)
            return self.otherwise(node, args, kwargs)

    def on_wholes(self, node: Node, args: Any, kwargs: Any) -> Any:
        return self.recorder.run(node, *map_aggregate((args, kwargs), self.whole))

    def settle(self, x: Any) -> Any:
        """`x` as a whole tensor or a shard."""
        return x

    def local(self, node: Node, args: Any, kwargs: Any) -> Any:
        if op_name(node) in NEW and not isinstance(args[0], Tensor):
            args = (torch.empty((), dtype=value(node).dtype, device=value(node).device), *args[1:])
        args, kwargs = map_aggregate((args, kwargs), self.settle)
        lead = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, Placed)), None)
        if lead is None:
            return self.recorder.run(node, args, kwargs)
        assert lead.shard is not None
        name, shard, results = op_name(node), lead.shard, tensors(value(node))
        if not isinstance(node.target, OpOverload):
            raise NoRule
        if node.target in (ops.all_gather, ops.permute):  # of an earlier axis
            if node.target is ops.all_gather and shard.dim == 0:
                raise NoRule
            return self.place(node, node.target(lead.local, *args[1:]), shard)
        if is_pointwise(node) or name in ELEMENTWISE:
            out = replace(
                shard, dim=shard.dim + (name != "view_as_real") * (results[0].dim() - len(lead.shape))
            )
            if name in ("type_as", "to", "view_as_real"):  # a second tensor lends only its type
                args = map_aggregate(args, lambda x: x.local if isinstance(x, Placed) else x)
                return self.place(
                    node, node.target(*args, **kwargs), shard if lead.local is args[0] else None
                )
            return self.on_shards(node, args, kwargs, out, results[0].dim())
        if name in RESHAPES:
            reshaped = shard.reshaped(lead.shape, results[0].shape)
            if reshaped is None:
                raise NoRule
            return self.place(node, lead.local.reshape(reshaped.local_shape(results[0].shape)), reshaped)
        if name == "expand":
            out = replace(shard, dim=shard.dim + results[0].dim() - len(lead.shape))
            return self.place(node, lead.local.expand(out.local_shape(results[0].shape)), out)
        if name in TRANSPOSES:
            marked = torch.empty([1 + (d == shard.dim) for d in range(len(lead.shape))])
            out = replace(shard, dim=node.target(marked, *args[1:]).shape.index(2))
            return self.place(node, node.target(lead.local, *args[1:]), out)
        if name in PRODUCTS:
            return self._product(node, args, lead, shard)
        return self._along(node, args, kwargs, lead, shard)

    def _product(self, node: Node, args: Any, lead: Placed, shard: Shard) -> Any:
        from_end, num_dims = len(lead.shape) - shard.dim, value(node).dim()
        out = replace(shard, dim=num_dims - from_end)
        if min(len(x.shape) for x in args) >= 2 and from_end > 2:
            return self.on_shards(node, args, {}, out, num_dims)
        left, right = args
        if from_end == 2 and lead is left and isinstance(right, Tensor) and right.dim() >= 2:
            return self.place(node, torch.matmul(lead.local, right), out)
        if from_end == 1 and lead is right and min(len(x.shape) for x in args) >= 2:
            return self.place(node, torch.matmul(left, lead.local), out)
        raise NoRule

    def _along(self, node: Node, args: Any, kwargs: Any, lead: Placed, shard: Shard) -> Any:
        name, num_dims, target = op_name(node), len(lead.shape), node.target
        assert isinstance(target, OpOverload)
        call = named_arguments(target, args, kwargs)
        dims = {dim % (num_dims + (name == "stack")) for dim in touched_dims(name, call, num_dims)}
        if name == "stack":
            out = replace(shard, dim=shard.dim + (min(dims) <= shard.dim))
        elif shard.dim in dims or not dims:
            raise NoRule
        else:
            is_dropped = tensors(value(node))[0].dim() < num_dims
            out = replace(shard, dim=shard.dim - is_dropped * sum(dim < shard.dim for dim in dims))
        if name in ("cat", "stack"):
            return self.place(
                node,
                target([self.shard(x, shard) for x in args[0] if x.shape != (0,)], *args[1:], **kwargs),
                out,
            )
        if name in ("slice_scatter", "select_scatter"):
            ahead = name == "select_scatter" and min(dims) < shard.dim
            if lead is not args[0] and name == "select_scatter":
                raise NoRule
            both = self.shard(args[0], shard), self.shard(args[1], replace(shard, dim=shard.dim - ahead))
            return self.place(node, target(*both, *args[2:], **kwargs), shard)
        at = 1 if name == "addmm" else 0
        others = (*args[:at], *args[at + 1 :])
        if args[at] is not lead or any(isinstance(x, Placed) for x in tree_leaves((others, kwargs))):
            raise NoRule
        if name == "addmm" and len(args[0].shape) > 1:
            raise NoRule
        return self.place(node, target(*args[:at], lead.local, *args[at + 1 :], **kwargs), out)

    def on_shards(self, node: Node, args: Any, kwargs: Any, out: Shard, num_dims: int) -> Any:
        """Run an op that broadcasts its operands against a result of `num_dims`, sharded as `out`."""

        def part(x: Any) -> Any:
            if not isinstance(x, Placed | Tensor):
                return x
            dim = out.dim - num_dims + len(x.shape)
            if dim >= 0 and x.shape[dim] > 1:
                return self.shard(x, replace(out, dim=dim))
            if isinstance(x, Placed):
                raise NoRule
            return x

        return self.place(node, self.recorder.run(node, *map_aggregate((args, kwargs), part)), out)

    def place(self, node: Node, result: Any, shard: Shard | None) -> Any:
        """`result` as the shard of the node's value; whole with `shard=None`."""
        if shard is None:
            return result
        if isinstance(result, Tensor):
            return Placed(result, tuple(value(node).shape), shard)
        return [Placed(x, tuple(whole.shape), shard) for x, whole in zip(result, value(node), strict=True)]
