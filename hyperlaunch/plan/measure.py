"""Time this machine's matmuls, memory and links into a hardware file, on ranks that all work at once.

Only single ops and collectives are timed, never a training step, so a plan stays a prediction.
"""

import json
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import map_arg

from hyperlaunch.config.collectives import AllGather, ReduceScatter
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.hardware import Hardware, known_hardware
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.distributed.device import (
    available_memory_bytes,
    device_name,
    synchronize,
)
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.graph.ir.step import compute_dtype
from hyperlaunch.launch.machine import count_cores, count_gpus
from hyperlaunch.launch.start import launch
from hyperlaunch.machine.card import abilities

_FIGURES = "figures.json"


def measure_into(file: Path) -> None:
    size = count_gpus() or min(count_cores(), 2)
    with tempfile.TemporaryDirectory() as folder:
        keys = [f"launch.nproc_per_node={size}", "launch.max_restarts=0", f"train.global_batch_size={size}"]
        job = Job(compose(keys)).in_folder(folder)
        if status := launch(job, f"{__name__}:on_each_rank", own_folder=False):
            raise HyperlaunchError(f"Measuring ended with status {status}, and {file} was not written.")
        figures = json.loads((Path(folder) / _FIGURES).read_text())
    assumed = "network_gb_per_s is" if size > 1 else "The links and the latency are"
    heading = (
        f"# Measured by `hyperlaunch doctor --measure` on {size} x {figures['name']} ({platform.machine()}), "
        f"with torch {torch.__version__}.\n# {assumed} assumed, not measured: set your cluster's.\n"
    )
    try:
        file.write_text(heading + dump_yaml({**figures, "name": file.stem}), encoding="utf-8")
    except OSError as error:
        raise HyperlaunchError(f"Cannot write {file}: {error.strerror}. Name another file.") from None


def on_each_rank(job: Job, world: World, supervisor: Any) -> None:
    with supervisor.busy("measuring"):
        hardware = measure(world)
    if world.rank == 0:
        Path(job.recipe.run.dir, _FIGURES).write_text(json.dumps(plain(hardware)))


def measure(world: World) -> Hardware:
    device, name = world.device, device_name(world.device)
    on_gpu, listed, timer = device.type == "cuda", known_hardware(name), _Timer(world)
    op_s = timer.median(_small_ops(device)) / 3
    bandwidth = _bandwidth(timer)
    card = replace(listed or Hardware(), name=name, device=device.type, **abilities(device))
    usual = compute_dtype(PassConfig(), card)
    narrow = usual if on_gpu else torch.bfloat16
    fp32, bf16 = (_matmul_rate(timer, dtype, bandwidth) for dtype in (torch.float32, narrow))
    # MFU is reported against the data sheet's rate, where there is one.
    peak = 1e12 * listed.bf16_tflops if listed else bf16 if on_gpu else fp32
    share = bf16 / peak if listed else 1.0
    figures = {
        "memory_gib": available_memory_bytes(device, world.size) / 2**30,
        "bf16_tflops": bf16 / share / 1e12,
        "fp32_tflops": fp32 / share / 1e12,
        "matmul_share": share,
        "attention_share": _attention_rate(timer, usual) / peak,
        "op_us": 1e6 * op_s,
        "memory_gb_per_s": bandwidth / 1e9,
    }
    if world.size > 1:
        size = 2**28 if on_gpu else 2**22
        latency_s, large_s = _exchange_seconds(timer, 0), _exchange_seconds(timer, size)
        sent = size * (world.size - 1) / world.size
        figures |= {
            "latency_us": 1e6 * latency_s,
            "link_gb_per_s": sent / max(large_s - latency_s, large_s / 2) / 1e9,
            "link_share": 1.0,  # That rate is a collective's already.
        }
    rounded: dict[str, Any] = {key: float(f"{value:.4g}") for key, value in figures.items()}
    return replace(card, devices_per_node=world.size, **rounded)


class _Timer:
    def __init__(self, world: World) -> None:
        self.world, self.device = world, world.device

    def median(self, call: Callable[[], object], budget_s: float = 0.5, num_rounds: int = 7) -> float:
        """The seconds of one call on the slowest rank. All ranks make the same number of calls."""
        self._round(call, 2)
        count = max(int(budget_s / num_rounds / self._round(call, 2)), 1)
        return statistics.median(self._round(call, count) for _ in range(num_rounds))

    def _round(self, call: Callable[[], object], count: int) -> float:
        synchronize(self.device)
        started = time.perf_counter()
        for _ in range(count):
            call()
        synchronize(self.device)
        return max(self.world.gather(time.perf_counter() - started)) / count


def _small_ops(device: torch.device) -> Callable[[], object]:
    """Three ops without work, called as the executor calls them."""
    x, aten = torch.ones(8, 8, device=device), torch.ops.aten
    calls: Any = [
        (aten.mm.default, (x, x)),
        (aten.mul.Tensor, (x, 2.0)),
        (aten.sum.dim_IntList, (x, [0], True)),
    ]
    return lambda: [op(*map_arg(args, id), **map_arg({}, id)) for op, args in calls]


def _bandwidth(timer: _Timer) -> float:
    """Sums of tensors the size of activations, out of a pool too large to stay in the nearer caches."""
    count = 2**26 if timer.device.type == "cuda" else 2**18
    pool = cycle(
        [torch.ones(count, device=timer.device) for _ in range(4 if timer.device.type == "cuda" else 64)]
    )
    return 3 * 4 * count / timer.median(lambda: next(pool) + next(pool))


def _matmul_rate(timer: _Timer, dtype: torch.dtype, bandwidth: float) -> float:
    """A linear layer's three products, less a core's memory traffic, which a plan adds by itself."""
    on_gpu = timer.device.type == "cuda"
    rows, width = (8192, 4096) if on_gpu else (512, 512) if dtype == torch.float32 else (256, 256)
    x, weight = (torch.randn(count, width, dtype=dtype, device=timer.device) for count in (rows, width))
    seconds = timer.median(lambda: (x @ weight.T, x @ weight, x.T @ x), budget_s=1.0) / 3
    traffic_s = 0.0 if on_gpu else (2 * x.nbytes + weight.nbytes) / bandwidth
    return 2 * rows * width**2 / max(seconds - traffic_s, seconds / 2)


def _attention_rate(timer: _Timer, dtype: torch.dtype) -> float:
    shape = (1, 32, 8192, 128) if timer.device.type == "cuda" else (2, 4, 256, 64)
    inputs = [torch.randn(shape, dtype=dtype, device=timer.device, requires_grad=True) for _ in range(3)]

    def forward_and_backward() -> object:
        output = F.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], is_causal=True)
        return torch.autograd.grad(output, inputs, output.detach())

    # Seven products of which half is skipped, as `cost.flops` counts them.
    return 7 * inputs[0].numel() * shape[2] / timer.median(forward_and_backward)


def _exchange_seconds(timer: _Timer, size: int) -> float:
    """The mean of a gather and a reduction of `size` bytes, through the transport that training uses."""
    world, mesh = timer.world, Mesh(fsdp=timer.world.size)
    rows = max(size // 4 // world.size, 1)
    collectives = [AllGather(("fsdp",)), ReduceScatter(("fsdp",))]
    world.transport.connect(mesh, collectives, [])
    pools = [[torch.ones(n, device=world.device) for _ in range(4)] for n in (rows, rows * world.size)]
    pairs = [
        (world.transport.collective(mesh, collective, pool[:1], [False]), cycle(pool))
        for collective, pool in zip(collectives, pools, strict=True)
    ]
    return timer.median(lambda: [start([next(pool)])() for start, pool in pairs]) / 2
