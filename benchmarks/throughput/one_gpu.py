"""Rank 0 of llama8b on a fake group of 8 ranks, beside compiled FSDP2 on the same. It needs one 80 GB GPU.

    python -m benchmarks one_gpu [OVERRIDES]

The fake group sends nothing, so this measures compute, memory and host overhead, and not the network. Its
gathers copy the rank's own shard, which both contenders pay for and the plan leaves out. Its reductions give
garbage, so both zero their gradients before the update: a GPU runs at another speed on NaN or on zeros.
Two contenders do not fit at once, so they take turns in fresh processes. Both get hyperlaunch's allocator
settings.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.contenders import Contender, Train, lone_rank
from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.device import claim
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import model_of


class Figures(NamedTuple):
    seconds: list[float]
    allocated_bytes: int
    reserved_bytes: int
    context_bytes: int
    profile: str = ""


def measure(contender: Contender) -> Figures:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    device = claim("cuda", 0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad(set_to_none=False))
    train, seconds = contender.build(lone_rank(device, "fake", 8)), []
    for index in range(8):
        started = time.perf_counter()
        loss = train(index)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    if not loss.isfinite():
        print(f"The loss of {contender.name} is not finite, so its time may not be typical.")
    free, total = torch.cuda.mem_get_info()
    memory = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return Figures(seconds[3:], *memory, total - free - torch.cuda.memory_reserved(), longest_kernels(train))


def longest_kernels(train: Train) -> str:
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        train(8)
        torch.cuda.synchronize()
    return profiler.key_averages().table("self_device_time_total", row_limit=25, max_name_column_width=70)


def planned(keys: tuple[str, ...]) -> Figures:
    job = Job(compose(["hardware=h100", *keys]))
    plan = make_plan(job, model_of(job, weights=False), job.recipe.batch_shape(False), machine_for(job))
    rank, context_bytes = plan.ranks[0], int(plan.machine.hardware.context_gib * 2**30)
    return Figures([rank.clock.compute_s], rank.peak_bytes, rank.reserved_bytes, context_bytes)


def row(name: str, figures: Figures) -> str:
    times = [1e3 * seconds for seconds in figures.seconds]
    sizes = " | ".join(f"{size / 2**30:.2f}" for size in figures[1:4])
    return f"| {name} | {statistics.median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f}) | {sizes} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="such as model.num_layers=8 on a small card")
    overrides = parser.parse_args().overrides
    keys = ("+recipe=llama8b", "recompute.policy=selective", "fsdp.reshard_after_forward=true", *overrides)
    contenders = [
        Contender("hyperlaunch", "ours", keys, {"always_update": True}),
        Contender("FSDP2, compiled", "fsdp2", keys, {"compiled": True}),
    ]
    rows = [row("plan", planned(keys))]
    # All is printed at once, so that a run that is cut short has still said something.
    for turn, contender in enumerate(contenders * 2):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, contender).result()
        if turn < len(contenders):
            print(f"\nOne step of {contender.name}:\n{figures.profile}")
        rows.append(row(contender.name, figures))
        print("\n| | step, ms | allocated, GiB | reserved, GiB | outside the allocator, GiB |")
        print("|---|---|---|---|---|", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
