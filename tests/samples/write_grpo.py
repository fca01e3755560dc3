"""Write a sample of a GRPO run, killed before its last save: python -m tests.samples.write_grpo NAME"""

import json
import shutil
import sys
from pathlib import Path

from tests.samples.write import WORKSHOP, hyperlaunch

SHAPE = "model.dim=4 model.num_layers=1 model.num_heads=1 model.num_kv_heads=1 model.ffn_dim=4"
SHAPE += " model.tie_embeddings=true"
STEPS = "objective=grpo objective.rewards=[hyperlaunch.rewards.matches_pattern] objective.group_size=4"
STEPS += " objective.prompts_per_step=2 generation.max_tokens=4 train.seq_len=32 train.steps=4"
KEYS = f"{SHAPE} {STEPS} data.path=prompts.jsonl optimizer.lr=0.05 checkpoint.every=2".split()
KEYS += ["launch.device=cpu", "launch.nproc_per_node=1", "inductor.mode=none", "run.dir=run"]


def main(name):
    sample = Path(__file__).parent / name
    sample.mkdir()
    WORKSHOP.mkdir()
    try:
        prompts = ({"prompt": f"Letter {n}:", "pattern": "[a-zA-Z]"} for n in range(8))
        (WORKSHOP / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in prompts))
        hyperlaunch(*KEYS)
        left_out = shutil.ignore_patterns("logs", "step-00000004")
        shutil.copytree(WORKSHOP / "run", sample / "run", ignore=left_out)
        shutil.copy(WORKSHOP / "prompts.jsonl", sample)
        shutil.copy(WORKSHOP / "run/metrics.jsonl", sample)
    finally:
        shutil.rmtree(WORKSHOP)


if __name__ == "__main__":
    main(*sys.argv[1:])
