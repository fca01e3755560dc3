"""Follow the sequence through a graph, to confine attention and recurrent layers to documents, and find what
else mixes them.

The sequence is followed as if it were sharded. An op that could run on any shard of it treats each position
alone. A model that takes no positions counts them itself, so wherever the sequence meets a table that has a
row for each position, the rows are looked up by the positions instead:

    x + embedding(w, arange(T))          x + embedding(w, arange(T))[positions]

Each document then gets what it would get at the start of a sequence of its own.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from hyperlaunch.data.samples import SUBTREE_ENDS, TOKEN_TYPES
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT, inputs_and_rest
from hyperlaunch.graph.ir.step import Input, InputKind, StepGraph, tensors, value
from hyperlaunch.graph.lowering.random_ops import is_key
from hyperlaunch.graph.sharding.branches import with_branches
from hyperlaunch.graph.sharding.decompose import decomposed
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard
from hyperlaunch.graph.sharding.sharder import Sharder
from hyperlaunch.objectives.pictures import BLOCKS, is_of_pictures

_FOR_EACH_TOKEN = [Input(InputKind.FEED, name) for name in ("tokens", "labels", TOKEN_TYPES)]


def confine_to_documents(step: StepGraph) -> list[Node]:
    """Rewrite the step. Returns the ops, of the graph as it was, that may still mix positions."""
    decomposed(step)
    rows = _Follower(replace(step, constants=dict(step.constants)), dim=0)
    if step.target.batch.micro_batch_size > 1:
        rows.run()
    follower = _SequenceFollower(step, rows.shards)
    follower.run()
    return follower.suspects


def _has_formulas_of_places(attention: Attention) -> bool:
    """They may go by a token's place in the sequence, which after a fork is not its position."""
    formulas = [x for x in (attention.mask, attention.score) if x]
    return any(slot.kind == "operand" for formula in formulas for slot in formula.slots)


class _Follower(Sharder):
    """A value that depends on the tokens is `Placed`, as one shard that holds all of their `dim`."""

    axis = "cp"

    def __init__(self, step: StepGraph, dim: int) -> None:
        super().__init__(step)
        batch = step.target.batch
        self._dim, self.length = dim, (batch.micro_batch_size, batch.seq_len)[dim]
        self.suspects: list[Node] = []
        self.shards: dict[Node, Shard | None] = {}

    def visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        result = self.by_rule(node, args, kwargs)
        if isinstance(result, Placed):
            self.shards[node] = result.shard
        return result

    def special(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node.meta.get("input") in _FOR_EACH_TOKEN:
            return self.place(node, self.on_wholes(node, args, kwargs), self._at(self._dim))
        if node.target in (ops.cross_entropy, ops.token_scores) or node in self._only_for_added_terms:
            return self.on_wholes(node, args, kwargs)
        if op_name(node) == "embedding" and isinstance(args[0], Tensor) and isinstance(args[1], Placed):
            return self.place(node, self.on_wholes(node, args, kwargs), args[1].shard)
        if node.target is ops.attend:
            shard = self._at(2 * self._dim)
            for x in args[:3]:
                if not isinstance(x, Placed) or x.shard != shard or x.shape[shard.dim] != self.length:
                    raise NoRule
            return self.place(node, self.attend(node, args), shard)
        if node.target in RECURRENT:
            (inputs, rest), shard = inputs_and_rest(node.target, args), self._at(self._dim)
            if not any(isinstance(x, Placed) for x in args):
                return NotImplemented
            if not self._has_batch_shape(inputs[0]) or any(isinstance(x, Placed) for x in rest):
                raise NoRule
            return self.place(node, self.recur(node, [self.shard(x, shard) for x in inputs], rest), shard)
        return NotImplemented

    def attend(self, node: Node, args: Any) -> Any:
        return self.on_wholes(node, args, {})

    def recur(self, node: Node, inputs: Any, rest: Any) -> Any:
        return self.on_wholes(node, (*inputs, *rest), {})

    def _has_batch_shape(self, x: Any) -> bool:
        batch = self.step.target.batch
        return tuple(x.shape[:2]) == (batch.micro_batch_size, batch.seq_len)

    def shard(self, x: Any, shard: Shard) -> Tensor:
        if isinstance(x, Placed) and x.shard != shard:
            raise NoRule
        return self.whole(x)

    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        self.suspects.append(node)
        return self.on_wholes(node, args, kwargs)

    def whole(self, x: Any) -> Any:
        return x.local if isinstance(x, Placed) else x

    def _at(self, dim: int) -> Shard:
        return Shard(dim, self.length, self.length)


class _SequenceFollower(_Follower):
    def __init__(self, step: StepGraph, rows: dict[Node, Shard | None]) -> None:
        """`rows` says where each value has the batch."""
        super().__init__(step, dim=1)
        self._rows, self._num_rows = rows, step.target.batch.micro_batch_size
        self._draws: set[Node] = set()
        self._of_positions: set[Node] = set()
        self._by_place: set[Tensor] = set()  # these have a row for each place, and none for each position
        self._lead: Node | None = None

    def visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        self._lead = next((x for x in node.all_input_nodes if x in self.shards), None)
        result = super().visit(node, args, kwargs)
        if self._is_draw(node):
            self._draws.add(node)
            self._by_place.update(tensors(result))
        source = node.meta.get("input")
        feed = source.name if source is not None and source.kind is InputKind.FEED else ""
        if (
            feed == "positions"
            or is_of_pictures(feed)
            or not self._of_positions.isdisjoint(node.all_input_nodes)
        ):
            self._of_positions.add(node)
            self._by_place.update(tensors(result))
        return result

    def attend(self, node: Node, args: Any) -> Any:
        attention, rows = Attention.of(node), Shard(0, self._num_rows, self._num_rows)
        if args[0].shape[0] != self._num_rows or self._rows.get(node.all_input_nodes[0], rows) != rows:
            raise NoRule
        operands = []
        for index, x in enumerate(args[4]):
            dims = [dim for dim in (2, 3) if index not in attention.tables and x.shape[dim] > 1]
            if isinstance(x, Placed) and x.shard not in [self._at(dim) for dim in dims]:
                raise NoRule
            is_for_dropout = attention.kept is not None and attention.kept.reads(index)
            if dims and not is_for_dropout and self._is_table(x):
                x = self._by_position(x, dims[0], rows, self._num_rows)
            operands.append(self.whole(x))
        if isinstance(args[5], Placed):
            raise NoRule
        positions = self.recorder.feed("positions")
        if SUBTREE_ENDS in self.step.inputs:
            is_causal = (
                attention.causal or BLOCKS in self.step.inputs
            )  # but for pictures, which no fork divides
            if not is_causal or (self.step.takes_positions and _has_formulas_of_places(attention)):
                raise NoRule
            attention, operands = with_branches(
                attention, operands, self.recorder.feed(SUBTREE_ENDS), positions
            )
        return ops.attend(*map(self.whole, args[:3]), attention.name, operands, args[5], positions)

    def recur(self, node: Node, inputs: Any, rest: Any) -> Any:
        return super().recur(node, inputs, self._with_boundaries(rest))

    def _with_boundaries(self, args: Any) -> Any:
        """The last arguments of a recurrent op."""
        return (*args[:-3], self.recorder.feed("positions"), SUBTREE_ENDS in self.step.inputs, args[-1])

    def otherwise(self, node: Node, args: Any, kwargs: Any) -> Any:
        """An op is confined also where an earlier one has lost the trail. A test run then has to judge."""
        if node.target in RECURRENT and self._has_batch_shape(args[0]):
            args = self._with_boundaries(args)
        if node.target is ops.attend and all(
            (x.shape[0], x.shape[2]) == (self._num_rows, self.length) for x in args[:3]
        ):
            args = (*args[:6], self.recorder.feed("positions"))
        return super().otherwise(node, args, kwargs)

    def shard(self, x: Any, shard: Shard) -> Tensor:
        if not self._is_table(x):
            return super().shard(x, shard)
        if x.shape[shard.dim] != self.length or self._lead is None:
            raise NoRule
        if self._num_rows == 1:
            return self._by_position(x[None], shard.dim + 1, Shard(0, 1, 1), 1)[0]
        rows, lead_shape = self._rows.get(self._lead), value(self._lead).shape
        if rows is None:
            raise NoRule
        # The table broadcasts against the value that leads, so their last dims align.
        added = max(len(lead_shape) - x.dim(), 0)
        aligned = replace(rows, dim=rows.dim + max(x.dim() - len(lead_shape), 0))
        return self._by_position(x[(None,) * added], shard.dim + added, aligned, lead_shape[rows.dim])

    def _is_table(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not self.step.takes_positions and x not in self._by_place

    def _by_position(self, table: Tensor, dim: int, rows: Shard, size: int) -> Tensor:
        """`rows.dim` holds the batch, perhaps merged with other dims, and gets the given `size`."""
        if rows.dim == dim:
            raise NoRule
        before = self.recorder.label
        self.recorder.label = replace(before, recompute=True)  # a lookup is not worth keeping for each layer
        positions = self.recorder.feed("positions")
        if size > self._num_rows:
            inner = size // (rows.outer * self._num_rows)
            positions = positions[None, :, None].expand(rows.outer, -1, inner, -1).reshape(size, -1)
        moved = table.movedim((rows.dim, dim), (0, 1))
        if len(moved) > 1:
            positions = positions + self.length * torch.arange(size, device=table.device)[:, None]
        # As an embedding, since its gradient adds in a fixed order.
        found = F.embedding(positions, moved.reshape(len(moved) * self.length, -1))
        self.recorder.label = before
        return found.reshape(size, *moved.shape[1:]).movedim((0, 1), (rows.dim, dim))

    def _is_draw(self, node: Node) -> bool:
        """Random numbers belong to a place in the batch, and not to a position in a document."""
        if node.op == "placeholder":
            return is_key(node.meta["input"])
        others = [
            x for source in node.all_input_nodes if source not in self._draws for x in tensors(value(source))
        ]
        has_table = any(x.is_floating_point() and x.dim() for x in others)
        return not has_table and not self._draws.isdisjoint(node.all_input_nodes)
