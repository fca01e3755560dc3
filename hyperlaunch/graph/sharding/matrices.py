"""Run a graph on the shards of its matrices over `tp`, with the sequence sharded between them."""

import itertools
from collections.abc import Callable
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
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.recurrent_ops import SCANS, causal_conv, inputs_and_rest
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, state_name, tensors, value, where
from hyperlaunch.graph.sharding.parallel_plan import indivisible
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard, gather
from hyperlaunch.graph.sharding.sharder import Sharder

aten = torch.ops.aten


class SequenceNeeded(Exception):
    """The sequence can't be sharded between the matrices."""


class MatrixSharder(Sharder):
    axis = "tp"

    def __init__(self, step: StepGraph, split_sequence: bool) -> None:
        super().__init__(step)
        self.split_sequence = split_sequence
        self.gathered_for: dict[str, None] = {}
        self._sums: dict[Placed, Placed | Tensor] = {}
        self._along_sequence: set[Placed] = set()

    def special(self, node: Node, args: Any, kwargs: Any) -> Any:
        if (name := state_name(node)) and (split := self.step.state[name].split_over("tp")):
            whole = value(node)
            shard = Shard.in_sections(split.dim, self.size, split.sections)
            if (size := whole.shape[split.dim]) % self.size:
                shard = Shard(split.dim, size, -(-size // self.size))
            local = self.recorder.input(node.meta["input"], shard.local_shape(whole.shape), whole.dtype)
            return self.place(node, local, shard)
        is_spread = any(isinstance(x, Placed) for x in tree_leaves((args, kwargs)))
        if not is_spread and node.target is not ops.cross_entropy:  # which even then has to be shared out
            return NotImplemented
        rules: dict[Any, Callable[..., Any]] = {
            aten.linear.default: self._linear,
            aten.embedding.default: self._embedding,
            aten.add.Tensor: self._add,
            aten.mul.Tensor: self._scale,
            aten.addmm.default: self._addmm,
            aten.matmul.default: self._product,
            aten.mm.default: self._product,
            aten.reshape.default: self._reshape,
            aten.sum.dim_IntList: self._sum,
            aten.mean.dim: self._sum,
            aten.layer_norm.default: self._layer_norm,
            aten.cat.default: self._cat,
            aten.repeat_interleave.self_int: self._repeat,
            ops.attend: self._attention,
            causal_conv: self._convolution,
            **dict.fromkeys(SCANS, self._scan),
            ops.cross_entropy: self._loss,
            ops.token_scores: self._scores,
        }
        if op_name(node) in ("slice", "split", "split_with_sizes", "chunk"):
            return self._cut(node, named_arguments(node.target, args, kwargs))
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

    def _addmm(self, node: Node, bias: Any, x: Any, weight: Any, beta: Any, alpha: Any) -> Any:
        return (
            self._product(node, x, weight, bias)
            if (len(bias.shape), beta, alpha) == (1, 1, 1)
            else NotImplemented
        )

    def _product(self, node: Node, x: Any, weight: Any, bias: Any = None) -> Any:
        """A linear layer whose weight is stored, or viewed, the other way round."""
        if not _is_shard(weight) or len(weight.shape) != 2 or weight in self._along_sequence:
            return NotImplemented
        turned = Placed(weight.local.T, weight.shape[::-1], replace(weight.shard, dim=1 - weight.shard.dim))
        return self._linear(node, x, turned, bias)

    def _reshape(self, node: Node, x: Any, shape: Any) -> Any:
        """A term whose batch and sequence were merged for a matmul gets them back before it is summed."""
        if _is_term(x) and len(x.shape) == 2 and value(node).dim() > 2:
            return Placed(x.local.reshape(shape), tuple(value(node).shape), None)
        return NotImplemented

    def _cut(self, node: Node, call: dict[str, Any]) -> Any:
        """Whole sections of a fused projection's output are slices of a rank's part too."""
        x = call["self"]
        if not self._has_features(x, [call["dim"]]) or call.get("step", 1) != 1:
            return NotImplemented
        dim, size, sections = x.shard.dim, x.shape[x.shard.dim], _sections(x)
        bounds, start, parts = (
            [0, *itertools.accumulate(sections)],
            range(size)[call.get("start") :].start,
            [],
        )
        for part in tensors(value(node)):
            stop = start + part.shape[dim]
            if start not in bounds or stop not in bounds:
                raise NoRule
            shard = Shard.in_sections(dim, self.size, sections[bounds.index(start) : bounds.index(stop)])
            local = x.local.narrow(dim, start // self.size, (stop - start) // self.size)
            parts.append(Placed(local, tuple(part.shape), shard))
            start = stop
        return parts[0] if op_name(node) == "slice" else parts

    def _cat(self, node: Node, parts: list[Any], dim: int) -> Any:
        """Sharded features that are joined become sections, as if one projection had given them."""
        if not all(self._has_features(x, [dim]) for x in parts):
            return NotImplemented
        sections = [size for x in parts for size in _sections(x)]
        shard = Shard.in_sections(parts[0].shard.dim, self.size, sections)
        return self.place(node, torch.cat([x.local for x in parts], dim), shard)

    def _repeat(self, node: Node, x: Any, repeats: int, dim: int | None, output_size: Any) -> Any:
        """The heads that share a group are on the rank that has the group."""
        if dim is None or not self._has_features(x, [dim]) or x.shard.sections:
            return NotImplemented
        return self.place(node, x.local.repeat_interleave(repeats, dim), x.shard)

    def _sum(self, node: Node, x: Any, dims: Any, keepdim: bool, dtype: Any) -> Any:
        """A sum or a mean over sharded features, as in a norm over all heads."""
        if not self._has_features(x, dims or []):
            return NotImplemented
        own = node.target(x.local, dims, keepdim, dtype=torch.float32)  # type: ignore[operator]
        total = ops.all_reduce(own, "tp", self.size, "sum")
        return (total / self.size if op_name(node) == "mean" else total).to(value(node).dtype)

    def _layer_norm(self, node: Node, x: Any, shape: Any, weight: Any, bias: Any, eps: float, _: bool) -> Any:
        if len(shape) != 1 or not self._has_features(x, [-1]):
            return NotImplemented

        def mean(local: Tensor) -> Tensor:
            return ops.all_reduce(local.mean(-1, keepdim=True), "tp", self.size, "sum") / self.size

        centred = x.local.float() - mean(x.local.float())
        normed, features = centred * torch.rsqrt(mean(centred * centred) + eps), replace(x.shard, dim=0)
        normed = normed if weight is None else normed * self.shard(weight, features)
        normed = normed if bias is None else normed + self.shard(bias, features)
        return Placed(normed.to(x.local.dtype), x.shape, x.shard)

    def _has_features(self, x: Any, dims: list[int]) -> bool:
        """Whether one of these dims of `x` is sharded, evenly, and is not the sequence."""
        if not _is_shard(x) or x in self._along_sequence or not x.local.is_floating_point():
            return False
        return x.shard.length == self.size and x.shard.dim in (dim % len(x.shape) for dim in dims)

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
        """Two terms share one sum. One that has been summed, as a residual has, goes on as that sum."""
        if all(_is_term(x) and x not in self._sums for x in (left, right)):
            return Placed(torch.add(left.local, right.local, alpha=alpha), tuple(value(node).shape), None)
        return NotImplemented

    def _scale(self, node: Node, left: Any, right: Any) -> Any:
        if _is_term(left) and isinstance(right, int | float):
            return Placed(left.local * right, left.shape, None)
        return NotImplemented

    def _attention(self, node: Node, q: Any, k: Any, v: Any, name: str, *rest: Any) -> Any:
        heads, count, (operands, sinks, positions) = Shard(1, self.size, 1), q.shape[1], rest
        if self._touches_sequence((q, k, v), {}):
            raise NoRule
        if count % self.size:
            raise InputError(indivisible(f"{where(node)}: attention has {count} heads", count, self.size))
        tables = Attention.named(name).tables
        operands = [
            self.whole(x) if index in tables or x.shape[1] == 1 else self.shard(x, heads)
            for index, x in enumerate(operands)
        ]
        sinks = None if sinks is None else self.shard(sinks, heads)
        inputs = self.shard(q, heads), self._own_groups(k, 1), self._own_groups(v, 1)
        return self.place(node, ops.attend(*inputs, name, operands, sinks, positions), heads)

    def _convolution(self, node: Node, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
        """Its weight is small, so each rank holds all of it, and takes the rows of its own channels."""
        if not self._has_features(x, [2]):
            raise NoRule
        channels = replace(x.shard, dim=0)
        weight, bias = self.shard(weight, channels), None if bias is None else self.shard(bias, channels)
        return self.place(node, causal_conv(x.local, weight, bias, *rest), x.shard)

    def _scan(self, node: Node, *args: Any) -> Any:
        inputs, rest = inputs_and_rest(node.target, args)
        if value(node).shape[2] % self.size:
            raise NoRule
        output = self.recorder.run(node, (*(self._own_groups(x, 2) for x in inputs), *rest), {})
        return self.place(node, output, Shard(2, self.size, 1))

    def _own_groups(self, x: Any, dim: int) -> Tensor:
        """Those that this rank's heads read. Ranks share a group where they cannot each have their own."""
        count = x.shape[dim]
        if count % self.size == 0:
            return self.shard(x, Shard(dim, self.size, 1))
        repeated = np.arange(count).repeat(np.lcm(count, self.size) // count)
        return self.whole(x).index_select(
            dim, self.recorder.constant(repeated.reshape(self.size, -1), ("tp",))
        )

    def _loss(self, node: Node, logits: Any, labels: Tensor, columns: None, share: float) -> Tensor:
        logits = self.settle(logits)
        if (
            isinstance(logits, Placed)
            and logits.shard is not None
            and logits.shard.outer == 1
            and not logits.shard.sections
        ):
            if logits.shard.dim < 2:
                return ops.cross_entropy(logits.local, self.shard(labels, logits.shard), None, share)
            return ops.cross_entropy(logits.local, labels, self._columns(logits), share / self.size)
        return ops.cross_entropy(self.whole(logits), labels, None, share / self.size)

    def _scores(self, node: Node, own: Any, teacher: Any, labels: Any, columns: None, *rest: Any) -> Tensor:
        logits = self.settle(own[0])
        if not _is_shard(logits) or logits.shard.outer > 1 or logits.shard.sections:
            return self.on_wholes(node, (own, teacher, labels, columns, *rest), {})
        if logits.shard.dim < len(labels.shape):
            return self.score_own_tokens(node, (own, teacher, labels, columns, *rest), logits.shard)
        targets = [self.shard(x, logits.shard) for x in teacher]
        return ops.token_scores([logits.local], targets, self.whole(labels), self._columns(logits), *rest)

    def _columns(self, logits: Placed) -> Tensor:
        """The tokens that this rank's logits stand for, and -1 where they are padding."""
        numbers = np.arange(self.size * logits.local.shape[-1]).reshape(self.size, -1)
        return self.recorder.constant(np.where(numbers < logits.shape[-1], numbers, -1), ("tp",))

    def settle(self, x: Any) -> Any:
        if not _is_term(x):
            return x
        if x not in self._sums:
            dim = max(len(x.shape) - 2, 0)
            if not self.split_sequence:
                self._sums[x] = ops.all_reduce(x.local, "tp", self.size, "sum")
            elif x.shape[dim] % self.size:
                raise SequenceNeeded(f"tp.size={self.size} does not divide its {x.shape[dim]} positions")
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
        assert x.shard is not None
        if x.whole is None and x.shard.sections:
            dim, by_rank = x.shard.dim, gather(x.local.unsqueeze(x.shard.dim), x.shard.dim, "tp", self.size)
            sections = by_rank.split([size // self.size for size in x.shard.sections], dim + 1)
            x.whole = torch.cat([section.flatten(dim, dim + 1) for section in sections], dim)
        elif x.whole is None:
            dim, outer, length = x.shard.dim, x.shard.outer, x.shard.length
            parts = x.local.unflatten(dim, (outer, x.shard.local, -1))
            padded = gather(parts, dim + 1, "tp", self.size)
            is_padded = padded.shape[dim + 1] != length  # A slice's gradient is a copy.
            x.whole = (padded.narrow(dim + 1, 0, length) if is_padded else padded).reshape(x.shape)
        return x.whole

    def shard(self, x: Any, shard: Shard) -> Tensor:
        x = self.settle(x)
        if isinstance(x, Placed) and x.shard == shard:
            return x.local
        if shard.sections:
            sections = self.whole(x).split(list(shard.sections), shard.dim)
            return torch.cat([self.shard(each, replace(shard, sections=())) for each in sections], shard.dim)
        parts = self.whole(x).reshape(shard.factored(x.shape)).movedim(shard.dim + 1, 0)
        if padding := shard.local * self.size - shard.length:
            parts = F.pad(parts, (0, 0) * (parts.dim() - 1) + (0, padding))
        return (
            ops.own_rows(parts, "tp", self.size).movedim(0, shard.dim + 1).reshape(shard.local_shape(x.shape))
        )

    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        if self._touches_sequence(args, kwargs):
            raise SequenceNeeded(f"{op_name(node)} at {where(node)} works along it")
        self.gathered_for[
            f"{op_name(node)} at {where(node).partition(' (in ')[0]} needs its operands gathered"
        ] = None
        return self.on_wholes(node, args, kwargs)


def _sections(x: Any) -> tuple[int, ...]:
    """The sizes of the parts of the sharded dim, of each of which a rank has its share."""
    return x.shard.sections or (x.shape[x.shard.dim] // x.shard.outer,) * x.shard.outer


def _is_shard(x: Any) -> bool:
    return isinstance(x, Placed) and x.shard is not None


def _is_term(x: Any) -> bool:
    return isinstance(x, Placed) and x.shard is None
