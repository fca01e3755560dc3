"""A step's time on an H100 by roofline, from the FLOPs and bytes of its kernels, beside the rivals'.

    .venv-cuda-2.14.1/bin/python -m benchmarks roofline [SECTION...]

It runs the first rank on the stand-in GPU. A kernel takes the longer of its arithmetic and its traffic, at
the assumed rates below. Communication counts as hidden, and the host as never late. `hybrid` needs
`peft` in that environment. It prints Markdown, and exits with 1 on a missed target.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.throughput.trees import MODEL, TEMPLATE, write_chats
from tests.gpu.running import python

# An H100's peak is 989 TFLOP/s. FlashAttention 2 reaches 0.35 of it (arXiv:2407.08608).
FLOPS_PER_S = {"matmul": 680e12, "cudnn": 550e12, "flash": 346e12, "flex": 346e12}
BYTES_PER_S, LAUNCH_S = 2.8e12, 2e-6
PEAK_FLOPS_PER_S = 989e12
LEAST_DENSE_GAIN, LEAST_GAIN_OF_TREES, LEAST_MFU_OF_GRPO = 1.06, 2, 0.35

DENSE = "+recipe=llama8b fsdp.reshard_after_forward=true recompute.policy=selective"
MIXTURE = "+recipe=qwen3_30b_a3b fsdp.reshard_after_forward=true recompute.policy=none"
HYBRID = "model=qwen3_5_4b model.args.num_hidden_layers=8 lora.rank=16 train.seq_len=8192"
HYBRID += " train.global_batch_size=1 train.micro_batch_size=1"
JOBS = {
    "dense": (8, DENSE, "fsdp2"),
    "packed": (8, f"packed {DENSE}", "fsdp2"),
    "int8": (8, f"{DENSE} optimizer.state_dtype=int8", "fsdp2"),
    "mixture": (16, MIXTURE, "transformers"),
    "hybrid": (1, f"packed {HYBRID} recompute.policy=none", "peft"),
}
TRAINERS = {
    "ours": "hyperlaunch",
    "fsdp2": "FSDP2, compiled",
    "transformers": "`transformers`, compiled",
    "peft": "`transformers` with PEFT, compiled",
}


def step_seconds(label: str, kind: str, num_ranks: int, keys: str) -> float:
    """With data, of all of that."""
    seconds, step = timed_step(label, kind, num_ranks, keys)
    return seconds * (step["num_sequences"] or 1)


def timed_step(label: str, kind: str, num_ranks: int, keys: str) -> tuple[float, dict]:
    """It prints a row, and on stderr the other kernels that take longest."""
    with tempfile.TemporaryDirectory() as folder:
        file, command = Path(folder, "step.json"), ("-m", "benchmarks.harness.roofline_rank")
        python(*command, file, kind, num_ranks, *keys.split(), variables={"RANK": "0"}, mib=2**18)
        step = json.loads(file.read_text())
    seconds, others, exchanged = Counter(), Counter(), 0
    for what, name, flops, num_bytes in step["launches"]:
        if what == "collective":
            exchanged += num_bytes / step["num_steps"]
            continue
        taken = max(flops and flops / FLOPS_PER_S[what], num_bytes / BYTES_PER_S) + LAUNCH_S
        taken /= step["num_steps"]
        seconds[what] += taken
        others[name] += taken * (what == "other")
    mixing = seconds["cudnn"] + seconds["flash"] + seconds["flex"] + seconds["scan"]
    parts = seconds["matmul"], mixing, seconds["other"], seconds.total()
    sizes = f"{step['peak_bytes'] / 2**30:.1f} | {exchanged / 2**30:.0f}"
    if num_sequences := step["num_sequences"]:
        label += f", in {num_sequences} sequences"
    print(f"| {label} | {' | '.join(f'{1e3 * part:.0f}' for part in parts)} | {sizes} |", flush=True)
    for name, taken in others.most_common(14):
        print(f"{1e3 * taken:8.1f} ms {name[:150]}", file=sys.stderr)
    return seconds.total(), step


def race(job: str) -> bool:
    num_ranks, keys, rival = JOBS[job]
    theirs, ours = (step_seconds(f"{job}: {TRAINERS[x]}", x, num_ranks, keys) for x in (rival, "ours"))
    print(f"| {job}: speed over the rival's | | | | **{theirs / ours:.2f}** | | |")
    return job != "dense" or theirs / ours >= LEAST_DENSE_GAIN


def trees() -> bool:
    """An epoch of 200 ten-turn chats with reasoning, whose trees have about 2,000 to 8,000 tokens."""
    with tempfile.TemporaryDirectory() as folder:
        write_chats(Path(folder, "chats.jsonl"), 200, seed=0, scales=(1.5, 6.5))
        Path(folder, "chat.jinja").write_text(TEMPLATE)
        keys = f"{DENSE} data.path={folder}/chats.jsonl data.chat_template={folder}/chat.jinja"
        keys += f" data.tokenizer={MODEL} data.share_prefixes="
        apart = step_seconds("trees: a sample for each turn", "data", 8, keys + "false")
        together = step_seconds("trees: a tree for each chat", "data", 8, keys + "null")
    print(f"| trees: an epoch's speed over that of samples | | | | **{apart / together:.2f}** | | |")
    return apart / together >= LEAST_GAIN_OF_TREES


def grpo() -> bool:
    """The recipe's update on 8 H100s, without sampling. The first rank has the longest rows."""
    keys = "+recipe=qwen3_4b_grpo model=qwen3_4b model.pretrained=null hardware=h100"
    seconds, step = timed_step("grpo: an update on 256 answers", "answers", 8, keys)
    mfu = step["model_flops"] / (8 * PEAK_FLOPS_PER_S * seconds)
    print(f"| grpo: MFU | | | | **{mfu:.1%}** | | |")
    return mfu >= LEAST_MFU_OF_GRPO


def passes() -> bool:
    """With 8 layers, 2 micro-batches, one reduction and no recomputation."""
    keys = (
        f"{DENSE} model.num_layers=8 train.global_batch_size=16 recompute.policy=none fsdp.reduce_once=true"
    )
    step_seconds("all passes", "ours", 8, keys)
    for name in (
        "fuse_projections",
        "widen_products",
        "canonicalize",
        "fuse_accumulation",
        "cheap_recompute",
    ):
        step_seconds(f"without `{name}`", "ours", 8, f"{keys} passes.disable=[{name}]")
    return True


def main() -> int:
    sections = {job: partial(race, job) for job in JOBS} | {"trees": trees, "grpo": grpo, "passes": passes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    names = parser.parse_args().sections or list(sections)
    if unknown := set(names) - sections.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(sections)}")
    times = "matmuls, ms | attention and scans, ms | all else, ms | step, ms"
    print(f"| | {times} | allocated, GiB | exchanged, GiB |")
    print("|---|---|---|---|---|---|---|")
    met = [sections[name]() for name in names]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
