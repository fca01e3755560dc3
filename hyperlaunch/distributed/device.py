"""What the runtime does differently on CPUs and GPUs."""

import ctypes
import hashlib
import os
import platform
import resource
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from hyperlaunch.distributed import cuda_settings
from hyperlaunch.errors import InputError
from hyperlaunch.machine.cache import hold
from hyperlaunch.machine.card import why_no_kernels
from hyperlaunch.machine.folders import cache_folder

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def claim(kind: str, local_rank: int) -> torch.device:
    """This rank's device, set up for training."""
    if kind == "cuda":
        cuda_settings.apply_defaults()
        if reason := why_no_kernels(local_rank):
            raise InputError(reason)
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    folder = cache_folder("inductor") / hashlib.sha256(torch.__version__.encode()).hexdigest()[:16]
    hold(folder)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))  # Else it lies in /tmp.
    keep_freed_memory()
    return torch.device("cpu")


def keep_freed_memory() -> None:
    """Stop glibc from returning tensors to the kernel, which would fault them in again on every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for setting, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_TOP_PAD, 2**24)):
            libc.mallopt(setting, value)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy host data to the device without waiting for the work queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    if device.type == "cuda":
        return torch.nn.utils.get_total_norm(tensors).square()
    # On CPUs a dot product is faster than a norm, and loses less over millions of elements.
    flat = [tensor.view(-1) for tensor in tensors]
    return torch.stack([torch.dot(row, row) for row in flat]).sum()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def peak_memory_bytes(device: torch.device) -> int:
    """The most tensor memory so far on a GPU; the most resident memory of this process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def available_memory_bytes(device: torch.device, local_size: int) -> int:
    """What one rank may use. Ranks on CPUs share the machine's memory, or their container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    available = psutil.virtual_memory().available
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.exists() and (limit := file.read_text().strip()).isdigit():
            available = min(available, int(limit))
    return available // local_size
