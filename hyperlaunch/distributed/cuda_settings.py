"""Defaults for the allocator, NCCL and Triton on a GPU. Whatever the user's environment sets wins."""

import ctypes
import os

import torch

from hyperlaunch.compat import set_allocator_settings
from hyperlaunch.machine.folders import local_cache_folder

_NCCL_DEFAULTS = {
    # Else NCCL connects anew for each algorithm, in the middle of a step, and blocks the host until it has.
    "NCCL_RUNTIME_CONNECT": "0",
    # Under a CUDA graph NCCL would register the buffers, which fails on expandable segments.
    "NCCL_GRAPH_REGISTER": "0",
}
_FIRST_CUDA_THAT_OVERLAPS_IN_ORDER = (12, 3)


def apply_defaults() -> None:
    """Call this before the first communicator and the first compile."""
    # Ranks write the same entries at the same time, and on NFS one then reads a file that another has
    # replaced.
    for variable, name in (("TORCHINDUCTOR_CACHE_DIR", "inductor"), ("TRITON_CACHE_DIR", "triton")):
        if variable not in os.environ:
            os.environ[variable] = str(local_cache_folder(name))
    torch.backends.cudnn.allow_tf32 = False  # fp32 convolutions would keep only 10 bits
    if torch.version.cuda is None:  # ROCm
        return
    _use_expandable_segments()
    for variable, value in _NCCL_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    # Several communicators are at work at once, which NCCL allows if their kernels start in the host's order.
    # An older CUDA would make each wait for the end of the one before, and none would overlap another.
    if _cuda_version() >= _FIRST_CUDA_THAT_OVERLAPS_IN_ORDER:
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def _use_expandable_segments() -> None:
    """Freed memory then serves tensors of any size, so the allocator reserves far less beyond them."""
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" not in given and "backend" not in given:
        set_allocator_settings(f"{given},expandable_segments:True".lstrip(","))


def _cuda_version() -> tuple[int, ...]:
    """The older of the driver's and that of torch's build."""
    number = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    driver = (number.value // 1000, number.value % 1000 // 10)
    return min(driver, tuple(map(int, str(torch.version.cuda).split("."))))
