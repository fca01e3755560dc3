"""What the 8B's step asks of a GPU, beside compiled FSDP2: its kernels, matmuls and memory.

    .venv-cuda-2.14.1/bin/python -m benchmarks.stand_in [rivals] [passes]

It runs rank 0 of 8 on the stand-in of `make gpu-rehearsal`, whose kernels do nothing. So it counts launches
and bytes, and tells nothing of their time. It prints Markdown, and exits with 1 on a missed target.
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.gpu.running import python
from tests.gpu.trace import Trace

RECIPE = ("+recipe=llama8b", "recompute.policy=selective", "fsdp.reshard_after_forward=true")
MOST = (0.7, 0.65, 1.0)  # of compiled FSDP2's other kernels, matmuls and allocated memory
NUM_STEPS = 3


class Counts(NamedTuple):
    num_kernels: int
    num_matmuls: int
    allocated_gib: float
    reserved_gib: float


def count(name: str, kind: str, *keys: str) -> Counts:
    with tempfile.TemporaryDirectory() as folder:
        script = str(Path(__file__).with_name("stand_in_rank.py"))
        path = os.pathsep.join(filter(None, [".", os.environ.get("PYTHONPATH")]))
        python(
            script, kind, NUM_STEPS, *keys, variables={"RANK": "0", "PYTHONPATH": path}, trace=Path(folder)
        )
        trace = Trace(Path(folder) / "rank0.tsv")
    kernels, matmuls = (trace.all(what, trace.steps[-1]) for what in ("kernel", "matmul"))
    counts = Counts(len(kernels), len(matmuls), *(size / 2**30 for size in trace.memory[:2]))
    print("| {} | {:,} | {:,} | {:.1f} | {:.1f} |".format(name, *counts), flush=True)
    for kernel, number in Counter(kernel for _, kernel in kernels).most_common(12):
        print(f"{number:6} {kernel[:160]}", file=sys.stderr)
    return counts


def rivals() -> bool:
    theirs, ours = count("FSDP2, compiled", "fsdp2", *RECIPE), count("hyperlaunch", "ours", *RECIPE)
    ratios = [x / y for x, y in zip(ours, theirs, strict=True)]
    print(f"| hyperlaunch over FSDP2 | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")
    return all(ratio <= most for ratio, most in zip(ratios, MOST, strict=False))


def passes() -> bool:
    """With 8 layers, 2 micro-batches, one reduction and no recomputation."""
    keys = "+recipe=llama8b model.num_layers=8 train.global_batch_size=16"
    keys += " recompute.policy=none fsdp.reshard_after_forward=true fsdp.reduce_once=true"
    count("all passes", "ours", *keys.split())
    for name in (
        "fuse_projections",
        "widen_products",
        "canonicalize",
        "fuse_accumulation",
        "cheap_recompute",
    ):
        count(f"without `{name}`", "ours", *keys.split(), f"passes.disable=[{name}]")
    return True


if __name__ == "__main__":
    sections = {section.__name__: section for section in (rivals, passes)}
    if unknown := set(sys.argv[1:]) - sections.keys():
        sys.exit(f"{unknown.pop()} is none of {', '.join(sections)}.")
    print("| | other kernels | matmuls | allocated GiB | reserved GiB |\n|---|---|---|---|---|")
    met = [sections[name]() for name in sys.argv[1:] or sections]
    sys.exit(int(not all(met)))
