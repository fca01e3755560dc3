"""Collectives on CPUs, as one direct exchange between each pair of ranks.

gloo's own gathers and reductions are several times slower than its sends. Every rank reduces in the
order of the members, so replicas hold the same bits, whatever the buckets are.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir.collectives import Collective, Message
from hyperlaunch.runtime.transport.base import Wait
from hyperlaunch.runtime.transport.mailbox import Mailbox, Packet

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

    def connect(self, mesh: Mesh, collectives: Sequence[Collective], messages: Sequence[Message]) -> None:
        """A mailbox already reaches every rank."""

    def collective(
        self, mesh: Mesh, collective: Collective, likes: Sequence[Tensor], donated: Sequence[bool]
    ) -> Callable[[Sequence[Tensor]], Wait]:
        members, mailbox = collective.members(mesh, self._rank), self._mailbox
        size, me, channel = len(members), members.index(self._rank), _channel(collective.lane)
        if collective.kind == "permute":
            return self._permute(
                members[(me + collective.shift) % size],
                members[(me - collective.shift) % size],
                channel,
                likes,
            )
        peers = [member for member in members if member != self._rank]
        scatter = collective.kind == "reduce_scatter"
        shapes = [(x.shape[0] // size, *x.shape[1:]) if scatter else x.shape for x in likes]
        packet = Packet(
            [(shape, collective.dtype or x.dtype) for shape, x in zip(shapes, likes, strict=True)]
        )

        casts = collective.dtype not in (None, likes[0].dtype)

        def combine(parts: Sequence[Tensor], may_overwrite: bool) -> Tensor:
            if collective.kind == "all_gather":
                return torch.cat(
                    [part.to(collective.dtype) for part in parts] if casts else list(parts)
                ).contiguous()
            # With two members no partial result lands on an input that is still to be read.
            in_place = may_overwrite and not scatter and size == 2 and parts[me].is_contiguous()
            return _reduce(parts, collective.op, parts[me] if in_place else None)

        def launch(tensors: Sequence[Tensor]) -> Wait:
            expected = [mailbox.expect(peer, channel, packet) for peer in peers]
            mine = tensors
            if scatter:
                pieces = list(zip(*(x.tensor_split(size) for x in tensors), strict=True))
                mine = pieces[me]
                for peer in peers:
                    mailbox.send([peer], channel, packet, pieces[members.index(peer)])
            elif peers:
                mailbox.send(peers, channel, packet, tensors)

            def wait() -> list[Tensor]:
                with ExitStack() as lent:
                    everyone: list[Sequence[Tensor]] = [lent.enter_context(lend()) for lend in expected]
                    everyone.insert(me, mine)
                    return list(map(combine, zip(*everyone, strict=True), donated))

            return wait

        return launch

    def _permute(
        self, destination: int, source: int, channel: int, likes: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], Wait]:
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


def _reduce(parts: Sequence[Tensor], op: str, out: Tensor | None) -> Tensor:
    if len(parts) == 1:
        return parts[0].clone(memory_format=torch.contiguous_format)
    total = _REDUCERS[op](parts[0], parts[1], out=out).contiguous()
    for part in parts[2:]:
        _REDUCERS[op](total, part, out=total)
    return total.div_(len(parts)) if op == "avg" else total


def _packet(likes: Sequence[Tensor]) -> Packet:
    return Packet([(x.shape, x.dtype) for x in likes])


def _channel(name: object) -> int:
    return zlib.crc32(repr(name).encode()) >> 1
