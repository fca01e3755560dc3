"""Run an op on a rank's shard as it would run on the whole, and say where the result is sharded.

Below, `*` marks the sharded dim.

    x[b, t*, d] + y[t, d]                   x + this rank's rows of y          [b, t*, d]
    reshape(x[b, t, (h w)*], [b, t, h, w])  a reshape to this rank's sizes     [b, t, h*, w]
    sum(x[b, t*, d], dim=0)                 the same call                      [t*, d]
    sum(x[b, t*, d], dim=1)                 NoRule: it needs the other ranks

The op table says which of these rewrites holds for an op.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from hyperlaunch.compat import tree_leaves
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.step import named_arguments, tensors, value
from hyperlaunch.graph.sharding.placement import NoRule, Placed, Shard

# This rank's result, and how that is sharded. With None it is whole.
LocalResult = tuple[Any, Shard | None]


@dataclass(frozen=True)
class ShardedCall:
    """A call with at least one sharded operand. The first of them leads: the others are cut to match it."""

    node: Node
    args: Any
    kwargs: Any
    axis: str
    lead: Placed
    shard: Shard  # the lead's
    part_of: Callable[[Any, Shard], Tensor]  # gives this rank's part of an operand

    @property
    def op(self) -> Any:
        return self.node.target

    @property
    def result_shape(self) -> torch.Size:
        """That of the whole result, or of the first of several."""
        return tensors(value(self.node))[0].shape

    def shard_at(self, dim: int) -> Shard:
        return replace(self.shard, dim=dim)

    def broadcast_shard(self) -> Shard:
        """The lead's shard, once dims have been put in front of it to match the result."""
        return self.shard_at(self.shard.dim + len(self.result_shape) - len(self.lead.shape))

    def mixed_dims(self, num_dims: int) -> set[int]:
        call = named_arguments(self.op, self.args, self.kwargs)
        return {dim % num_dims for dim in rule_of(self.op).mixes(call, len(self.lead.shape))}


def run_on_shard(call: ShardedCall) -> LocalResult:
    if call.op in ops.COLLECTIVES:
        return _collective(call)
    rewrite = _REWRITES.get(rule_of(call.op).sharding)
    if rewrite is None:
        raise NoRule
    return rewrite(call)


def _collective(call: ShardedCall) -> LocalResult:
    """One that the pass of an earlier axis has added."""
    collective = ops.collective_of(call.node)
    if call.axis in collective.axes or (collective.moves_rows and call.shard.dim == 0):
        raise NoRule
    return call.op(call.lead.local, *call.args[1:], **call.kwargs), call.shard


def _elementwise(call: ShardedCall) -> LocalResult:
    shard = call.broadcast_shard()

    def local(x: Any) -> Any:
        if not isinstance(x, Placed | Tensor):
            return x
        dim = shard.dim - len(call.result_shape) + len(x.shape)
        is_broadcast = dim < 0 or x.shape[dim] <= 1
        if not is_broadcast:
            return call.part_of(x, call.shard_at(dim))
        if isinstance(x, Placed):
            raise NoRule
        return x

    args, kwargs = map_aggregate((call.args, call.kwargs), local)
    return call.op(*args, **kwargs), shard


def _keep_dims(call: ShardedCall) -> LocalResult:
    args = [x.local if isinstance(x, Placed) else x for x in call.args]
    is_sharded = call.lead is call.args[0]
    return call.op(*args, **call.kwargs), call.shard if is_sharded else None


def _reshape(call: ShardedCall) -> LocalResult:
    shard = call.shard.reshaped(call.lead.shape, call.result_shape)
    if shard is None:
        raise NoRule
    return call.lead.local.reshape(shard.local_shape(call.result_shape)), shard


def _expand(call: ShardedCall) -> LocalResult:
    shard = call.broadcast_shard()
    return call.lead.local.expand(shard.local_shape(call.result_shape)), shard


def _transpose(call: ShardedCall) -> LocalResult:
    # Transposing a tensor whose only dim of size 2 is the sharded one shows where that dim goes.
    marker = torch.empty([2 if dim == call.shard.dim else 1 for dim in range(len(call.lead.shape))])
    dim = call.op(marker, *call.args[1:]).shape.index(2)
    return call.op(call.lead.local, *call.args[1:]), call.shard_at(dim)


def _product(call: ShardedCall) -> LocalResult:
    """[..., m, k] @ [..., k, n] is local along any dim but k."""
    left, right = call.args
    if min(len(left.shape), len(right.shape)) < 2:
        raise NoRule
    from_end = len(call.lead.shape) - call.shard.dim
    if from_end > 2:
        return _elementwise(call)
    if from_end == 2 and call.lead is left and isinstance(right, Tensor):
        return torch.matmul(left.local, right), call.broadcast_shard()
    if from_end == 1 and call.lead is right:
        return torch.matmul(left, right.local), call.broadcast_shard()
    raise NoRule


def _add_product(call: ShardedCall) -> LocalResult:
    """bias + x @ weight, where the rows of x are sharded."""
    if len(call.args[0].shape) > 1:
        raise NoRule
    return _along(call, operand=1)


def _along(call: ShardedCall, operand: int = 0) -> LocalResult:
    if call.op is torch.ops.aten.slice.Tensor and call.result_shape == call.lead.shape:  # all of a dim
        return call.lead.local, call.shard
    shard = _shard_beside_mixed_dims(call)
    before, after = call.args[:operand], call.args[operand + 1 :]
    others = tree_leaves((before, after, call.kwargs))
    if call.args[operand] is not call.lead or any(isinstance(x, Placed) for x in others):
        raise NoRule
    return call.op(*before, call.lead.local, *after, **call.kwargs), shard


def _by_index(call: ShardedCall) -> LocalResult:
    shard, shape = _shard_beside_mixed_dims(call), call.lead.shape

    def local(x: Any) -> Any:
        if not isinstance(x, Placed | Tensor):
            return x
        if len(x.shape) != len(shape) or x.shape[shard.dim] != shape[shard.dim]:
            raise NoRule
        return call.part_of(x, shard)

    count = 3 if call.op is ops.routed_experts else len(call.args)  # the experts' weights are whole
    if any(isinstance(x, Placed) for x in tree_leaves((call.args[count:], call.kwargs))):
        raise NoRule
    return call.op(*map(local, call.args[:count]), *call.args[count:], **call.kwargs), shard


def _table(call: ShardedCall) -> LocalResult:
    """table[indices], as in a scale for each chosen expert."""
    table, indices = call.args
    if isinstance(table, Placed) or len(indices) != 1:
        raise NoRule
    return call.op(table, [call.lead.local]), call.shard


def _cat(call: ShardedCall) -> LocalResult:
    shard = _shard_beside_mixed_dims(call)
    return _join(call), shard


def _stack(call: ShardedCall) -> LocalResult:
    (new_dim,) = call.mixed_dims(len(call.result_shape))
    dim = call.shard.dim + 1 if new_dim <= call.shard.dim else call.shard.dim
    return _join(call), call.shard_at(dim)


def _join(call: ShardedCall) -> Tensor:
    # cat skips an empty vector whatever the others' shape, and an empty cache of keys is one.
    parts = [call.part_of(x, call.shard) for x in call.args[0] if x.shape != (0,)]
    return call.op(parts, *call.args[1:], **call.kwargs)


def _scatter(call: ShardedCall) -> LocalResult:
    destination, source, *place = call.args
    (dim,) = call.mixed_dims(len(destination.shape))
    lacks_dim = len(source.shape) < len(destination.shape)
    if dim == call.shard.dim or (lacks_dim and call.lead is not destination):
        raise NoRule
    source_dim = call.shard.dim - 1 if lacks_dim and dim < call.shard.dim else call.shard.dim
    parts = call.part_of(destination, call.shard), call.part_of(source, call.shard_at(source_dim))
    return call.op(*parts, *place, **call.kwargs), call.shard


def _shard_beside_mixed_dims(call: ShardedCall) -> Shard:
    """The result's shard, for an op that works along other dims and may drop them."""
    mixed = call.mixed_dims(len(call.lead.shape))
    if not mixed or call.shard.dim in mixed:
        raise NoRule
    if len(call.result_shape) >= len(call.lead.shape):
        return call.shard
    return call.shard_at(call.shard.dim - sum(dim < call.shard.dim for dim in mixed))


_REWRITES: dict[Sharding | None, Callable[[ShardedCall], LocalResult]] = {
    Sharding.ELEMENTWISE: _elementwise,
    Sharding.KEEP_DIMS: _keep_dims,
    Sharding.RESHAPE: _reshape,
    Sharding.EXPAND: _expand,
    Sharding.TRANSPOSE: _transpose,
    Sharding.PRODUCT: _product,
    Sharding.ADD_PRODUCT: _add_product,
    Sharding.ALONG: _along,
    Sharding.BY_INDEX: _by_index,
    Sharding.TABLE: _table,
    Sharding.CAT: _cat,
    Sharding.STACK: _stack,
    Sharding.SCATTER: _scatter,
}
