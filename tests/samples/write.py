"""Write this release's sample run, which all later releases must resume: python tests/samples/write.py [NAME]

Run it once for each release that changes a stored format. Samples of earlier releases are never rewritten.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from hyperlaunch import PassConfig, __version__, parallelize

# config.yaml holds absolute paths, so the run is made in a place that is the same for everyone.
WORKSHOP = Path("/tmp/hyperlaunch-sample")
BASE = [
    *("model.vocab_size=17", "model.dim=8", "model.num_layers=1", "model.num_heads=2", "model.ffn_dim=8"),
    *("model.tie_embeddings=true", "train.steps=0"),
]
LORA = ["model.pretrained=base", "lora.rank=2", "lora.targets=[v_proj]", "lora.also_train=[embed_tokens]"]
KEYS = [
    *("data.path=tokens.npy", "data.eval_path=tokens.npy", "train.seq_len=8", "train.global_batch_size=4"),
    *("optimizer.lr=0.05", "lr_schedule.kind=cosine", "lr_schedule.total_steps=6"),
    *("launch.device=cpu", "launch.nproc_per_node=2", "inductor.mode=none"),
    "passes.extra=[{_target_: sample_pass.Nothing, after: canonicalize}]",
]
PASS = """\
from hyperlaunch import GraphPass


class Nothing(GraphPass):
    name = "nothing"

    def run(self, step):
        return "nothing"
"""


def hyperlaunch(*args):
    subprocess.run([sys.executable, "-m", "hyperlaunch", *args], cwd=WORKSHOP, check=True)


def own_loop():
    config = PassConfig(inductor={"mode": "none"})
    batch = {"global_batch_size": 1, "micro_batch_size": 1, "seq_len": 4}
    step = parallelize(torch.nn.Embedding(4, 4), config, device="cpu", **batch)
    return step, torch.optim.AdamW(step.parameters(), 0.1)


def take_steps(step, optimizer, count):
    losses, tokens = [], torch.arange(4)[None]
    for _ in range(count):
        losses.append(step(tokens, tokens.flip(1)).loss.item())
        optimizer.step()
    return losses


def main(name=__version__):
    sample = Path(__file__).parent / name
    sample.mkdir()
    WORKSHOP.mkdir()
    try:
        np.save(WORKSHOP / "tokens.npy", (np.arange(8 * 14 + 1) ** 3 // 7 % 17).astype(np.uint8))
        (WORKSHOP / "sample_pass.py").write_text(PASS)
        hyperlaunch(*KEYS, *BASE, "run.dir=untrained")
        hyperlaunch("export", "untrained", "base")
        for folder, steps in (("run", 3), ("whole", 6)):
            hyperlaunch(*KEYS, *LORA, f"run.dir={folder}", f"train.steps={steps}")
        shutil.copytree(WORKSHOP / "base", sample / "base")
        shutil.copytree(WORKSHOP / "run", sample / "run", ignore=shutil.ignore_patterns("logs"))
        shutil.copy(WORKSHOP / "tokens.npy", sample)
        losses = [json.loads(line)["loss"] for line in (WORKSHOP / "whole/metrics.jsonl").open()]
        (sample / "losses.json").write_text(json.dumps(losses) + "\n")
        step, optimizer = own_loop()
        take_steps(step, optimizer, 2)
        step.save(sample / "own_loop", optimizer)
        (sample / "own_loop/losses.json").write_text(json.dumps(take_steps(step, optimizer, 2)) + "\n")
    finally:
        shutil.rmtree(WORKSHOP)


if __name__ == "__main__":
    main(*sys.argv[1:])
