"""Shard the plan's matrices over `tp`, and the sequence between them.

    h = linear(norm(x), column)          h = linear(all_gather(norm(x's rows)), column's rows)
    y = x + linear(h, row)               y = x's rows + reduce_scatter(linear(h, row's columns))
    loss(linear(y, vocabulary))          loss over each rank's logits; three numbers a token are reduced

A model that mixes positions between the matrices keeps the sequence whole, and all-reduces instead.

Columns and rows are Megatron's (Shoeybi et al., 2019, arXiv:1909.08053), and the sharded sequence between
them is sequence parallelism (Korthikanti et al., 2022, arXiv:2205.05198).
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, state_name, value, where
from hyperlaunch.graph.lowering.attention import SDPA
from hyperlaunch.graph.sharding.parallel_plan import apply_plan, indivisible
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard, gather
from hyperlaunch.graph.sharding.sharder import Sharder
from hyperlaunch.passes.base import GraphPass


class TensorParallel(GraphPass):
    name = "tensor_parallel"

    def __init__(self, plan: Mapping[str, str]) -> None:
        self.plan = plan

    def run(self, step: StepGraph) -> str:
        apply_plan(step, self.plan)
        graph = step.graph
        sharder = _MatrixSharder(step, split_sequence=True)
        try:
            sharder.run()
            between = "the sequence is sharded between them"
        except _SequenceNeeded as reason:
            step.graphs = [graph]
            sharder = _MatrixSharder(step, split_sequence=False)
            sharder.run()
            between = f"the sequence stays whole, since {reason}"
        count = sum("tp" in spec.split_axes for spec in step.state.values())
        return "; ".join([f"{count} parameters sharded", between, *sharder.gathered_for])


class _SequenceNeeded(Exception):
    """The sequence can't be sharded between the matrices."""


class _MatrixSharder(Sharder):
    axis = "tp"

    def __init__(self, step: StepGraph, split_sequence: bool) -> None:
        super().__init__(step)
        self.split_sequence = split_sequence
        self.gathered_for: dict[str, None] = {}
        self._sums: dict[Placed, Placed | Tensor] = {}
        self._along_sequence: set[Placed] = set()

    def special(self, node: Node, args: Any, kwargs: Any) -> Any:
        if (name := state_name(node)) and (dim := self.step.state[name].dim_split_over("tp")) is not None:
            whole = value(node)
            size = whole.shape[dim]
            shard = Shard(dim, size, -(-size // self.size)) if size % self.size else Shard(dim, self.size, 1)
            local = self.recorder.input(node.meta["input"], shard.local_shape(whole.shape), whole.dtype)
            return self.place(node, local, shard)
        is_spread = any(isinstance(x, Placed) for x in tree_leaves((args, kwargs)))
        if not is_spread and node.target is not ops.cross_entropy:  # which even then has to be shared out
            return NotImplemented
        rules: dict[Any, Callable[..., Any]] = {
            torch.ops.aten.linear.default: self._linear,
            torch.ops.aten.embedding.default: self._embedding,
            torch.ops.aten.add.Tensor: self._add,
            torch.ops.aten.mul.Tensor: self._scale,
            SDPA: self._attention,
            ops.attend: self._attention,
            ops.cross_entropy: self._loss,
        }
        if node.target not in rules:
            return NotImplemented
        return rules[node.target](node, *named_arguments(node.target, args, kwargs).values())

    def local(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = super().local(node, args, kwargs)
        if self._touches_sequence(args, kwargs):
            self._along_sequence.update(x for x in tree_leaves(result) if isinstance(x, Placed))
        return result

    def _touches_sequence(self, args: Any, kwargs: Any) -> bool:
        placed = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Placed))
        return any(self.settle(x) in self._along_sequence for x in placed)

    def _linear(self, node: Node, x: Any, weight: Any, bias: Any) -> Any:
        shape, last = tuple(value(node).shape), len(x.shape) - 1
        if isinstance(weight, Tensor):
            if _is_term(x) and bias is None:
                return Placed(F.linear(x.local, weight), shape, None)
            if isinstance(x, Placed) and x.whole is not None:
                return F.linear(x.whole, weight, self.whole(bias))
            return NotImplemented
        if weight.shard is None:
            raise NoRule
        if weight.shard.dim == 0:
            local_bias = None if bias is None else self.shard(bias, weight.shard)
            return Placed(
                F.linear(self.whole(x), weight.local, local_bias), shape, replace(weight.shard, dim=last)
            )
        term = Placed(F.linear(self.shard(x, replace(weight.shard, dim=last)), weight.local), shape, None)
        if bias is None:
            return term
        # Each rank adds an equal part of the bias, so that the terms can still be summed late.
        return Placed(term.local + self.whole(bias) / self.size, shape, None)

    def _embedding(self, node: Node, weight: Any, indices: Any, padding: int, *flags: bool) -> Any:
        if not isinstance(weight, Placed) or weight.shard is None or weight.shard.dim or any(flags):
            raise NoRule
        indices, count = self.whole(indices), len(weight.local)
        rows = indices - self.recorder.constant(np.arange(self.size) * count, ("tp",))
        found = F.embedding(rows.clamp(0, count - 1), weight.local)
        if padding >= 0:
            found = found.where((indices != padding)[..., None], found.detach())
        return Placed(
            found.where(((rows >= 0) & (rows < count))[..., None], 0), tuple(value(node).shape), None
        )

    def _add(self, node: Node, left: Any, right: Any, alpha: Any) -> Any:
        if _is_term(left) and _is_term(right):
            return Placed(torch.add(left.local, right.local, alpha=alpha), tuple(value(node).shape), None)
        return NotImplemented

    def _scale(self, node: Node, left: Any, right: Any) -> Any:
        if _is_term(left) and isinstance(right, int | float):
            return Placed(left.local * right, left.shape, None)
        return NotImplemented

    def _attention(self, node: Node, *args: Any) -> Any:
        heads = Shard(1, self.size, 1)
        for x in args[:3]:
            if len(x.shape) != 4:
                raise NoRule
            if x.shape[1] % self.size:
                raise InputError(
                    indivisible(f"{where(node)}: attention has {x.shape[1]} heads", x.shape[1], self.size)
                )
        if self._touches_sequence(args, {}):
            raise NoRule
        q, k, v = (self.shard(x, heads) for x in args[:3])
        if op_name(node) == "attend":
            return self.place(node, ops.attend(q, k, v, *map(self.whole, args[3:])), heads)
        mask, dropout, is_causal, scale, grouped = args[3:]
        if mask is not None and len(mask.shape) >= 3 and mask.shape[-3] > 1:
            mask = self.shard(mask, replace(heads, dim=len(mask.shape) - 3))
        result = F.scaled_dot_product_attention(
            q, k, v, self.whole(mask), dropout, is_causal, scale=scale, enable_gqa=grouped
        )
        return self.place(node, result, heads)

    def _loss(self, node: Node, logits: Any, labels: Tensor, columns: None, share: float) -> Tensor:
        logits = self.settle(logits)
        if isinstance(logits, Placed) and logits.shard is not None and logits.shard.outer == 1:
            if logits.shard.dim < 2:
                return ops.cross_entropy(logits.local, self.shard(labels, logits.shard), None, share)
            numbers = np.arange(self.size * logits.local.shape[2]).reshape(self.size, -1)
            table = self.recorder.constant(np.where(numbers < logits.shape[2], numbers, -1), ("tp",))
            return ops.cross_entropy(logits.local, labels, table, share / self.size)
        return ops.cross_entropy(self.whole(logits), labels, None, share / self.size)

    def settle(self, x: Any) -> Any:
        if not _is_term(x):
            return x
        if x not in self._sums:
            dim = max(len(x.shape) - 2, 0)
            if not self.split_sequence:
                self._sums[x] = ops.all_reduce(x.local, "tp", self.size, "sum")
            elif x.shape[dim] % self.size:
                raise _SequenceNeeded(f"tp.size={self.size} does not divide its {x.shape[dim]} positions")
            else:
                rows = x.local.unflatten(dim, (self.size, -1)).movedim(dim, 0)
                summed = Placed(
                    ops.reduce_scatter(rows, "tp", self.size).squeeze(0), x.shape, Shard(dim, self.size, 1)
                )
                self._sums[x] = summed
                self._along_sequence.add(summed)
        return self._sums[x]

    def whole(self, x: Any) -> Any:
        x = self.settle(x)
        if not isinstance(x, Placed):
            return x
        if x.whole is None:
            assert x.shard is not None
            dim, outer, length = x.shard.dim, x.shard.outer, x.shard.length
            parts = x.local.unflatten(dim, (outer, x.shard.local, -1))
            x.whole = gather(parts, dim + 1, "tp", self.size).narrow(dim + 1, 0, length).reshape(x.shape)
        return x.whole

    def shard(self, x: Any, shard: Shard) -> Tensor:
        x = self.settle(x)
        if isinstance(x, Placed) and x.shard == shard:
            return x.local
        parts = self.whole(x).reshape(shard.factored(x.shape)).movedim(shard.dim + 1, 0)
        if padding := shard.local * self.size - shard.length:
            parts = F.pad(parts, (0, 0) * (parts.dim() - 1) + (0, padding))
        return (
            ops.own_rows(parts, "tp", self.size).movedim(0, shard.dim + 1).reshape(shard.local_shape(x.shape))
        )

    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        if self._touches_sequence(args, kwargs):
            raise _SequenceNeeded(f"{op_name(node)} at {where(node)} works along it")
        lead = args[0] if args else None
        if op_name(node) in ("reshape", "unflatten") and isinstance(lead, Placed) and lead.shard is not None:
            after = value(node).shape
            if lead.shape[: lead.shard.dim] == after[: lead.shard.dim] and len(after) > len(lead.shape):
                count = after[lead.shard.dim]
                raise InputError(indivisible(f"{where(node)} makes {count} heads", count, self.size))
        self.gathered_for[
            f"{op_name(node)} at {where(node).partition(' (in ')[0]} needs its operands gathered"
        ] = None
        return self.on_wholes(node, args, kwargs)


def _is_term(x: Any) -> bool:
    return isinstance(x, Placed) and x.shard is None
