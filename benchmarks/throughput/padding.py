"""What padding costs: the rate of real tokens in runs that have much of it, beside one that has none.

    python -m benchmarks padding

A Llama of width 256 trains on bytes in one process, without compiling. Each record is a text, so all its
tokens count. The rate is over all steps of a run.
"""

import argparse
import io
import json
import random
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.train.trainer import train

KEYS = "model.dim=256 launch.device=cpu inductor.mode=none data.pack=false train.micro_batch_size=1"
_DRAW = random.Random(0)
# The tokens of each record, and the run's keys.
CASES = {
    "no padding": ([256] * 32, "train.seq_len=256 train.global_batch_size=8 train.epochs=1"),
    "a short last batch": ([256] * 17, "train.seq_len=256 train.global_batch_size=16 train.epochs=2"),
    "an oversized `train.seq_len`": (
        [_DRAW.randint(200, 256) for _ in range(16)],
        "train.seq_len=2048 train.global_batch_size=8 train.epochs=1",
    ),
    "rows that are mostly padding": (
        [1024, *(min(int(_DRAW.lognormvariate(5, 0.7)), 1024) for _ in range(63))],
        "train.seq_len=1024 train.global_batch_size=8 train.epochs=1",
    ),
}


def tokens_per_s(lengths: list[int], keys: str, world: World) -> float:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        file, run_dir = Path(folder, "texts.jsonl"), Path(folder, "run")
        texts = ("".join(_DRAW.choices("abcdefgh ", k=length + 1)) for length in lengths)
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        run = compose([*KEYS.split(), *keys.split(), f"data.path={file}", f"run.dir={run_dir}"])
        train(Job(run), world, Supervisor(io.StringIO()))
        rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    return sum(row["counted_tokens"] for row in rows) / sum(row["step_s"] for row in rows)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    world = World.join("cpu", 600)
    print("| run | real tokens/s |\n|---|---|")
    for name, (lengths, keys) in CASES.items():
        print(f"| {name} | {tokens_per_s(lengths, keys, world):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
