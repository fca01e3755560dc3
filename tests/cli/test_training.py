"""The recipes, through the real command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.ranks


def hyperlaunch(*args):
    # Threads that spin on a busy machine would cost far more than these small models gain from them.
    command, env = [sys.executable, "-m", "hyperlaunch", *args], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(folder):
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_a_sweep_of_the_8b_recipe_on_a_small_model():
    Path("my text=a,[é].txt").write_text("The quick brown fox jumps over the lazy dog. " * 100)
    text = hyperlaunch(
        *("-m", "+recipe=llama8b", "model=tiny", "model.num_layers=1", "train.seq_len=64", "train.steps=4"),
        *("data.path=my text=a,[é].txt", "run.dir=out =,[é]", "launch.device=cpu", "inductor.mode=none"),
        *("lr_schedule.warmup_steps=0", "optimizer.lr=0,1e-2"),
    )
    still, moving = losses("out =,[é]/optimizer.lr=0"), losses("out =,[é]/optimizer.lr=1e-2")
    assert still[0] == moving[0] and moving[-1] < still[-1] - 0.5
    assert text.splitlines()[-1].split()[:4] == ["1e-2", "done", "4", f"{moving[-1]:.4f}"]


@pytest.mark.slow
def test_the_shift_recipe_passes_its_own_audit():
    hyperlaunch("+recipe=shift", "run.dir=out", "train.steps=8", "launch.device=cpu", "inductor.mode=none")
    assert losses("out")[-1] < losses("out")[0] - 0.5


@pytest.mark.slow
def test_the_tiny_recipe_learns():
    hyperlaunch("+recipe=tiny", "run.dir=out", "launch.device=cpu")
    assert 5.3 < losses("out")[0] < 5.8 and max(losses("out")[-10:]) < 3
