"""Shard the sequence over `cp`, from the token embedding to the loss.

    x = embedding(w, tokens)          x = embedding(w, this rank's tokens)
    y = attend(q, k, v)               y = attend(q, k, v, each of them a part of the sequence)
    y = ssd_scan(x, ...)              likewise, as are the other ops of recurrent layers
    y = roll(x, 1, sequence)          y = rows of x, and of permute(last row of x)
    y = cumsum(x, sequence)           refused

Two stretches on each rank is how Llama 3 was trained (Grattafiori et al., 2024, arXiv:2407.21783). What
attention and recurrent layers exchange is left to `lower_attention` and `exchange_recurrent`, since that
depends on the heads that `tp` leaves a rank.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from hyperlaunch.compat import OpOverload, tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT, inputs_and_rest
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, tensors, value, where
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard, gather
from hyperlaunch.graph.sharding.sequence import Moved, SequenceLayout
from hyperlaunch.graph.sharding.sharder import Sharder
from hyperlaunch.graph.sharding.shifts import convolve, move
from hyperlaunch.passes.base import GraphPass


class ContextParallel(GraphPass):
    name = "context_parallel"

    def run(self, step: StepGraph) -> str:
        length, size = step.target.batch.seq_len, step.target.mesh.cp
        if length < 2 * size:
            raise InputError(
                f"train.seq_len={length} is too short for cp.size={size}. Use {2 * size} or more, "
                "or fewer ranks."
            )
        sharder = _SequenceSharder(step)
        sharder.run()
        if not sharder.has_sharded:
            raise InputError(
                f"cp.size={size} shards the sequence from the embedding of the tokens on, and this model "
                "has none. Use nn.Embedding, or cp.size=1."
            )
        num_permutes = sum(node.target is ops.permute for node in step.nodes())
        return (
            f"{sharder.layout.shard(1, length).local} of {length} positions on a rank, "
            f"{num_permutes} permutes"
        )


class _SequenceSharder(Sharder):
    axis = "cp"

    def __init__(self, step: StepGraph) -> None:
        super().__init__(step)
        self.length = step.target.batch.seq_len
        self.layout = SequenceLayout.of(self.recorder)
        self.has_sharded = False
        self._of_tokens: set[Node] = set()
        self._parts: dict[tuple[int, Shard], Tensor] = {}

    def special(self, node: Node, args: Any, kwargs: Any) -> Any:
        inputs = node.all_input_nodes
        if self.step.is_model_input(node) or not self._of_tokens.isdisjoint(inputs):
            self._of_tokens.add(node)
        if not isinstance(node.target, OpOverload):
            return NotImplemented
        name, call = op_name(node), named_arguments(node.target, args, kwargs)
        if name == "embedding" and self._is_sequence_of_tokens(node, call["indices"]):
            shard, self.has_sharded = self.layout.shard(1, self.length), True
            return self.place(
                node, node.target(args[0], self.shard(args[1], shard), *args[2:], **kwargs), shard
            )
        if node.target is ops.cross_entropy:
            return self._loss(self.settle(args[0]), args[1])
        spread = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Placed | Moved)]
        if not spread:
            return NotImplemented
        if name in ("zeros_like", "ones_like", "full_like") and isinstance(args[0], Moved):
            like = value(node)  # only the shape is read, so no row has to move
            return node.target(
                torch.empty(like.shape, dtype=like.dtype, device=like.device), *args[1:], **kwargs
            )
        if node.target is ops.attend:
            return self._attention(node, call)
        if node.target in RECURRENT:
            return self._recurrent(node, args)
        if node.target is ops.token_scores:
            own, teacher, labels = map_aggregate(args[:3], self.settle)  # type: ignore[misc]
            lead = next(x for x in (*own, *teacher, labels) if isinstance(x, Placed))
            assert lead.shard is not None
            return self.score_own_tokens(node, (own, teacher, labels, *args[3:]), lead.shard)
        dim, num_dims = _sharded_dim(spread[0]), len(spread[0].shape)
        rule = rule_of(node.target)
        if rule.sharding is Sharding.STACK or dim not in (d % num_dims for d in rule.mixes(call, num_dims)):
            return NotImplemented
        if any(_sharded_dim(x) != dim or (isinstance(x, Placed) and not _is_plain(x)) for x in spread):
            raise NoRule
        like = tensors(value(node))[0]
        if name == "conv1d" and dim == num_dims - 1:
            return convolve(call, self.layout, like)
        if "self" not in call and name != "cat":
            raise NoRule
        return move(name, call, dim, like)

    def _is_sequence_of_tokens(self, node: Node, indices: Any) -> bool:
        return (
            node.args[1] in self._of_tokens
            and isinstance(indices, Tensor)
            and indices.shape[1:] == (self.length,)
        )

    def settle(self, x: Any) -> Any:
        if not isinstance(x, Moved):
            return x
        if x.settled is None:
            length = len(x.rows)
            if length < 2:  # one position, about to be broadcast over the others
                raise NoRule
            x.settled = Placed(
                self.layout.fetch(x, self.layout.held(length)), x.shape, self.layout.shard(x.dim, length)
            )
        return x.settled

    def shard(self, x: Any, shard: Shard) -> Tensor:
        if isinstance(x, Placed):
            if x.shard != shard:
                raise NoRule
            return x.local
        if (id(x), shard) not in self._parts:
            places = self.layout.table(self.layout.held(shard.length))
            if x.shape[shard.dim] == shard.length:
                part = x.index_select(shard.dim, places)
            else:
                part = x.reshape(shard.factored(x.shape)).index_select(shard.dim + 1, places)
                part = part.reshape(shard.local_shape(x.shape))
            self._parts[id(x), shard] = part
        return self._parts[id(x), shard]

    def without_padding(self, x: Placed) -> Tensor | None:
        if x.shard is None or not _is_plain(x) or x.shard.local * self.size == x.shard.length:
            return super().without_padding(x)
        is_real = self.layout.table([np.ones_like(each) for each in self.layout.held(x.shard.length)]) > 0
        return x.local.where(is_real.view(-1, *[1] * (len(x.shape) - x.shard.dim - 1)), x.local.new_zeros(()))

    def whole(self, x: Any) -> Any:
        if isinstance(x, Moved):
            parts = torch.cat([self.whole(part) for part in x.parts], x.dim)
            return parts.index_select(x.dim, self.recorder.constant(x.rows))
        if not isinstance(x, Placed):
            return x
        assert x.shard is not None
        dim, order = x.shard.dim, self.layout.order(x.shard.length)
        parts = x.local.unflatten(dim, (x.shard.outer, x.shard.local, -1))
        return gather(parts, dim + 1, "cp", self.size).index_select(dim + 1, order).reshape(x.shape)

    def _attention(self, node: Node, call: dict[str, Any]) -> Any:
        inputs, shard = [self.settle(call[name]) for name in "qkv"], self.layout.shard(2, self.length)
        if any(x.shape[2] != self.length for x in inputs):
            raise NoRule
        attention = replace(Attention.of(node), is_split=True)
        operands, sinks = [self.whole(x) for x in call["operands"]], self.whole(call["sinks"])
        parts = [self.shard(x, shard) for x in inputs]
        return self.place(node, ops.attend(*parts, attention.name, operands, sinks, call["positions"]), shard)

    def _recurrent(self, node: Node, args: Any) -> Any:
        (inputs, rest), shard = inputs_and_rest(node.target, args), self.layout.shard(1, self.length)
        if inputs[0].shape[1] != self.length or any(isinstance(x, Placed | Moved) for x in rest):
            raise NoRule
        parts = [self.shard(self.settle(x), shard) for x in inputs]
        return self.place(node, self.recorder.run(node, (*parts, *rest[:-1], True), {}), shard)

    def _loss(self, logits: Any, labels: Tensor) -> Tensor:
        local = self.shard(logits, self.layout.shard(1, self.length))
        # Padding rows get the uncounted label that is added at the end.
        places = self.layout.table(self.layout.held(self.length), padding=self.length)
        return ops.cross_entropy(local, F.pad(labels, (0, 1), value=-100).index_select(1, places), None, 1.0)

    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        raise InputError(
            f"{where(node)}: {op_name(node)} may mix positions, and has no rule for a sequence that is "
            f"sharded by cp.size={self.size}. Mix them with softmax attention, hyperlaunch's recurrent "
            "layers, conv1d, roll, pad, or slices and cat; or use cp.size=1."
        )


def _sharded_dim(x: Placed | Moved) -> int:
    if isinstance(x, Moved):
        return x.dim
    assert x.shard is not None
    return x.shard.dim


def _is_plain(x: Placed) -> bool:
    """The sharded dim is the sequence alone, not merged with another."""
    return x.shard is not None and x.shape[x.shard.dim] == x.shard.length
