"""Very small runs."""

import io
import json
from pathlib import Path

import numpy as np
import torch

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.train.resolve import after_trial

SMALL = [
    *("model.vocab_size=33", "model.dim=16", "model.num_layers=2", "model.num_heads=2", "model.ffn_dim=24"),
    *("train.seq_len=8", "train.global_batch_size=6", "train.steps=6", "optimizer.lr=0.01"),
    *("inductor.mode=none", "launch.device=cpu"),
]


def token_file(file, num_samples, seed=0):
    np.save(file, np.random.RandomState(seed).randint(0, 33, 8 * num_samples + 1).astype(np.uint8))
    return file


def small_overrides(folder, name, *overrides):
    """An epoch has 20 samples, so it ends inside step 4."""
    data = folder / "train.npy"
    if not data.exists():
        token_file(data, 20)
    keys = dict(override.split("=", 1) for override in (*SMALL, f"data.path={data}", *overrides))
    return [f"run.dir={folder / name}", *(f"{key}={value}" for key, value in keys.items())]


def small_run(folder, name, *overrides):
    return compose(small_overrides(folder, name, *overrides))


def job_of(run):
    """A job as it is, or a run with its engine and its packing decided. Nothing is pinned."""
    return run if isinstance(run, Job) else after_trial(Job(run))


def run_here(entry, run, supervisor=None):
    """Run as a world of one, and return what the user would see."""
    supervisor = supervisor or Supervisor(io.StringIO())
    entry(job_of(run), World(torch.device("cpu"), 60), supervisor)
    return supervisor.console.getvalue()


def rows(folder, name="metrics"):
    return [json.loads(line) for line in (Path(folder) / f"{name}.jsonl").read_text().splitlines()]


def column(folder, key="loss"):
    return [row[key] for row in rows(folder)]
