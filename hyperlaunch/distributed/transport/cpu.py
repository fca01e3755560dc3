"""Collectives on CPUs, where every rank sends straight to every other, with no ring or tree.

gloo's own gathers and reductions are several times slower than its sends. Every rank reduces in the
order of the members, so replicas hold the same bits, whatever the buckets are.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor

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
from hyperlaunch.distributed.transport.base import Launch, Wait
from hyperlaunch.distributed.transport.mailbox import Mailbox, Packet
from hyperlaunch.graph.ir.messages import Message

_REDUCERS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class CpuTransport:
    def __init__(self, rank: int, mailbox: Mailbox) -> None:
        self._rank = rank
        self._mailbox = mailbox

    def connect(
        self,
        mesh: Mesh,
        collectives: Sequence[Collective],
        messages: Sequence[Message],
        symmetric_memory: bool = False,
    ) -> None:
        """A mailbox already reaches every rank."""

    def collective(
        self, mesh: Mesh, collective: Collective, likes: Sequence[Tensor], donated: Sequence[bool]
    ) -> Launch:
        members = collective.members(mesh, self._rank)
        me, channel = members.index(self._rank), _channel(collective.communicator)
        likes = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in likes]
        exchange, size = partial(self._exchange, members, channel), len(members)
        match collective:
            case AllGather():
                shards = in_sections(collective, likes)
                packet = Packet([(x.shape, collective.result_dtype(x.dtype)) for x in shards])
                start = exchange(packet, partial(_in_results, collective, likes, _join), scatters=False)
                return lambda tensors: start(in_sections(collective, tensors))
            case ReduceScatter():
                packet = _packet_of_parts(in_sections(collective, likes), size)
                start = exchange(packet, partial(_in_results, collective, likes, _sum), scatters=True)
                return lambda tensors: start(in_sections(collective, tensors))
            case AllReduce():
                reduce = partial(_all_reduce, collective.op, me)
                return exchange(_packet(likes), lambda each: list(map(reduce, each, donated)), scatters=False)
            case AllToAll():
                return exchange(
                    _packet_of_parts(likes, size), lambda each: list(map(_join, each)), scatters=True
                )
            case RaggedAllToAll():
                return partial(self._ragged, collective, members, channel)
            case Permute():
                return self._permute(*collective.neighbours(members, me), channel, likes)
        raise NotImplementedError(f"The CPU transport has no {collective.kind}.")

    def _exchange(
        self,
        members: tuple[int, ...],
        channel: int,
        packet: Packet,
        combine: Callable[[Sequence[Sequence[Tensor]]], list[Tensor]],
        scatters: bool,
    ) -> Launch:
        """Send each peer the tensors, or with `scatters` its own part of them, and combine what arrives.

        For each tensor, `combine` gets a part from each member.
        """
        mailbox, me = self._mailbox, members.index(self._rank)
        peers = [member for member in members if member != self._rank]

        def launch(tensors: Sequence[Tensor]) -> Wait:
            expected = [mailbox.expect(peer, channel, packet) for peer in peers]
            mine = tensors
            if scatters:
                by_member = list(zip(*(x.tensor_split(len(members)) for x in tensors), strict=True))
                mine = by_member[me]
                for peer in peers:
                    mailbox.send([peer], channel, packet, by_member[members.index(peer)])
            elif peers:
                mailbox.send(peers, channel, packet, tensors)

            def wait() -> list[Tensor]:
                with ExitStack() as lent:
                    everyone: list[Sequence[Tensor]] = [lent.enter_context(lend()) for lend in expected]
                    everyone.insert(me, mine)
                    return combine(list(zip(*everyone, strict=True)))

            return wait

        return launch

    def _ragged(
        self,
        collective: RaggedAllToAll,
        members: tuple[int, ...],
        channel: int,
        tensors: Sequence[Tensor],
        table: Tensor,
    ) -> Wait:
        (x,), (sent, received) = tensors, collective.sent_and_received(table)
        parts, expected = dict(zip(members, x[: sum(sent)].split(sent), strict=True)), {}
        for peer, count in zip(members, received, strict=True):
            if peer != self._rank:
                expected[peer] = self._mailbox.expect(
                    peer, channel, Packet([((count, *x.shape[1:]), x.dtype)])
                )
                self._mailbox.send([peer], channel, _packet([parts[peer]]), [parts[peer]])

        def wait() -> list[Tensor]:
            result = x.new_empty(collective.result_shape(x.shape, len(members)))
            for peer, place in zip(members, result[: sum(received)].split(received), strict=True):
                with expected[peer]() if peer in expected else nullcontext([parts[peer]]) as (rows,):
                    place.copy_(rows)
            return [result]

        return wait

    def _permute(self, destination: int, source: int, channel: int, likes: Sequence[Tensor]) -> Launch:
        packet = _packet(likes)

        def launch(tensors: Sequence[Tensor]) -> Wait:
            if source == self._rank:
                return lambda: [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            wait = self._receive(source, channel, packet)
            self._mailbox.send([destination], channel, packet, tensors)
            return wait

        return launch

    def sender(
        self, mesh: Mesh, message: Message, likes: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], None]:
        peers, channel, packet = message.ranks(mesh, self._rank)[1:], _channel(message), _packet(likes)
        return lambda tensors: self._mailbox.send(peers, channel, packet, tensors)

    def receiver(self, mesh: Mesh, message: Message, likes: Sequence[Tensor]) -> Callable[[], Wait]:
        peer, channel, packet = message.ranks(mesh, self._rank)[0], _channel(message), _packet(likes)
        return lambda: self._receive(peer, channel, packet)

    def _receive(self, peer: int, channel: int, packet: Packet) -> Wait:
        lend = self._mailbox.expect(peer, channel, packet)

        def wait() -> list[Tensor]:
            with lend() as tensors:
                return [x.clone() for x in tensors]

        return wait

    def close(self) -> None:
        self._mailbox.close()


def _in_results(
    collective: AllGather | ReduceScatter,
    likes: Sequence[Tensor],
    combine: Callable[[Sequence[Tensor], Tensor], Tensor],
    by_section: Sequence[Sequence[Tensor]],
) -> list[Tensor]:
    size = len(by_section[0])
    results = [
        torch.empty(collective.result_shape(x.shape, size), dtype=collective.result_dtype(x.dtype))
        for x in likes
    ]
    for parts, out in zip(by_section, in_sections(collective, results), strict=True):
        combine(parts, out)
    return results


def _join(parts: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """The peers' parts were cast as they were sent, and this rank's own is cast here."""
    dtype = parts[0].dtype if out is None else out.dtype
    return torch.cat([x if x.dtype == dtype else x.to(dtype) for x in parts], out=out).contiguous()


def _sum(parts: Sequence[Tensor], out: Tensor) -> Tensor:
    return _reduce(parts, "sum", out) if parts[1:] else out.copy_(parts[0])


def _all_reduce(op: str, me: int, parts: Sequence[Tensor], may_overwrite: bool) -> Tensor:
    # With two members no partial result lands on an input that is still to be read.
    in_place = may_overwrite and len(parts) == 2 and parts[me].is_contiguous()
    return _reduce(parts, op, parts[me] if in_place else None)


def _reduce(parts: Sequence[Tensor], op: str, out: Tensor | None = None) -> Tensor:
    if len(parts) == 1:
        return parts[0].clone(memory_format=torch.contiguous_format)
    total = _REDUCERS[op](parts[0], parts[1], out=out).contiguous()
    for part in parts[2:]:
        _REDUCERS[op](total, part, out=total)
    return total.div_(len(parts)) if op == "avg" else total


def _packet(likes: Sequence[Tensor]) -> Packet:
    return Packet([(x.shape, x.dtype) for x in likes])


def _packet_of_parts(likes: Sequence[Tensor], num_parts: int) -> Packet:
    return Packet([((len(x) // num_parts, *x.shape[1:]), x.dtype) for x in likes])


def _channel(name: object) -> int:
    return zlib.crc32(repr(name).encode()) >> 1
