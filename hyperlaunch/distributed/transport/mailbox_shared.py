"""Packets on one machine, through shared memory.

A sender writes into a segment of its own and tells the reader over a Unix socket; the reader says when it
is done. Segments are anonymous files, so a killed run leaves none behind and /dev/shm's size is no limit.
"""

import mmap
import os
import select
import socket
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import copy_each
from hyperlaunch.distributed.transport.mailbox import Buffer, Packet

_NOTE = struct.Struct("qq")  # channel and segment
_RELEASED = -1  # in place of a channel: the reader is done with the segment


class _Segment(Buffer):
    def __init__(self, file: int) -> None:
        super().__init__(torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8))
        self.file = file
        self.known_to: set[int] = set()
        self.num_readers = 0


class SharedMailbox:
    def __init__(self, rank: int, size: int, gather: Callable[[Any], list[Any]], timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._sockets = _connect_all(rank, size, gather)
        self._peers = {link.fileno(): peer for peer, link in self._sockets.items()}
        self._incoming = select.poll()
        for link in self._sockets.values():
            self._incoming.register(link, select.POLLIN)
        self._mine: list[_Segment] = []
        self._theirs: dict[tuple[int, int], _Segment] = {}
        self._arrived: dict[tuple[int, int, int], int] = {}
        self._num_arrived: Counter[tuple[int, int]] = Counter()
        self._num_expected: Counter[tuple[int, int]] = Counter()
        self._gone: set[int] = set()

    def send(self, peers: Sequence[int], channel: int, packet: Packet, tensors: Sequence[Tensor]) -> None:
        number = self._free_segment(packet)
        segment = self._mine[number]
        copy_each(segment.views(packet), tensors)
        segment.num_readers = len(peers)
        for peer in peers:
            self._tell(peer, channel, number, None if peer in segment.known_to else segment.file)
            segment.known_to.add(peer)

    def expect(
        self, peer: int, channel: int, packet: Packet
    ) -> Callable[[], AbstractContextManager[list[Tensor]]]:
        self._num_expected[peer, channel] += 1
        key = (peer, channel, self._num_expected[peer, channel])

        @contextmanager
        def lend() -> Iterator[list[Tensor]]:
            while key not in self._arrived:
                if peer in self._gone:
                    raise ConnectionError(f"Connection closed by peer: rank {peer} is gone.")
                if not self._listen(self._timeout_s):
                    raise TimeoutError(f"Rank {peer} sent nothing for {self._timeout_s:g} s.")
            number = self._arrived.pop(key)
            yield self._theirs[peer, number].views(packet)
            self._tell(peer, _RELEASED, number, None)

        return lend

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()
        for segment in (*self._mine, *self._theirs.values()):
            os.close(segment.file)
        self._mine, self._theirs = [], {}

    def _free_segment(self, packet: Packet) -> int:
        while True:
            for number, segment in enumerate(self._mine):
                if not segment.num_readers and segment.fits(packet):
                    return number
            if not self._listen(0):
                break
        file = os.memfd_create("hyperlaunch")
        os.ftruncate(file, packet.num_bytes)
        self._mine.append(_Segment(file))
        return len(self._mine) - 1

    def _tell(self, peer: int, channel: int, number: int, file: int | None) -> None:
        rights = [] if file is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file))]
        while peer not in self._gone:
            try:
                self._sockets[peer].sendmsg([_NOTE.pack(channel, number)], rights, socket.MSG_DONTWAIT)
                return
            except BlockingIOError:
                self._listen(0.001)  # the peer may be stuck on a full socket too
            except ConnectionError:
                return  # waiting for this peer reports it; one that has finished needs no note

    def _listen(self, timeout_s: float) -> bool:
        """Take one note from each peer that has sent any."""
        ready = self._incoming.poll(timeout_s * 1000)
        for descriptor, _ in ready:
            peer = self._peers[descriptor]
            try:
                note, files, _, _ = socket.recv_fds(self._sockets[peer], _NOTE.size, 1)
            except ConnectionResetError:
                continue  # reported once, ahead of the notes that the peer left
            if not note:
                self._gone.add(peer)
                self._incoming.unregister(descriptor)
                continue
            channel, number = _NOTE.unpack(note)
            if channel == _RELEASED:
                self._mine[number].num_readers -= 1
                continue
            if files:
                self._theirs[peer, number] = _Segment(files[0])
            self._num_arrived[peer, channel] += 1
            self._arrived[peer, channel, self._num_arrived[peer, channel]] = number
        return bool(ready)


def _connect_all(rank: int, size: int, gather: Callable[[Any], list[Any]]) -> dict[int, socket.socket]:
    """A socket to each other rank, found through folders that only this user can enter."""
    links = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door,
    ):
        with _address(folder) as address:
            door.bind(address)
        door.listen(size)
        for peer, theirs in enumerate(gather(folder)[:rank]):
            links[peer] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with _address(theirs) as address:
                links[peer].connect(address)
            links[peer].send(str(rank).encode())
        for _ in range(rank + 1, size):
            link = door.accept()[0]
            links[int(link.recv(16))] = link
    return links


@contextmanager
def _address(folder: str) -> Iterator[str]:
    """A name for the folder's socket that fits in 108 bytes, however long the folder's path is."""
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/door"
    finally:
        os.close(descriptor)
