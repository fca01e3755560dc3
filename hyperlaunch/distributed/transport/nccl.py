"""Collectives on GPUs, as the backend's own: NCCL runs each communicator on a stream of its own.

NCCL works on a bucket's own tensors, so nothing is copied in or out. A wait makes the compute stream wait,
never the host, and holds the operation's tensors until then, so the allocator cannot hand their memory to
compute too early.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hyperlaunch.compat import all_gather_single, coalescing, copy_each, reduce_scatter_single
from hyperlaunch.config.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    Permute,
    RaggedAllToAll,
    ReduceScatter,
    in_sections,
)
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.distributed.cuda_graph import release_graphs
from hyperlaunch.distributed.transport.base import Launch, Wait
from hyperlaunch.distributed.transport.symmetric import SymmetricPool, prefer_copy_engines
from hyperlaunch.graph.ir.messages import Message


class NcclTransport:
    def __init__(self, rank: int, device: torch.device, backend: str, timeout_s: float) -> None:
        self._rank, self._device, self._backend = rank, device, backend
        self._timeout = timedelta(seconds=timeout_s)
        self._groups: dict[tuple[Mesh, object], Any] = {}
        self._pools: dict[tuple[Mesh, object], SymmetricPool] = {}
        self._sending: list[tuple[Any, Sequence[Tensor]]] = []

    def connect(
        self,
        mesh: Mesh,
        collectives: Sequence[Collective],
        messages: Sequence[Message],
        symmetric_memory: bool = False,
    ) -> None:
        ranks = range(mesh.world_size)
        symmetric = {x.communicator for x in collectives if symmetric_memory and x.gathers_weights}
        for collective in collectives:
            if (mesh, collective.communicator) not in self._groups:
                partition = {collective.members(mesh, rank) for rank in ranks}
                self._open(mesh, collective.communicator, partition, collective.communicator in symmetric)
        # NCCL connects sends peer by peer, on first use. These kinds are made of sends.
        even = (AllToAll(each.axes) if isinstance(each, RaggedAllToAll) else each for each in collectives)
        for collective in dict.fromkeys(each for each in even if isinstance(each, Permute | AllToAll)):
            if self._groups[mesh, collective.communicator] is not None:
                probe = [torch.zeros(mesh.size(collective.axes), device=self._device)]
                self.collective(mesh, collective, probe, [False])(probe)()
        # A group for each directed link: a send that waits for its receive then holds up nothing else.
        for message in messages:
            if (mesh, message) not in self._groups:
                self._open(mesh, message, {tuple(sorted(message.ranks(mesh, rank))) for rank in ranks})

    def _open(
        self, mesh: Mesh, communicator: object, partition: set[tuple[int, ...]], is_symmetric: bool = False
    ) -> None:
        self._groups[mesh, communicator] = None
        for members in sorted(members for members in partition if len(members) > 1):
            group = dist.new_group(list(members), self._timeout, self._backend, self._options(is_symmetric))
            if self._rank in members:
                self._groups[mesh, communicator] = group
        if (group := self._groups[mesh, communicator]) is not None:
            # NCCL connects on first use and blocks the host until it has. Do that now, in one order.
            probe = torch.zeros(1, device=self._device)
            dist.all_reduce(probe, group=group)
            if is_symmetric:
                self._pools[mesh, communicator] = SymmetricPool(group, self._device)
            if isinstance(communicator, Message):
                source, destination = communicator.ranks(mesh, self._rank)
                op, peer = (dist.isend, destination) if self._rank == source else (dist.irecv, source)
                _wait_for(dist.batch_isend_irecv([dist.P2POp(op, probe, peer, group)]), [], [])()

    def _options(self, is_symmetric: bool) -> Any:
        if self._backend != "nccl":
            return None
        # A collective then gets the next multiprocessors that fall free, and not those after a matmul's last.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)  # type: ignore[call-arg]
        if is_symmetric:
            prefer_copy_engines(options)
        return options

    def collective(
        self, mesh: Mesh, collective: Collective, likes: Sequence[Tensor], donated: Sequence[bool]
    ) -> Launch:
        members = collective.members(mesh, self._rank)
        if len(members) == 1:
            return lambda tensors: lambda: [_dense_copy(x, collective.result_dtype(x.dtype)) for x in tensors]
        process_group = self._groups[mesh, collective.communicator]
        pool = self._pools.get((mesh, collective.communicator)) if collective.gathers_weights else None
        exchange = _Exchange(process_group, members, members.index(self._rank), donated, pool)
        launch = partial(_LAUNCHES[type(collective)], collective, exchange)
        return partial(self._after_sends, launch) if "pp" in collective.axes else launch

    def _after_sends(self, launch: Launch, tensors: Sequence[Tensor]) -> Wait:
        """Stages meet only at a step's end. A send held beyond it would shift the next step's memory."""
        for work, _ in self._sending:
            work.wait()
        self._sending.clear()
        return launch(tensors)

    def sender(
        self, mesh: Mesh, message: Message, likes: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], None]:
        group, peer = self._groups[mesh, message], message.ranks(mesh, self._rank)[1]

        def send(tensors: Sequence[Tensor]) -> None:
            dense = [x.contiguous() for x in tensors]
            works = dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer, group) for x in dense])
            self._sending = [(work, held) for work, held in self._sending if not work.is_completed()]
            self._sending += [(work, dense) for work in works]

        return send

    def receiver(self, mesh: Mesh, message: Message, likes: Sequence[Tensor]) -> Callable[[], Wait]:
        group, peer = self._groups[mesh, message], message.ranks(mesh, self._rank)[0]

        def post() -> Wait:
            outputs = [torch.empty(x.shape, dtype=x.dtype, device=self._device) for x in likes]
            ops = [dist.P2POp(dist.irecv, x, peer, group) for x in outputs]
            return _wait_for(dist.batch_isend_irecv(ops), [], outputs)

        return post

    def close(self) -> None:
        release_graphs()
        self._sending.clear()
        while self._pools:
            self._pools.pop(next(iter(self._pools))).close()


class _Exchange(NamedTuple):
    """What is fixed about one collective of the graph."""

    group: Any
    members: tuple[int, ...]
    place: int  # this rank's, among the members
    donated: Sequence[bool]
    pool: SymmetricPool | None  # for the results

    def empty_results(self, collective: Collective, inputs: Sequence[Tensor]) -> list[Tensor]:
        size = len(self.members)
        with self.pool.allocating() if self.pool else nullcontext():
            return [
                x.new_empty(collective.result_shape(x.shape, size), dtype=collective.result_dtype(x.dtype))
                for x in inputs
            ]


def _all_gather(collective: AllGather, exchange: _Exchange, tensors: Sequence[Tensor]) -> Wait:
    outputs = exchange.empty_results(collective, tensors)
    # One kernel casts the bucket into this rank's part of each output. NCCL gathers in place around that.
    wholes, shards = in_sections(collective, outputs), in_sections(collective, tensors)
    inputs = [
        whole.narrow(0, exchange.place * len(x), len(x)) for whole, x in zip(wholes, shards, strict=True)
    ]
    copy_each(inputs, shards)
    with coalescing(exchange.group) as work:
        for whole, x in zip(wholes, inputs, strict=True):
            all_gather_single(whole, x, group=exchange.group)
    return _wait_for([work], inputs, outputs)


def _reduce_scatter(collective: ReduceScatter, exchange: _Exchange, tensors: Sequence[Tensor]) -> Wait:
    inputs = [x.contiguous() for x in tensors]
    outputs = exchange.empty_results(collective, inputs)
    pairs = list(zip(in_sections(collective, outputs), in_sections(collective, inputs), strict=True))
    with coalescing(exchange.group) as work:
        for output, x in pairs:
            reduce_scatter_single(output, x, dist.ReduceOp.SUM, group=exchange.group)
    return _wait_for([work], inputs, outputs)


def _all_reduce(collective: AllReduce, exchange: _Exchange, tensors: Sequence[Tensor]) -> Wait:
    pairs = zip(tensors, exchange.donated, strict=True)
    outputs = [x.contiguous() if may_overwrite else _dense_copy(x) for x, may_overwrite in pairs]
    op = getattr(dist.ReduceOp, collective.op.upper())
    with coalescing(exchange.group) as work:
        for output in outputs:
            dist.all_reduce(output, op, group=exchange.group)
    return _wait_for([work], [], outputs)


def _all_to_all(collective: AllToAll, exchange: _Exchange, tensors: Sequence[Tensor]) -> Wait:
    """One call for each tensor, since torch coalesces only the three kinds above."""
    inputs = [x.contiguous() for x in tensors]
    outputs = exchange.empty_results(collective, inputs)
    works = [
        dist.all_to_all_single(output, x, group=exchange.group, async_op=True)
        for output, x in zip(outputs, inputs, strict=True)
    ]
    return _wait_for(works, inputs, outputs)


def _ragged_all_to_all(
    collective: RaggedAllToAll, exchange: _Exchange, tensors: Sequence[Tensor], table: Tensor
) -> Wait:
    inputs, (sent, received) = [x.contiguous() for x in tensors], collective.sent_and_received(table)
    outputs = exchange.empty_results(collective, inputs)
    used = outputs[0][: sum(received)], inputs[0][: sum(sent)]
    work = dist.all_to_all_single(*used, received, sent, group=exchange.group, async_op=True)
    return _wait_for([work], inputs, outputs)


def _permute(collective: Permute, exchange: _Exchange, tensors: Sequence[Tensor]) -> Wait:
    inputs = [x.contiguous() for x in tensors]
    outputs = exchange.empty_results(collective, inputs)
    destination, source = collective.neighbours(exchange.members, exchange.place)
    sends = [dist.P2POp(dist.isend, x, destination, exchange.group) for x in inputs]
    receives = [dist.P2POp(dist.irecv, x, source, exchange.group) for x in outputs]
    return _wait_for(dist.batch_isend_irecv(sends + receives), inputs, outputs)


_LAUNCHES: dict[type[Collective], Callable[..., Wait]] = {
    AllGather: _all_gather,
    ReduceScatter: _reduce_scatter,
    AllReduce: _all_reduce,
    AllToAll: _all_to_all,
    RaggedAllToAll: _ragged_all_to_all,
    Permute: _permute,
}


def _wait_for(works: Sequence[Any], inputs: list[Tensor], outputs: list[Tensor]) -> Wait:
    def wait() -> list[Tensor]:
        for work in works:
            work.wait()
        inputs.clear()
        return outputs

    return wait


def _dense_copy(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.to(dtype or x.dtype, copy=True, memory_format=torch.contiguous_format)
