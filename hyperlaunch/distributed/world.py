"""The ranks of one run, and the host-side channel between them."""

import json
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hyperlaunch.distributed.device import claim
from hyperlaunch.distributed.transport.base import Transport
from hyperlaunch.distributed.transport.cpu import CpuTransport
from hyperlaunch.distributed.transport.mailbox_gloo import GlooMailbox
from hyperlaunch.distributed.transport.mailbox_shared import SharedMailbox
from hyperlaunch.distributed.transport.nccl import NcclTransport

# Ranks meet on the control group after compiling and saving, which may take any time.
# Telling a slow rank from a silent one is the launcher's job.
_PATIENCE = timedelta(hours=24)
_MOST_PADDED_BYTES = 2**20


class World:
    def __init__(self, device: torch.device, timeout_s: float, store: dist.Store | None = None) -> None:
        self.device = device
        self.timeout_s = timeout_s
        self._owns_default_group = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if self._owns_default_group:
            rank, size = int(os.environ.get("RANK", -1)), int(os.environ["WORLD_SIZE"])
            dist.init_process_group("gloo", timeout=_PATIENCE, store=store, rank=rank, world_size=size)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._control = dist.group.WORLD if self._owns_default_group else self.side_group()
        self._transport: Transport | None = None

    @classmethod
    def join(cls, device: str, timeout_s: float, store: dist.Store | None = None) -> "World":
        """Join the ranks that torchrun's environment describes. Without one, this is a world of one."""
        return cls(claim(device, int(os.environ.get("LOCAL_RANK", 0))), timeout_s, store)

    @property
    def transport(self) -> Transport:
        """What carries tensors. The first use is collective."""
        if self._transport is None:
            self._transport = self._open_transport()
        return self._transport

    def _open_transport(self) -> Transport:
        if self.device.type == "cuda":
            return NcclTransport(self.rank, self.device, "nccl", self.timeout_s)
        if self.local_size == self.size and hasattr(os, "memfd_create"):
            return CpuTransport(self.rank, SharedMailbox(self.rank, self.size, self.gather, self.timeout_s))
        return CpuTransport(self.rank, GlooMailbox(self.side_group(), self.timeout_s))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, sent as JSON. It never waits for a GPU."""
        return gather_json(value, self._control)

    def add_up(self, tensor: torch.Tensor) -> None:
        """Sum a CPU tensor over all ranks, in place. For rare use: this is the slow way."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._control)

    def least(self, number: int) -> int:
        """The least of all ranks' numbers. It never waits for a GPU."""
        numbers = torch.tensor(number)
        if self.size > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MIN, self._control)
        return int(numbers)

    def describe_rank(self) -> str:
        return f"rank {self.rank} ({socket.gethostname()})"

    def side_group(self) -> Any:
        """A new gloo group of all ranks, for use by one thread. Collective."""
        return dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()
        if self._owns_default_group and dist.is_initialized():
            dist.destroy_process_group()


def gather_json(value: Any, group: dist.ProcessGroup | None, only_on_first: bool = False) -> list[Any]:
    """The values of a gloo group of all ranks. With `only_on_first`, the others get an empty list.

    torch's own object collectives unpickle what they receive, which runs the sender's code.
    """
    text = json.dumps(value).encode()
    if group is None:
        return [json.loads(text)]
    longest = torch.tensor([len(text)])
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    if longest > _MOST_PADDED_BYTES and not only_on_first:
        return _in_turn(text, group)
    padded = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    receives = group.rank() == 0 or not only_on_first
    parts = [torch.empty_like(padded) for _ in range(group.size() if receives else 0)]
    if only_on_first:
        dist.gather(padded, parts or None, 0, group)
    else:
        dist.all_gather(parts, padded, group)
    return [json.loads(part.numpy().tobytes()) for part in parts]


def _in_turn(text: bytes, group: dist.ProcessGroup) -> list[Any]:
    """Padded to one length, the rollouts that one rank has would take their memory once for each rank."""
    values = []
    for rank, size in enumerate(gather_json(len(text), group)):
        received = bytearray(text if rank == group.rank() else size)
        dist.broadcast(torch.frombuffer(received, dtype=torch.uint8), rank, group)
        values.append(json.loads(received))
    return values
