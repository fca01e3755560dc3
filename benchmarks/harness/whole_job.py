"""Time a job from the start of its process until it has ended."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

Command = Callable[[Path], list[str]]  # for a run folder


def calling(function: str, *arguments: object) -> list[str]:
    """The command that calls a function, by its dotted name."""
    module, _, name = function.rpartition(".")
    imports = f"from pathlib import PosixPath; from {module} import {name}"
    return [sys.executable, "-c", f"{imports}; {name}(*{arguments!r})"]


def measure(command: list[str], folder: Path) -> tuple[float, float]:
    """The job's seconds, and the peak of memory of all its processes, in MiB. `folder` gets the caches."""
    caches = {"HYPERLAUNCH_CACHE": f"{folder}/cache", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        job = psutil.Popen(command, env=os.environ | caches, stdout=log, stderr=log)
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(map(_memory, [job, *job.children(recursive=True)])))
            with suppress(psutil.TimeoutExpired):
                job.wait(0.2)
        if job.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, peak / 2**20


def _memory(process: psutil.Process) -> int:
    """Without mapped files, which the system can drop: the libraries and the checkpoint."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def download(model: str) -> None:
    """Ahead of any clock."""
    subprocess.run(calling("benchmarks.harness.whole_job._load", model), check=True, capture_output=True)


def _load(model: str) -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")


def trl_settings(run_dir: Path, micro_batch_size: int, step_size: int) -> dict[str, Any]:
    """What TRL's config has in each race: fp32 on CPUs, no recomputation, and a loss for each step."""
    return {
        "output_dir": str(run_dir),
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": step_size // micro_batch_size,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def write_steps(run_dir: Path, seconds: list[float], history: list[dict[str, Any]]) -> None:
    """A rival's steps, as a run of ours has them."""
    losses = [float(row["loss"]) for row in history if "loss" in row]
    rows = ({"step_s": taken, "loss": loss} for taken, loss in zip(seconds, losses, strict=True))
    (run_dir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def race(contenders: Mapping[str, Command], folder: Path, target: float) -> bool:
    """Run each from empty caches, and print a table. Whether hyperlaunch is `target` times the best rival."""
    print("| trainer | whole job, s | its steps, s | steps | first loss | MiB |\n|---|---|---|---|---|---|")
    seconds = {}
    for title, command in contenders.items():
        with tempfile.TemporaryDirectory(dir=folder) as name:
            run_dir = Path(name, "run")
            seconds[title], peak_mib = measure(command(run_dir), Path(name))
            steps = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
        in_steps = f"{sum(step['step_s'] for step in steps):.1f} | {len(steps)} | {steps[0]['loss']:.3f}"
        print(f"| {title} | {seconds[title]:.1f} | {in_steps} | {peak_mib:,.0f} |", flush=True)
    rivals = [taken for title, taken in seconds.items() if not title.startswith("hyperlaunch")]
    if "hyperlaunch" not in seconds or not rivals:
        return True
    gain = min(rivals) / seconds["hyperlaunch"]
    print(f"\nhyperlaunch has {gain:.2f} times the speed of the best rival. The target is {target:g}.")
    return gain >= target
