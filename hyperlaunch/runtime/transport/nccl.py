"""Collectives on GPUs, as the backend's own: NCCL runs each communicator on a stream of its own.

A bucket is one coalesced call on its tensors, so nothing is copied in or out. A wait makes the compute
stream wait, never the host, and holds the operation's tensors until then, so the allocator cannot hand
their memory to compute too early.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyperlaunch.compat import coalesced
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir.collectives import Collective, Message
from hyperlaunch.runtime.cuda_graph import release_graphs
from hyperlaunch.runtime.transport.base import Wait


class NcclTransport:
    def __init__(self, rank: int, device: torch.device, backend: str, timeout_s: float) -> None:
        self._rank, self._device, self._backend = rank, device, backend
        self._timeout = timedelta(seconds=timeout_s)
        self._groups: dict[tuple[Mesh, object], Any] = {}
        self._sending: list[tuple[Any, Sequence[Tensor]]] = []

    def connect(self, mesh: Mesh, collectives: Sequence[Collective], messages: Sequence[Message]) -> None:
        ranks = range(mesh.world_size)
        for collective in collectives:
            if (mesh, collective.lane) not in self._groups:
                self._open(mesh, collective.lane, {collective.members(mesh, rank) for rank in ranks})
        # Sends are connected peer by peer.
        for permute in dict.fromkeys(each for each in collectives if each.kind == "permute"):
            if self._groups[mesh, permute.lane] is not None:
                probe = [torch.zeros(1, device=self._device)]
                self.collective(mesh, permute, probe, [False])(probe)()
        # A group for each directed link: a send that waits for its receive then holds up nothing else.
        for message in messages:
            if (mesh, message) not in self._groups:
                self._open(mesh, message, {tuple(sorted(message.ranks(mesh, rank))) for rank in ranks})

    def _open(self, mesh: Mesh, lane: object, partition: set[tuple[int, ...]]) -> None:
        self._groups[mesh, lane] = None
        for members in sorted(members for members in partition if len(members) > 1):
            group = dist.new_group(list(members), self._timeout, self._backend)
            if self._rank in members:
                self._groups[mesh, lane] = group
        if (group := self._groups[mesh, lane]) is not None:
            # NCCL connects on first use and blocks the host until it has. Do that now, in one order.
            probe = torch.zeros(1, device=self._device)
            dist.all_reduce(probe, group=group)
            if isinstance(lane, Message):
                source, destination = lane.ranks(mesh, self._rank)
                op, peer = (dist.isend, destination) if self._rank == source else (dist.irecv, source)
                _wait_for(dist.batch_isend_irecv([dist.P2POp(op, probe, peer, group)]), [], [])()

    def collective(
        self, mesh: Mesh, collective: Collective, likes: Sequence[Tensor], donated: Sequence[bool]
    ) -> Callable[[Sequence[Tensor]], Wait]:
        group, members = self._groups[mesh, collective.lane], collective.members(mesh, self._rank)
        size, me = len(members), members.index(self._rank)
        op = getattr(dist.ReduceOp, collective.op.upper())

        def alone(tensors: Sequence[Tensor]) -> Wait:
            return lambda: [_dense_copy(x, collective.dtype) for x in tensors]

        def all_gather(tensors: Sequence[Tensor]) -> Wait:
            outputs = [x.new_empty((size * len(x), *x.shape[1:]), dtype=collective.dtype) for x in tensors]
            # The cast lands in this rank's part of the output, and NCCL gathers in place around it.
            pairs = zip(outputs, tensors, strict=True)
            inputs = [out.narrow(0, me * len(x), len(x)).copy_(x) for out, x in pairs]
            return _wait_for([coalesced(group, "all_gather", outputs, inputs, op)], inputs, outputs)

        def reduce_scatter(tensors: Sequence[Tensor]) -> Wait:
            inputs = [x.contiguous() for x in tensors]
            outputs = [x.new_empty((len(x) // size, *x.shape[1:])) for x in inputs]
            return _wait_for([coalesced(group, "reduce_scatter", outputs, inputs, op)], inputs, outputs)

        def all_reduce(tensors: Sequence[Tensor]) -> Wait:
            pairs = zip(tensors, donated, strict=True)
            outputs = [x.contiguous() if may_overwrite else _dense_copy(x) for x, may_overwrite in pairs]
            return _wait_for([coalesced(group, "all_reduce", outputs, outputs, op)], [], outputs)

        def permute(tensors: Sequence[Tensor]) -> Wait:
            inputs = [x.contiguous() for x in tensors]
            outputs = [x.new_empty(x.shape) for x in inputs]
            destination, source = (members[(me + sign * collective.shift) % size] for sign in (1, -1))
            ops = [dist.P2POp(dist.isend, x, destination, group) for x in inputs]
            ops += [dist.P2POp(dist.irecv, x, source, group) for x in outputs]
            return _wait_for(dist.batch_isend_irecv(ops), inputs, outputs)

        kinds = {launch.__name__: launch for launch in (all_gather, reduce_scatter, all_reduce, permute)}
        return alone if size == 1 else kinds[collective.kind]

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


def _wait_for(works: Sequence[Any], inputs: list[Tensor], outputs: list[Tensor]) -> Wait:
    def wait() -> list[Tensor]:
        for work in works:
            work.wait()
        inputs.clear()
        return outputs

    return wait


def _dense_copy(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.to(dtype or x.dtype, copy=True, memory_format=torch.contiguous_format)
