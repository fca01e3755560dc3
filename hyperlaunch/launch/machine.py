"""What this machine has to give to its ranks."""

import ctypes
import math
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil

from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.server import ranks_beside_server
from hyperlaunch.launch.notices import say

SHARED_MEMORY = Path("/dev/shm")


def count_gpus() -> int:
    """The GPUs that torch can use. A machine with no driver answers without importing torch."""
    if not has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_gpu_driver() -> bool:
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        return True
    return os.path.exists("/dev/kfd")  # ROCm, which torch also calls cuda.


def choose_ranks(launch: LaunchConfig, layout: PassConfig) -> tuple[str, int]:
    """The kind of device, and the number of ranks on this node."""
    num_gpus = 0 if launch.device == "cpu" else count_gpus()
    if launch.device == "cuda" and not num_gpus:
        raise InputError(
            "launch.device=cuda, but torch sees no GPU. `hyperlaunch doctor` says why; "
            "launch.device=cpu trains without one."
        )
    if not num_gpus:
        if launch.device == "auto" and has_gpu_driver():
            _warn_of_unused_driver()
        needed = layout.min_world_size
        return "cpu", launch.nproc_per_node or needed // math.gcd(needed, launch.node_counts[-1])
    if (launch.nproc_per_node or 0) > num_gpus:
        raise InputError(
            f"launch.nproc_per_node={launch.nproc_per_node} needs a GPU for each rank, and torch sees "
            f"{num_gpus}. Use launch.nproc_per_node={num_gpus}, or launch.device=cpu."
        )
    return "cuda", launch.nproc_per_node or num_gpus


def ranks_elsewhere(run: Run) -> tuple[str, int]:
    """The same for a cluster's nodes, which cannot be seen from here. `launch.device=auto` asks for GPUs."""
    launch, hardware = run.launch, run.hardware
    device = launch.device if launch.device != "auto" else hardware.device if hardware else "cuda"
    if device == "cpu":
        return choose_ranks(replace(launch, device="cpu"), run.pass_config)
    num_gpus = hardware.devices_per_node if hardware else 8
    return device, launch.nproc_per_node or ranks_beside_server(run, num_gpus)


@cache
def _warn_of_unused_driver() -> None:
    say(f"Using the CPU: {why_no_gpu()}. launch.device=cpu accepts that, and launch.device=cuda refuses it.")


def why_no_gpu() -> str:
    """For a machine that has a driver."""
    import torch

    if not torch.backends.cuda.is_built():
        why = "this torch is a CPU build. Install a CUDA build"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        why = f"torch sees no GPU with CUDA_VISIBLE_DEVICES={visible}"
    else:
        why = f"torch sees no GPU. Check with nvidia-smi that the driver supports CUDA {torch.version.cuda}"
    return f"there is a GPU driver, but {why}"


def count_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Physical cores, less what the affinity mask and a container's quota withhold."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # No quota reads "max".
        quota, period = map(int, quota_file.read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


def shared_memory_warning() -> str | None:
    if not SHARED_MEMORY.is_dir() or (free := shutil.disk_usage(SHARED_MEMORY).free) >= 256 << 20:
        return None
    return (
        f"{SHARED_MEMORY} has only {free >> 20} MiB free, and the ranks of a node talk through it. "
        "In a container, set --shm-size=8g or --ipc=host."
    )
