"""`plan` beside published runs on GPUs. Some fit its two shares, and the others check them.

    python -m benchmarks published

Each run is planned as its trainer's program, without the passes that the trainer lacks. It prints Markdown:
the shares that fit best, and each estimate under the shares of `configs/hardware`. It exits with 1 if a run
that was left out of the fit is more than 20% off.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from unittest import mock

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.graph.capture.forward import capture
from hyperlaunch.graph.ir.garbage_collection import without_collection
from hyperlaunch.graph.ir.program import turns
from hyperlaunch.optim.footprint import footprint
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.plan.estimate import target_of
from hyperlaunch.plan.kernels import Kernels
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.plan.timing import time_step
from hyperlaunch.tasks.build import model_of

LLAMA2 = "model.vocab_size=32000 train.seq_len=4096"
MODELS = {
    "Llama 3 8B": "model=llama8b train.seq_len=8192",
    "Llama 3 70B": "model=llama70b train.seq_len=8192",
    "Llama 2 7B": f"model=llama8b model.num_kv_heads=32 model.ffn_dim=11008 {LLAMA2}",
    "Llama 2 13B": "model=llama8b model.dim=5120 model.num_layers=40 model.num_heads=40 "
    f"model.num_kv_heads=40 model.ffn_dim=13824 {LLAMA2}",
    "Llama 2 34B": f"model=llama70b model.num_layers=48 model.ffn_dim=22016 {LLAMA2}",
    "Llama 2 70B": f"model=llama70b {LLAMA2}",
}
GRAND_TETON = "hardware.memory_gb_per_s=2400"  # Meta's H100s have HBM2e, and are held to 500 W.
FMS = "inductor.mode=none fsdp.reduce_dtype=bf16"
SOURCES = {
    "A": f"hardware=h100 {GRAND_TETON}",  # torchtitan, docs/performance.md of December 2024
    "B": f"hardware=h100 {GRAND_TETON}",  # torchtitan, benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md
    "C": "hardware=h100",  # torchao, the bf16 baseline in torchao/float8/README.md
    "D": "hardware=a100 inductor.mode=none",  # torchtitan, docs/performance.md before that
    "E": f"hardware=a100 hardware.network_gb_per_s=6.25 {FMS}",  # fms-fsdp's README: 400 Gb/s for a node
    "F": f"hardware=h100 hardware.network_gb_per_s=12.5 {FMS}",  # the same: 800 Gb/s
}
MOST_ERROR = 0.2


class Published(NamedTuple):
    source: str
    model: str
    num_gpus: int
    micro_batch_size: int
    policy: str
    keys: str
    tokens_per_s: float  # for each GPU


FITTED = [
    Published("A", "Llama 3 8B", 8, 2, "selective", "", 6667),
    Published("B", "Llama 3 8B", 64, 12, "selective", "tp.size=8", 4378),
    Published("F", "Llama 2 7B", 96, 2, "none", "fsdp.replicas=12", 7500),
    Published("F", "Llama 2 34B", 96, 2, "full", "", 1550),
    Published("D", "Llama 3 8B", 64, 1, "selective", "", 2973),
    Published("D", "Llama 2 13B", 64, 2, "none", "", 2162),
    Published("E", "Llama 2 34B", 128, 2, "full", "", 700),
]
LEFT_OUT = [
    Published("A", "Llama 3 8B", 128, 2, "selective", "", 6514),
    Published("A", "Llama 3 8B", 8, 2, "selective", "inductor.mode=none", 5762),
    Published("B", "Llama 3 8B", 64, 12, "selective", "tp.size=8 tp.rings=true", 4809),
    Published("B", "Llama 3 70B", 256, 16, "full", "tp.size=8", 597),
    Published("C", "Llama 3 8B", 8, 1, "selective", "", 6150),
    Published("F", "Llama 2 70B", 96, 2, "full", "", 800),
    Published("D", "Llama 3 70B", 64, 1, "full", "", 331),
    Published("E", "Llama 2 7B", 128, 2, "none", "fsdp.replicas=16", 3700),
]


@cache
@without_collection()
def estimator(row: Published) -> Callable[..., float]:
    """From changes of the hardware's keys to the estimated tokens/s over the published ones."""
    keys = (
        f"{MODELS[row.model]} {SOURCES[row.source]} tp.rings=false {row.keys} recompute.policy={row.policy}"
    )
    keys += " fsdp.reshard_after_forward=true overlap.prefetch_mb=8192"
    keys += " passes.disable=[chunk_loss,fuse_projections,widen_products]"
    num_data_ranks = row.num_gpus // (8 if "tp.size" in row.keys else 1)
    keys += f" launch.nnodes={row.num_gpus // 8} train.micro_batch_size={row.micro_batch_size}"
    keys += f" train.global_batch_size={num_data_ranks * row.micro_batch_size}"
    run = compose(list({key.partition("=")[0]: key for key in keys.split()}.values()))
    job, batch = Job(run), run.batch_shape(False)
    model, target = model_of(job, weights=False), target_of(job, batch, machine_for(job))
    step = capture(model.module, target)
    # None of these trainers moves its matmuls in between the start and the end of a collective along tp.
    with mock.patch("hyperlaunch.passes.rank.overlap.fill_waits"):
        PassPipeline.from_config(target.config, model.parallel_plan).run(step)
    program, update = list(turns(step, 0)), footprint(step, 0, job.optimizer)

    def ratio(**changes: float) -> float:
        step.target = replace(target, hardware=replace(target.hardware, **changes))
        (clock,) = time_step(step, [program], Kernels(step.target), [update], 1.0)
        return batch.global_batch_size * batch.seq_len / row.num_gpus / clock.now / row.tokens_per_s

    return ratio


def card_of(row: Published) -> str:
    return SOURCES[row.source].split()[0].partition("=")[2]


def fit(rows: list[Published]) -> dict[str, float]:
    """The least squares of the logarithms, by turns along each share, in steps of 0.02."""

    @cache
    def error(point: tuple[int, int]) -> float:
        shares = {"sustained_share": point[0] / 100, "link_share": point[1] / 100}
        return sum(math.log(estimator(row)(**shares)) ** 2 for row in rows)

    best = (76, 76)
    for stride in (8, 2):
        while True:
            near = [
                (best[0] + stride * i, best[1] + stride * j)
                for i, j in ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
            ]
            before, best = best, min((x for x in near if 0 < min(x) <= max(x) <= 100), key=error)
            if best == before:
                break
    return {"sustained_share": best[0] / 100, "link_share": best[1] / 100}


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    for card, rows in itertools.groupby(FITTED, card_of):
        print(f"The best fit for {card} is {fit(list(rows))}.", flush=True)
    print("\n| source | GPUs | model | micro-batch | recomputation | keys | tokens/s | plan | fitted |")
    print("|---" * 9 + "|")
    for row in FITTED + LEFT_OUT:
        cells = (
            row.source,
            f"{row.num_gpus} {card_of(row).upper()}",
            row.model,
            row.micro_batch_size,
            row.policy,
        )
        cells += row.keys and f"`{row.keys}`", f"{row.tokens_per_s:,}", f"{estimator(row)() - 1:+.0%}"
        print(f"| {' | '.join(map(str, cells))} | {'yes' if row in FITTED else 'no'} |", flush=True)
    return int(any(abs(estimator(row)() - 1) > MOST_ERROR for row in LEFT_OUT))


if __name__ == "__main__":
    sys.exit(main())
