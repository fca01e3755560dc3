"""Read a sharded embedding where its rows lie. The tokens travel, and the matrix does not.

    y = embedding(all_gather(w), tokens)          y = reduce_scatter(own rows of w for all_gather(tokens))
    dw = reduce_scatter(scatter(dy, tokens))      dw = scatter(all_gather(dy), all tokens) into own rows

Nothing can hide the first gather of a step or its last reduction, and both would carry the embedding. An
output layer that is tied to it still gathers and reduces the matrix, but then beside the blocks' compute.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.config.collectives import AllGather, ReduceScatter
from hyperlaunch.graph.analysis.cost import exchange_seconds
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import StepGraph, add_input, label, num_bytes, relabel, value

aten = torch.ops.aten
IS_SHARD = "is_shard"  # in the meta of a sink whose gradient needs no reduce-scatter
_LEAST_GAIN = 2.0


class _Gradient(NamedTuple):
    sink: Node
    of_result: Node
    padding: int
    rest: Node | None  # what a tied layer adds
    replaced: list[Node]


def look_up_in_shards(step: StepGraph, weight: Node) -> bool:
    """For a parameter that is split by rows, and still whole in the graph. False if that would not pay."""
    lookups = [user for user in weight.users if user.target is aten.embedding.default]
    if len(lookups) != 1 or any(lookups[0].args[3:]):
        return False
    if label(lookups[0]).block or value(lookups[0]).dim() < 2:
        return False
    (lookup,), spec = lookups, step.state[weight.meta["input"].name]
    learns = spec.trainable and step.target.training
    gradient = _gradient_of(step, lookup, weight) if learns else None
    if (learns and gradient is None) or not _pays(step, weight, lookup, learns):
        return False
    shard = add_input(step.graph, weight.meta["input"], step.fake(*spec.stored(step.target.mesh)))
    rows = _Rows(step, len(value(shard)), len(value(weight)), value(lookup).dtype)
    lookup.replace_input_with(weight, shard)
    rows.expander.expand(lookup, rows.look_up)
    if gradient is not None:
        _set_gradients(step, gradient, rows)
    return True


def _gradient_of(step: StepGraph, lookup: Node, weight: Node) -> _Gradient | None:
    sinks = step.graph.find_nodes(op="call_function", target=ops.set_gradient)
    place = weight.meta["input"].name, label(lookup).virtual_stage
    sink = next((x for x in sinks if (x.args[1], label(x).virtual_stage) == place), None)
    if sink is None:
        return None
    total = first_input(sink)
    terms: Any = total.args
    # With a tied layer there would be two sinks, and a user's pass counts on one for the whole gradient.
    may_split = not step.target.config.passes.extra and len(total.users) == 1 and not total.kwargs
    if total.target is ops.add_rows and may_split and terms[1] is lookup.args[1]:
        return _Gradient(sink, terms[2], -1, terms[0], [total])
    pairs: Any = [terms, terms[::-1]] if total.target is aten.add.Tensor and may_split else [(total, None)]
    for own, rest in pairs:
        is_of_lookup = own.target is aten.embedding_dense_backward.default and own.args[1] is lookup.args[1]
        if is_of_lookup and len(own.users) == 1:
            return _Gradient(sink, own.args[0], own.args[3], rest, list(dict.fromkeys([total, own])))
    return None


def _pays(step: StepGraph, weight: Node, lookup: Node, learns: bool) -> bool:
    target, axes = step.target, step.target.mesh.shard_axes
    count, config = target.num_micro_batches, target.config

    def seconds(kind: Any, size: float) -> float:
        return exchange_seconds(kind(axes), size, target)

    found = target.mesh.size(axes) * num_bytes(lookup)
    by_rows = count * (
        seconds(AllGather, 0) + seconds(ReduceScatter, found) + learns * seconds(AllGather, found)
    )
    gathers = (count if config.reshards else 1) * seconds(AllGather, num_bytes(weight))
    reductions = (1 if config.fsdp.reduces_once else count) * seconds(
        ReduceScatter, 4 * value(weight).numel()
    )
    return _LEAST_GAIN * by_rows < gathers + learns * reductions


def _set_gradients(step: StepGraph, gradient: _Gradient, rows: "_Rows") -> None:
    sink, rest = gradient.sink, gradient.rest
    if rest is not None:
        step.insert(rest.next, ops.set_gradient, rest, sink.args[1], at=label(rest))
    own = step.insert(sink, aten.alias.default, gradient.of_result)
    sink.update_arg(0, own)
    sink.meta[IS_SHARD] = True
    rows.expander.expand(own, lambda of_result: rows.gradient(of_result, gradient.padding))
    for node in gradient.replaced:
        step.graph.erase_node(node)


class _Rows:
    """A rank's rows, and the tokens of all the ranks that share the matrix."""

    def __init__(self, step: StepGraph, num_rows: int, num_in_all: int, dtype: torch.dtype) -> None:
        self.expander, self._num_rows, self._dtype = NodeExpander(step), num_rows, dtype
        self._num_in_all, self._axes = num_in_all, step.target.mesh.shard_axes
        self._group = ops.group(step.target.mesh, self._axes)

    def look_up(self, shard: Tensor, tokens: Tensor, *_: Any) -> Tensor:
        """A token that names no row gives NaN, since the host does not wait to check it."""
        self._tokens = self._exchanged(ops.all_gather, tokens)
        rows, is_custom = self._own_rows()
        found = aten.embedding(shard, rows.clamp(0, self._num_rows - 1)).to(self._dtype)
        is_known = (self._tokens >= 0) & (self._tokens < self._num_in_all)
        found = found.where(is_custom[..., None], 0).where(is_known[..., None], math.nan)
        return self._exchanged(ops.reduce_scatter, found)

    def gradient(self, of_result: Tensor, padding: int) -> Tensor:
        """The other ranks' tokens go to a further row, which gets no gradient."""
        (rows, is_custom), spare = self._own_rows(), self._num_rows
        rows = rows.where(is_custom & (self._tokens != padding), spare)
        of_all = self._exchanged(ops.all_gather, of_result)
        return aten.embedding_dense_backward(of_all, rows, spare + 1, spare, False)[:spare]

    def _own_rows(self) -> tuple[Tensor, Tensor]:
        rows = self._tokens - self.expander.constant(np.arange(self._group[1]) * self._num_rows, self._axes)
        return rows, (rows >= 0) & (rows < self._num_rows)

    def _exchanged(self, op: Any, x: Tensor) -> Tensor:
        """It stands for an exchange of the parameter, and is reported as one."""
        result = op(x, *self._group)
        relabel(self.expander.node(result), of_state=True)
        return result
