"""Find the ops that may carry a value from one position of a sequence to another.

The sequence is followed through the graph as if it were sharded. An op that could run on any shard of it
treats each position alone. Attention is left out, since packing confines it to documents.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from hyperlaunch.graph.capture.rewritten_ops import ATTENTION_WITH_DROPOUT
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.step import Input, InputKind, StepGraph, label, named_arguments
from hyperlaunch.graph.lowering.attention import SDPA
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard
from hyperlaunch.graph.sharding.sharder import Sharder


def ops_that_may_mix(step: StepGraph) -> list[Node]:
    follower = _SequenceFollower(replace(step, constants=dict(step.constants)))  # the step stays as it is
    follower.run()
    return follower.suspects


class _SequenceFollower(Sharder):
    """A value that depends on the tokens is `Placed`, as one shard that holds every position."""

    axis = "cp"

    def __init__(self, step: StepGraph) -> None:
        super().__init__(step)
        self.length = step.target.batch.seq_len
        self.suspects: list[Node] = []

    def visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        return self.by_rule(node, args, kwargs)

    def special(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.meta.get("input") == Input(InputKind.FEED, "tokens"):
            return self.place(node, self.on_wholes(node, args, kwargs), self._sequence_at(1))
        if node.target is ops.cross_entropy:
            return self.on_wholes(node, args, kwargs)
        if op_name(node) == "embedding" and isinstance(args[0], Tensor) and isinstance(args[1], Placed):
            return self.place(node, self.on_wholes(node, args, kwargs), args[1].shard)
        if node.target is SDPA:
            self._expect((x, 2) for x in args[:3])
            mask = named_arguments(SDPA, args, kwargs)["attn_mask"]
            if isinstance(mask, Placed) and mask.shard is not None and mask.shard.dim < len(mask.shape) - 2:
                raise NoRule
            return self.place(node, self.on_wholes(node, args, kwargs), self._sequence_at(2))
        if op_name(node) == "matmul" and label(node).source.endswith(ATTENTION_WITH_DROPOUT):
            if all(isinstance(x, Placed) for x in args):  # the scores, which capture masks by document
                self._expect(zip(args, (2, 3), strict=True))
                return self.on_wholes(node, args, kwargs)
            self._expect([(args[1], 2)])
            return self.place(node, self.on_wholes(node, args, kwargs), self._sequence_at(2))
        return NotImplemented

    def shard(self, x: Any, shard: Shard) -> Tensor:
        if isinstance(x, Placed) and x.shard != shard:
            raise NoRule
        return self.whole(x)

    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        self.suspects.append(node)
        return self.on_wholes(node, args, kwargs)

    def whole(self, x: Any) -> Any:
        return x.local if isinstance(x, Placed) else x

    def _sequence_at(self, dim: int) -> Shard:
        return Shard(dim, self.length, self.length)

    def _expect(self, operands: Iterable[tuple[Any, int]]) -> None:
        """Each operand of attention must have the sequence, and nothing else, in the dim that is given."""
        for x, dim in operands:
            if not isinstance(x, Placed) or len(x.shape) != 4 or x.shard != self._sequence_at(dim):
                raise NoRule
            if x.shape[dim] != self.length:
                raise NoRule
