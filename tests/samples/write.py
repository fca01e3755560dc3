"""Write a sample run, which all later releases must resume: python tests/samples/write.py NAME [KIND]

Run it once for each release that changes a stored format. Samples of earlier releases are never rewritten.
With PYTHONPATH, it writes one for the release in that folder.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from hyperlaunch import PassConfig, parallelize

# config.yaml holds absolute paths, so the run is made in a place that is the same for everyone.
WORKSHOP = Path("/tmp/hyperlaunch-sample")
SHAPE = [
    *("model.vocab_size=17", "model.dim=8", "model.num_layers=1", "model.num_heads=2", "model.ffn_dim=8"),
    "model.tie_embeddings=true",
]
LORA = ["model.pretrained=base", "lora.rank=2", "lora.targets=[v_proj]", "lora.also_train=[embed_tokens]"]
KEYS = [
    *("data.path=tokens.npy", "data.eval_path=tokens.npy", "train.seq_len=8", "train.global_batch_size=4"),
    *("optimizer.lr=0.05", "lr_schedule.kind=cosine", "lr_schedule.total_steps=6"),
    *("launch.device=cpu", "inductor.mode=none"),
]
KINDS = {
    "usual": [
        *(*LORA, "launch.nproc_per_node=2", "train.ema_decay=0.8"),
        "passes.extra=[{_target_: sample_pass.Nothing, after: canonicalize}]",
        "train.callbacks=[{_target_: sample_callback.Total}]",
    ],
    "int8": [*SHAPE, "optimizer.state_dtype=int8"],
    "nf4": [*LORA, "model.quantize=nf4"],
    "optimizer": [*SHAPE, "optimizer._target_=sample_optimizer.Slowing"],
}
PASS = """\
from hyperlaunch import GraphPass


class Nothing(GraphPass):
    name = "nothing"

    def run(self, step):
        return "nothing"
"""
CALLBACK = """\
from hyperlaunch import Callback


class Total(Callback):
    total = 0.0

    def after_step(self, number, result, lr):
        self.total += result.loss.item()
        self.training.log(total=self.total)

    def state_dict(self):
        return self.total

    def load_state_dict(self, state):
        self.total = state
"""
OPTIMIZER = """\
import torch


class Slowing(torch.optim.NAdam):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        super().step()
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


def write_own_loop(folder):
    step, optimizer = own_loop()
    take_steps(step, optimizer, 2)
    step.save(folder, optimizer)
    (folder / "losses.json").write_text(json.dumps(take_steps(step, optimizer, 2)) + "\n")


def main(name, kind="usual"):
    sample, keys = Path(__file__).parent / name, [*KEYS, *KINDS[kind]]
    sample.mkdir()
    WORKSHOP.mkdir()
    try:
        np.save(WORKSHOP / "tokens.npy", (np.arange(8 * 14 + 1) ** 3 // 7 % 17).astype(np.uint8))
        for module, text in {"pass": PASS, "callback": CALLBACK, "optimizer": OPTIMIZER}.items():
            (WORKSHOP / f"sample_{module}.py").write_text(text)
        if "model.pretrained=base" in keys:
            hyperlaunch(*KEYS, *SHAPE, "train.steps=0", "run.dir=untrained")
            hyperlaunch("export", "untrained", "base")
            shutil.copytree(WORKSHOP / "base", sample / "base")
        for folder, steps in (("run", 3), ("whole", 6)):
            hyperlaunch(*keys, f"run.dir={folder}", f"train.steps={steps}")
        shutil.copytree(WORKSHOP / "run", sample / "run", ignore=shutil.ignore_patterns("logs"))
        shutil.copy(WORKSHOP / "tokens.npy", sample)
        shutil.copy(WORKSHOP / "whole/eval.jsonl", sample)
        losses = [json.loads(line)["loss"] for line in (WORKSHOP / "whole/metrics.jsonl").open()]
        (sample / "losses.json").write_text(json.dumps(losses) + "\n")
        if kind == "optimizer":  # Release 0.2.0 kept no copy of it in the run.
            shutil.copy(WORKSHOP / "sample_optimizer.py", sample)
        if kind == "usual":
            write_own_loop(sample / "own_loop")
    finally:
        shutil.rmtree(WORKSHOP)


if __name__ == "__main__":
    main(*sys.argv[1:])
