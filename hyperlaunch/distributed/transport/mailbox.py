"""Lists of CPU tensors sent from rank to rank, each list as one packet."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_ALIGNMENT = 64


class Packet:
    """Where tensors of the given shapes and types lie in a buffer of bytes."""

    def __init__(self, parts: Sequence[tuple[Sequence[int], torch.dtype]]) -> None:
        self.parts = []
        self.num_bytes = 0
        for shape, dtype in parts:
            size = torch.Size(shape).numel() * dtype.itemsize
            self.parts.append((self.num_bytes, size, dtype, tuple(shape)))
            self.num_bytes += max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT


class Buffer:
    """Reusable bytes. Views are kept, since making them costs more than copying a small tensor."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self._views: WeakKeyDictionary[Packet, list[Tensor]] = WeakKeyDictionary()

    def views(self, packet: Packet) -> list[Tensor]:
        if packet not in self._views:
            self._views[packet] = [
                self.data[start : start + size].view(dtype).view(shape)
                for start, size, dtype, shape in packet.parts
            ]
        return self._views[packet]

    def fits(self, packet: Packet) -> bool:
        return packet.num_bytes <= self.data.numel() <= 2 * packet.num_bytes


class Mailbox(Protocol):
    """Packets of one channel between two ranks arrive in the order of sending."""

    def send(self, peers: Sequence[int], channel: int, packet: Packet, tensors: Sequence[Tensor]) -> None:
        """Never waits for the peers. The tensors are copied, and cast to the packet's types."""

    def expect(
        self, peer: int, channel: int, packet: Packet
    ) -> Callable[[], AbstractContextManager[list[Tensor]]]:
        """Gives a function that waits for the packet, and lends its tensors for a `with` block."""

    def close(self) -> None: ...
