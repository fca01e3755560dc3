"""Run a rank's program: its schedule's actions, each a list of graph nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from operator import getitem
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from hyperlaunch.config.collectives import HostCopy
from hyperlaunch.distributed.host_link import HostLink
from hyperlaunch.distributed.transport.base import Transport
from hyperlaunch.engine.graph.by_place import BY_PLACE
from hyperlaunch.engine.graph.strides import AS_RESHAPE, READS_STRIDES, with_strides_of
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.program import Listings, donated, lasts_the_step, turns
from hyperlaunch.graph.ir.regions import Region
from hyperlaunch.graph.ir.step import InputKind, StepGraph, named_arguments, tensors, value
from hyperlaunch.graph.lowering.matmuls import add_product


class _Values(dict[Node, Any]):
    """One micro-batch's values, backed by those that all micro-batches share."""

    def __init__(self, shared: dict[Node, Any]) -> None:
        self.shared = shared

    def __missing__(self, node: Node) -> Any:
        return self.shared[node]


class Executor:
    def __init__(
        self,
        step: StepGraph,
        rank: int,
        shards: Mapping[str, LocalShard],
        transport: Transport,
        regions: Mapping[Region, Callable[..., Any]],
    ) -> None:
        self._step, self._rank, self._transport, self._regions = step, rank, transport, regions
        mesh = step.target.mesh
        stage, listings = mesh.index(rank, ["pp"]), Listings()
        self._turns = cache(lambda count: list(turns(step, stage, count, listings)))
        self._num_micro_batches = step.target.num_micro_batches
        self._fixed: dict[Node, Tensor] = {}
        self._feeds: dict[Node, str] = {}
        self._functions: dict[Node, Callable[..., Any]] = {}
        self._lasting: set[Node] = set()
        for virtual_stage in sorted(
            {turn.action.virtual_stage for turn in self._turns(self._num_micro_batches)}
        ):
            for node in step.graphs[virtual_stage].nodes:
                if node.op == "placeholder" and node.users:
                    self._bind(node, shards)
                elif node.op == "call_function":
                    self._functions[node] = self._function(node)
                    if lasts_the_step(node):
                        self._lasting.add(node)
        self._sums: dict[Node, tuple[Tensor | None, int]] = {}
        self._gradients: dict[str, Tensor] = {}
        self._losses: dict[str, list[Tensor]] = {}

    def run(
        self,
        feeds: Sequence[Mapping[str, Tensor]],
        losses: dict[str, list[Tensor]],
        gradients: dict[str, Tensor],
    ) -> None:
        """Run a micro-batch for each feed. Adds this rank's parts of each term, and its shards' gradients."""
        self._losses, self._gradients, self._num_micro_batches = losses, gradients, len(feeds)
        shared: dict[Node, Any] = dict(self._fixed)
        batches, lasting = [_Values(shared) for _ in feeds], self._lasting
        for values, feed in zip(batches, feeds, strict=True):
            values.update({node: feed[name] for node, name in self._feeds.items()})
        for turn in self._turns(len(feeds)):
            for action, node in turn.posts:
                batches[action.micro_batch][node] = self._functions[node]()
            values = batches[turn.action.micro_batch]
            read = values.__getitem__
            for node, frees in turn.instructions:
                home = shared if node in lasting else values
                args: Any = node.args
                if node.target is getitem:  # most instructions are, so they take the short way
                    home[node] = values[args[0]][args[1]]
                elif node.target is ops.receive:
                    home[node] = values[node]()
                else:
                    home[node] = self._functions[node](*map_arg(args, read), **map_arg(node.kwargs, read))
                for dead in frees:
                    del (shared if dead in lasting else values)[dead]
        self._losses, self._gradients = {}, {}

    @cached_property
    def _host_link(self) -> HostLink:
        return HostLink(self._step.target.device)

    def _bind(self, node: Node, shards: Mapping[str, LocalShard]) -> None:
        source, target = node.meta["input"], self._step.target
        if source.kind is InputKind.STATE:
            first = shards[source.name].tensor.detach()
            self._fixed[node] = (
                first.as_strided(value(node).shape, first.stride()) if source.followers else first
            )
        elif source.kind is InputKind.CONSTANT:
            constant = self._step.constants[source.name]
            own = (
                constant.values[target.mesh.index(self._rank, constant.axes)]
                if constant.axes
                else constant.values
            )
            self._fixed[node] = own.to(value(node).device)
        else:
            self._feeds[node] = source.name

    def _function(self, node: Node) -> Callable[..., Any]:
        """What to call with the node's arguments."""
        mesh, transport, target = self._step.target.mesh, self._transport, node.target
        if target in (ops.launch, ops.send, ops.region):
            what: Any
            what, inputs = ops.launched(node)
            likes = [value(x) for x in inputs]
            if target is ops.region:
                compiled = with_strides_of(likes, self._regions[what])
                return lambda _, inputs: compiled(*inputs)
            if isinstance(what, HostCopy):
                copy = self._host_link.to_device if what.is_gather else self._host_link.to_host
                return lambda _, inputs: copy(inputs)
            start = (
                transport.sender(mesh, what, likes)
                if target is ops.send
                else transport.collective(mesh, what, likes, donated(inputs))
            )
            return lambda _, inputs, *tables: start(inputs, *tables)
        if target is ops.receive:
            return transport.receiver(mesh, node.args[0], tensors(value(node)))  # type: ignore[arg-type]
        if target in (ops.accumulate, ops.accumulate_product):
            return partial(self._accumulate, node)
        if target in AS_RESHAPE:
            return Tensor.reshape
        if target in READS_STRIDES:
            return with_strides_of([value(node.args[0])], target)
        if target in BY_PLACE:
            axes = named_arguments(target, node.args, node.kwargs)["axes"]
            return partial(BY_PLACE[target], mesh.index(self._rank, ops.axes_of(axes)))
        own: dict[Any, Callable[..., Any]] = {
            ops.wait: lambda wait: wait(),
            ops.set_gradient: self._set_gradient,
            ops.add_to_feed: Tensor.add_,
            ops.add_loss: lambda part, term="": self._losses.setdefault(term, []).append(part),
            ops.add_product: add_product,
            ops.add_rows: lambda total, index, rows: total.index_add_(
                0, index.flatten(), rows.flatten(0, -2)
            ),
            ops.take_rows: lambda x, start, stop: x[start:stop].clone(memory_format=torch.contiguous_format),
        }
        return own.get(target) or cast(Callable[..., Any], target)

    def _accumulate(self, node: Node, x: Tensor, factor: Tensor | None = None) -> Tensor:
        """The sum starts in the first micro-batch's own memory, and is let go with the last."""
        total, count = self._sums.pop(node, (None, 0))
        if factor is not None:
            total = add_product(total, x, factor, is_wide=True)
        else:
            total = x if total is None else total.add_(x)
        if count + 1 < self._num_micro_batches:
            self._sums[node] = (total, count + 1)
        return total

    def _set_gradient(self, gradient: Tensor, name: str) -> None:
        """A weight gets a gradient from each of this rank's virtual stages and programs that uses it."""
        earlier = self._gradients.get(name)
        self._gradients[name] = gradient.contiguous() if earlier is None else earlier.add_(gradient)
