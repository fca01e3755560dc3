"""`hyperlaunch doctor`: can this machine train, and if not, what is missing?"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from rich.console import Console
from rich.text import Text

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch import machine, network
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.launch.start import launch
from hyperlaunch.version import __version__

if TYPE_CHECKING:
    from hyperlaunch.distributed.world import World

Finding = tuple[str, str]
"""ok, note or problem, and a sentence."""

_STYLES = {"ok": "green", "note": "yellow", "problem": "bold red"}
_PROBE = "#include <Python.h>\n{more}\nint probe(void) {{ return 0; }}\n"


def doctor(console: Console) -> int:
    """Print one line for each check. Returns 1 if one of them stands in the way of training."""
    checks: dict[str, Callable[[], Finding]] = {
        "versions": check_versions,
        "devices": check_devices,
        "compiler": check_compiler,
        "recurrence": check_recurrent_kernels,
        "shared memory": check_shared_memory,
        "network": check_network,
        "ranks": check_ranks,
    }
    levels = []
    for name, check in checks.items():
        level, sentence = check()
        console.print(Text.assemble((f"{level:8}", _STYLES[level]), f"{name:15}", sentence), soft_wrap=True)
        levels.append(level)
    return int("problem" in levels)


def check_versions() -> Finding:
    import torch

    return "ok", f"hyperlaunch {__version__}, torch {torch.__version__}, Python {sys.version.split()[0]}"


def check_devices() -> Finding:
    import torch

    from hyperlaunch.machine.card import why_no_kernels

    host = f"{machine.count_cores()} cores and {psutil.virtual_memory().total / 2**30:.0f} GiB"
    if count := machine.count_gpus():
        if reason := next(filter(None, map(why_no_kernels, range(count))), None):
            return "problem", reason
        gpus = map(torch.cuda.get_device_properties, range(count))
        names = sorted({f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus})
        return "ok", f"{count} x {' or '.join(names)}, beside {host}"
    if not machine.has_gpu_driver():
        return "ok", f"{host}. No GPU driver is installed, so runs use the CPU."
    return "note", f"{host}. Runs use the CPU: {machine.why_no_gpu()}."


def check_compiler() -> Finding:
    """Build a small library the way Inductor does on CPUs, and Triton on GPUs."""
    if machine.count_gpus():
        compiler, source, more, flags = os.environ.get("CC") or "gcc", "probe.c", "", []
    else:
        compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
        source, more, flags = "probe.cpp", "#include <omp.h>", ["-std=c++17", "-fopenmp"]
    way_out = "or train with inductor.mode=none."
    if not (program := shutil.which(compiler)):
        return "problem", f"{compiler} is not a program on the PATH. Install it, {way_out}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, source).write_text(_PROBE.format(more=more))
        headers = f"-I{sysconfig.get_path('include')}"
        command = [program, source, "-shared", "-fPIC", headers, *flags, "-o", "probe.so"]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if built.returncode:
        reason = next((line for line in built.stderr.splitlines() if "error" in line), built.stderr.strip())
        return "problem", f"{program} cannot build a Python extension ({reason}). Mend that, {way_out}"
    return "ok", f"{program} builds a Python extension"


def check_recurrent_kernels() -> Finding:
    """Only hybrid models, such as Qwen3.5, have such layers."""
    import torch

    from hyperlaunch.machine.card import why_no_fla

    chunked = "Recurrent layers run in chunks, on torch's own ops."
    if not machine.count_gpus():
        return "ok", chunked
    if reason := why_no_fla(torch.device("cuda", 0)):
        return "note", f"{chunked} They cannot use the faster flash-linear-attention. {reason}"
    return "ok", "Recurrent layers run on the kernels of flash-linear-attention."


def check_shared_memory() -> Finding:
    if warning := machine.shared_memory_warning():
        return "problem" if machine.count_gpus() > 1 else "note", warning
    if not machine.SHARED_MEMORY.is_dir():
        return "note", f"There is no {machine.SHARED_MEMORY}, which NCCL needs."
    return (
        "ok",
        f"{shutil.disk_usage(machine.SHARED_MEMORY).free / 2**30:.1f} GiB free in {machine.SHARED_MEMORY}",
    )


def check_network() -> Finding:
    """Looks at this machine's own interfaces, and contacts no other."""
    found = network.interfaces()
    try:
        with network.listen(network.LOOPBACK) as server:
            socket.create_connection(server.getsockname(), 5).close()
    except OSError as error:
        return "problem", f"Loopback does not work ({error}). Bring it up: ip link set lo up."
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        for name in filter(None, os.environ.get(variable, "").lstrip("=").split(",")):
            if os.environ[variable][0] != "^" and not any(own.startswith(name) for own in found.values()):
                return "problem", f"{variable} names {name}, which is no interface here. Unset it."
    outward = [
        f"{ip} ({name})" for ip, name in found.items() if not (network.is_loopback(ip) or ip[:4] == "fe80")
    ]
    if not outward:
        return "note", "Only loopback is up, which is enough for one node."
    return "ok", f"Other nodes could reach this one at {', '.join(outward)}"


def check_ranks() -> Finding:
    """Start real ranks: one on every GPU, or two on the CPU."""
    num_gpus = machine.count_gpus()
    size, backend = (num_gpus, "NCCL") if num_gpus else (2, "gloo")
    keys = {"nproc_per_node": size, "max_restarts": 0, "timeout_s": 60}
    batch = [f"train.global_batch_size={size}", "train.micro_batch_size=1"]
    run = compose([*batch, *(f"launch.{name}={value}" for name, value in keys.items())])
    status = launch(Job(run), f"{__name__}:add_up", own_folder=False)
    if status > 128:
        raise KeyboardInterrupt
    if status:
        return "problem", f"{size} ranks could not add up a tensor over {backend}. The reason stands above."
    return "ok", f"{size} ranks started and added up a tensor over {backend}"


def add_up(job: Job, world: "World", supervisor: Supervisor) -> None:
    import torch
    import torch.distributed as dist

    values = torch.full((1 << 20,), world.rank + 1.0, device=world.device)
    if world.size > 1:
        group: Any = dist.new_group(backend="nccl" if values.is_cuda else "gloo")
        dist.all_reduce(values, group=group)
    if not (values == world.size * (world.size + 1) // 2).all():
        raise HyperlaunchError(f"The sum over the ranks came out wrong on {world.device}.")
