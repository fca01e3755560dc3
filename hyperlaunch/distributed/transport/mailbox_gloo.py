"""Packets between machines, as gloo sends and receives on reused buffers."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import copy_each
from hyperlaunch.distributed.transport.mailbox import Buffer, Packet


class GlooMailbox:
    def __init__(self, group: Any, timeout_s: float) -> None:
        self._group = group
        self._timeout = timedelta(seconds=timeout_s)
        self._free: list[Buffer] = []
        self._sent: queue.SimpleQueue[tuple[Buffer, list[Any]] | None] = queue.SimpleQueue()
        # gloo reports a finished send only to a caller that blocks on it.
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()

    def send(self, peers: Sequence[int], channel: int, packet: Packet, tensors: Sequence[Tensor]) -> None:
        buffer = self._take(packet)
        copy_each(buffer.views(packet), tensors)
        data = buffer.data[: packet.num_bytes]
        self._sent.put((buffer, [self._group.send([data], peer, channel) for peer in peers]))

    def expect(
        self, peer: int, channel: int, packet: Packet
    ) -> Callable[[], AbstractContextManager[list[Tensor]]]:
        buffer = self._take(packet)
        work = self._group.recv([buffer.data[: packet.num_bytes]], peer, channel)

        @contextmanager
        def lend() -> Iterator[list[Tensor]]:
            work.wait(self._timeout)
            yield buffer.views(packet)
            self._free.append(buffer)

        return lend

    def close(self) -> None:
        self._sent.put(None)
        self._reaper.join(timeout=5)

    def _take(self, packet: Packet) -> Buffer:
        for index, buffer in enumerate(self._free):
            if buffer.fits(packet):
                return self._free.pop(index)
        return Buffer(torch.empty(packet.num_bytes, dtype=torch.uint8))

    def _reap(self) -> None:
        while sent := self._sent.get():
            # A lost peer also fails the next receive, which reports it.
            with suppress(RuntimeError):
                for work in sent[1]:
                    work.wait()
                self._free.append(sent[0])
