"""Write a sample of a run on records with common prefixes: python -m tests.samples.write_prompts NAME"""

import shutil
import sys
from pathlib import Path

from tests.samples.write import WORKSHOP, hyperlaunch

KEYS = [
    *("model.dim=4", "model.num_layers=1", "model.num_heads=1", "model.num_kv_heads=1", "model.ffn_dim=4"),
    *("model.tie_embeddings=true", "optimizer=sgd", "optimizer.lr=0.5", "data.path=questions.jsonl"),
    *("train.seq_len=192", "train.global_batch_size=2", "launch.device=cpu", "inductor.mode=none"),
]


def main(name):
    sample = Path(__file__).parent / name
    sample.mkdir()
    WORKSHOP.mkdir()
    try:
        shutil.copy(sample.parents[1] / "trees/questions.jsonl", WORKSHOP)
        for folder, steps in (("run", 3), ("whole", 6)):
            hyperlaunch(*KEYS, f"run.dir={folder}", f"train.steps={steps}")
        shutil.copytree(WORKSHOP / "run", sample / "run", ignore=shutil.ignore_patterns("logs"))
        for file in ("questions.jsonl", "whole/metrics.jsonl"):
            shutil.copy(WORKSHOP / file, sample)
    finally:
        shutil.rmtree(WORKSHOP)


if __name__ == "__main__":
    main(*sys.argv[1:])
