"""Time `hyperlaunch plan`, its advice and its search, from empty caches.

    python -m benchmarks plan_time [--rounds N] [NAME ...]

Times are CPU seconds of the whole command, and medians over the rounds. It prints Markdown, and exits with 1
on a miss.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

QWEN3_32B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}


class Case(NamedTuple):
    arguments: str
    answer: str  # a pattern that the output must have
    most_s: float | None = None
    most_imports: float | None = None  # times as long as `import torch`


CASES = {
    "8b": Case("+recipe=llama8b hardware=h100", "It fits", most_imports=4),
    "hybrid": Case("+recipe=qwen3_5_4b_lora hardware=rtx4090", "It fits", most_s=45),
    "advice": Case("model.pretrained=qwen3_32b train.seq_len=2048 hardware=rtx4090", "Try ", most_s=20),
    "search": Case("+recipe=llama70b hardware=h100 --search", "Add to the command", most_s=60),
}


def cpu_seconds(*arguments: str) -> tuple[float, str]:
    """Of Python with these arguments, and what it prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "qwen3_32b").mkdir()
        Path(folder, "qwen3_32b/config.json").write_text(json.dumps(QWEN3_32B))
        environment = os.environ | {"HYPERLAUNCH_CACHE": f"{folder}/cache"}
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(CASES)}; by default, all"
    )
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.names) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")

    print("| `plan` with | seconds | times `import torch` | target |\n|---|---|---|---|")
    has_missed = False
    for case in map(CASES.__getitem__, given.names or CASES):
        plans, imports = [], []
        for _ in range(given.rounds):
            imports.append(cpu_seconds("-c", "import torch")[0])
            seconds, output = cpu_seconds("-m", "hyperlaunch", "plan", *case.arguments.split())
            plans.append(seconds)
            if not re.search(case.answer, output):
                sys.exit(f"{case.arguments} gave no {case.answer!r}:\n{output}")
        seconds = statistics.median(plans)
        ratio = seconds / statistics.median(imports)
        is_missed = seconds > (case.most_s or seconds) or ratio > (case.most_imports or ratio)
        target = f"{case.most_s} s" if case.most_s else f"{case.most_imports} times"
        target += ", missed" if is_missed else ""
        print(f"| `{case.arguments}` | {seconds:.1f} | {ratio:.1f} | {target} |", flush=True)
        has_missed |= is_missed
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
