"""Copies between a device and the host's pinned memory, beside the compute.

Each direction has a stream. A copy starts once the compute that was queued before it has ended. Its wait
makes the compute stream wait, never the host, and holds its tensors until then. CPUs make plain copies.
"""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.distributed.transport.base import Wait
from hyperlaunch.errors import HyperlaunchError


def pinned_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned if `device` is a GPU. torch's own pinned tensors round their size up to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    data = torch.frombuffer(pages, dtype=torch.uint8)
    if device.type == "cuda":
        runtime: Any = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(data.data_ptr(), len(data), 0)):
            raise HyperlaunchError(
                f"The host cannot pin {size / 2**20:,.0f} MiB more for the keys of offload. Offload less, or "
                "free some of its memory."
            )
        weakref.finalize(data.untyped_storage(), _unpin, data.data_ptr(), pages).atexit = False
    return data[:size].view(dtype).view(tuple(shape))


def _unpin(address: int, _pages: mmap.mmap) -> None:
    runtime: Any = torch.cuda.cudart()
    runtime.cudaHostUnregister(address)


class HostLink:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = {is_up: torch.cuda.Stream(device) for is_up in (False, True) if device.type == "cuda"}
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # pinned buffers, by their bytes

    def to_device(self, tensors: Sequence[Tensor]) -> Wait:
        if not self._streams:
            return lambda: [x.detach().clone() for x in tensors]
        return self._copy([torch.empty_like(x, device=self._device) for x in tensors], tensors, is_up=True)

    def to_host(self, tensors: Sequence[Tensor], into: Sequence[Tensor] | None = None) -> Wait:
        """Without `into`, the results lie in buffers that are used again once nothing refers to them."""
        return self._copy(list(map(self._borrowed, tensors)) if into is None else into, tensors, is_up=False)

    def _copy(self, results: Sequence[Tensor], tensors: Sequence[Tensor], is_up: bool) -> Wait:
        stream, held, done = self._streams.get(is_up), list(tensors), None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream) if stream else nullcontext():
            for result, x in zip(results, tensors, strict=True):
                result.detach().copy_(x.detach(), non_blocking=True)
            done = stream and stream.record_event()

        def wait() -> Sequence[Tensor]:
            if done:
                torch.cuda.current_stream(self._device).wait_event(done)
            held.clear()
            return results

        return wait

    def _borrowed(self, like: Tensor) -> Tensor:
        """It has the strides of `like`, which compiled code expects back."""
        free = self._free[like.nbytes]
        buffer = free.pop() if free else pinned_zeros([like.nbytes], torch.uint8, self._device)
        view = buffer.view(like.dtype).as_strided(like.shape, torch.empty_like(like, device="meta").stride())
        weakref.finalize(view, free.append, buffer)
        return view
