"""What fewer bits and Muon do to the loss.

    python -m benchmarks rounding [tuning] [muon] [float8] [--folder runs/rounding]

Runs that the folder holds already are read, or resumed. It prints Markdown, and exits with 1 on a missed
target. No figure is a time, so sections may run side by side.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

RATES = {"adamw": (5e-4, 1e-3, 2e-3, 4e-3), "muon": (2e-3, 4e-3, 8e-3)}
NF4 = "model.quantize=nf4"
WINDOW = 10  # steps, over which a training loss is averaged
COMPILED = "inductor.mode=regional"


def losses_of(folder: Path, keys: str, file: str = "metrics", field: str = "loss") -> list[float]:
    command = [sys.executable, "-m", "hyperlaunch", *keys.split(), f"run.dir={folder}"]
    subprocess.run([*command, "launch.nproc_per_node=1"], check=True, stdout=sys.stderr)
    return [json.loads(line)[field] for line in (folder / f"{file}.jsonl").read_text().splitlines()]


def smoothed(losses: list[float]) -> list[float]:
    return [statistics.mean(losses[stop - WINDOW : stop]) for stop in range(WINDOW, len(losses) + 1)]


def tuning(folder: Path) -> bool:
    from benchmarks.harness import peft_qlora  # Only this section needs PEFT.

    texts = folder / "topics.jsonl"
    texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in sorted(set(topics.values()))))
    common = f"model.pretrained=HuggingFaceTB/SmolLM2-135M data.path={texts} data.eval_fraction=0.2"
    common += " train.steps=100 train.seq_len=64 train.global_batch_size=1 lr_schedule.kind=cosine"
    common += " lr_schedule.warmup_steps=5 eval.every=50 eval.max_samples=32"
    pairs = {
        "lora": ("lora.rank=16 optimizer.lr=2e-4", NF4),
        "whole": ("optimizer.lr=3e-5", "optimizer.state_dtype=int8"),
    }
    print("| run | held-out loss | with | held-out loss | change |\n|---|---|---|---|---|")
    changes = []
    for name, (keys, saving) in pairs.items():
        plain, rounded = (
            losses_of(folder / f"{name}{index}", f"{common} {keys} {more}", "eval", "eval_loss")[-1]
            for index, more in enumerate(("", saving))
        )
        others = {f"`{keys}`": plain}
        if saving == NF4:
            others["the same in PEFT, with bitsandbytes' NF4"] = peft_qlora.held_out_loss(f"{common} {keys}")
        for title, loss in others.items():
            print(
                f"| {title} | {loss:.4f} | `{saving}` | {rounded:.4f} | {rounded / loss - 1:+.2%} |",
                flush=True,
            )
        changes.append(min(abs(rounded / loss - 1) for loss in others.values()))
    return max(changes) <= 0.03


def muon(folder: Path) -> bool:
    curves: dict[str, list[list[float]]] = {kind: [] for kind in RATES}
    print("| optimizer | rate | best loss |\n|---|---|---|")
    for kind, rates in RATES.items():
        for rate in rates:
            keys = f"+recipe=tiny optimizer={kind} optimizer.lr={rate}"
            curves[kind].append(smoothed(losses_of(folder / f"{kind}{rate}", keys)))
            print(f"| {kind} | {rate:g} | {min(curves[kind][-1]):.3f} |", flush=True)
    goal = min(map(min, curves["adamw"]))
    steps = {
        kind: min(
            (WINDOW + at for x in own for at, loss in enumerate(x) if loss <= goal), default=sys.maxsize
        )
        for kind, own in curves.items()
    }
    print(f"\nAdamW reaches {goal:.3f} after {steps['adamw']} steps, and Muon after {steps['muon']}.")
    return steps["muon"] < steps["adamw"]


def float8(folder: Path) -> bool:
    """A high rate amplifies any rounding, so fp32 stands beside them. Losses are means over 50 steps."""
    print("| rate | last loss in bf16 | fp32: last, worst | fp8: last, worst |\n|---|---|---|---|")
    worst = []
    for rate in (2e-3, 3e-4):
        keys = f"+recipe=tiny optimizer.lr={rate} train.steps=300"
        keys += " train.global_batch_size=8 train.micro_batch_size=8"
        means = []
        for name, more in (("bf16", COMPILED), ("fp32", "inductor.mode=none"), ("fp8", COMPILED)):
            losses = losses_of(folder / f"{name}-{rate}", f"{keys} precision={name} {more}")
            means.append([statistics.mean(losses[start : start + 50]) for start in range(0, 300, 50)])
        changes = [[x / y - 1 for x, y in zip(own, means[0], strict=True)] for own in means[1:]]
        cells = " | ".join(f"{own[-1]:+.2%}, {max(own, key=abs):+.2%}" for own in changes)
        print(f"| {rate:g} | {means[0][-1]:.4f} | {cells} |", flush=True)
        worst += map(abs, changes[-1])
    return max(worst) <= 0.01


def main() -> int:
    sections = {section.__name__: section for section in (tuning, muon, float8)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    parser.add_argument("--folder", type=Path, default=Path("runs/rounding"))
    given = parser.parse_args()
    if unknown := set(given.sections) - sections.keys():
        parser.error(f"{unknown.pop()} is none of {', '.join(sections)}")
    given.folder.mkdir(parents=True, exist_ok=True)
    met = [sections[name](given.folder.resolve()) for name in given.sections or sections]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
