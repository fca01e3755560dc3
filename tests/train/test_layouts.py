"""Resuming and evaluating with real ranks and the real step."""

import io
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from hyperlaunch.config.job import Job
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.run_folder.named_step import choose_checkpoint
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from tests.pairwise import slow
from tests.ranks import on_ranks
from tests.run_folder.saving import flip, read
from tests.train.runs import column, rows, run_here, small_overrides, small_run, token_file

pytestmark = pytest.mark.ranks

# One matrix has 2 rows, so that a third rank holds an empty box of it.
MODEL = ("model.tie_embeddings=true", "model.ffn_dim=2", "model.freeze=[model.layers.0.input_layernorm]")
SCHEDULE = ("lr_schedule.kind=cosine", "lr_schedule.warmup_steps=3", "lr_schedule.total_steps=30")
KEYS = (*MODEL, *SCHEDULE, "checkpoint.every=3", "checkpoint.keep=0")


def in_turn(world, jobs):
    """What rank 0 shows of each (entry, run or job)."""
    shown = []
    for entry, run in jobs:
        supervisor = Supervisor(io.StringIO())
        entry(run if isinstance(run, Job) else Job(run), world, supervisor)
        shown.append(supervisor.console.getvalue())
    return shown


def job(folder, name, *keys, entry=train):
    return entry, small_run(folder, name, *KEYS, *keys)


def branch(folder, source, step, name):
    """A copy of a run as it was at `step`."""
    shutil.copytree(CheckpointStore(folder / source).final(step), CheckpointStore(folder / name).final(step))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`whole` is 30 undisturbed steps on 2 ranks; `parts` is the same run, stopped after 7 and 16."""
    folder = tmp_path_factory.mktemp("layouts")
    held_out = f"data.eval_path={token_file(folder / 'held_out.npy', 13, seed=2)}"
    jobs = [job(folder, "whole", "train.steps=30", held_out, "eval.every=6")]
    on_ranks(2, in_turn, jobs + [job(folder, "parts", f"train.steps={steps}") for steps in (7, 16)])
    return folder


def test_thirty_steps_as_7_9_and_14_are_exactly_thirty_steps(folder):
    keys = small_overrides(
        folder, "parts", *KEYS, "train.steps=30", "launch.nproc_per_node=2", "passes.dump=true"
    )
    done = subprocess.run([sys.executable, "-m", "hyperlaunch", *keys], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 16" in done.stdout and "pass fsdp" not in done.stdout
    assert "pass fsdp" in (folder / "parts/logs/rank0.log").read_text()
    assert any((folder / "parts/graphs").iterdir())
    assert column(folder / "parts", "step") == list(range(1, 31))
    for key in ("loss", "grad_norm", "lr"):
        assert column(folder / "parts", key) == column(folder / "whole", key)
    parts, whole = open_weights(folder / "parts"), open_weights(folder / "whole")
    assert all(torch.equal(read(parts, name), read(whole, name)) for name in whole.shapes)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        slow(1, ()),
        slow(3, ()),
        (2, ("pp.stages=2",)),
        slow(2, ("tp.size=2",)),
        slow(2, ("cp.size=2",)),
        slow(2, ("fsdp.enabled=false",)),
        slow(4, ("pp.stages=2", "tp.size=2")),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, tuple) else str(value),
)
def test_a_run_moves_to_another_layout_and_back(folder, size, layout):
    """Steps 4 and 7 cross the end of an epoch."""
    name = f"moved-{size}-{'-'.join(layout)}"
    branch(folder, "whole", 3, name)
    there = job(folder, name, *layout, f"data.eval_path={folder / 'held_out.npy'}")
    back = job(folder, name, "train.steps=9")
    if size == 2:
        on_ranks(2, in_turn, [there, back])
    else:
        on_ranks(size, in_turn, [there])
        on_ranks(2, in_turn, [back])
    for key in ("loss", "grad_norm"):
        assert column(folder / name, key) == pytest.approx(column(folder / "whole", key)[3:9], rel=1e-5)
    evaluated, expected = rows(folder / name, "eval")[0], rows(folder / "whole", "eval")[0]
    assert evaluated == pytest.approx(expected, rel=1e-5) and evaluated["eval_tokens"] == 13 * 8


@pytest.mark.slow
def test_epochs_groups_and_the_best_checkpoint_hold_across_layouts(folder, request):
    """The last batch of an epoch has 2 samples, so one data rank and most micro-batches get only padding."""
    groups = "optimizer.groups=[no_decay,{match:lm_head,lr:0.05},{match:layers.1,weight_decay:2}]"
    keys = (groups, "optimizer.weight_decay=0.5", "train.epochs=2", "checkpoint.every=0")
    best = (f"data.eval_path={folder / 'held_out.npy'}", "checkpoint.keep_best=true", "eval.every=1")
    parts = [
        job(folder, "epochs", *keys, "train.steps=2", "pp.stages=2"),
        job(folder, "epochs", *keys, "train.steps=5"),
        job(folder, "epochs", *keys, *best, "train.steps=null", "tp.size=2"),
    ]
    on_ranks(2, in_turn, parts)
    request.getfixturevalue("eager")
    run_here(*job(folder, "plain", *keys, *best, "train.steps=null"))
    for key in ("loss", "grad_norm", "counted_tokens", "epoch"):
        assert column(folder / "epochs", key) == pytest.approx(column(folder / "plain", key), rel=1e-5)
    evaluated = rows(folder / "epochs", "eval")
    assert evaluated == [pytest.approx(row, rel=1e-5) for row in rows(folder / "plain", "eval")[4:]]
    lowest = min(evaluated, key=lambda row: row["eval_loss"])
    assert open_weights(choose_checkpoint(folder / "epochs", "best")).step == lowest["step"]


def test_a_checkpoint_is_evaluated_on_another_layout(folder):
    keys = ("pp.stages=2", f"data.eval_path={folder / 'held_out.npy'}")
    (shown,) = on_ranks(2, in_turn, [job(folder, "whole", *keys, entry=evaluate_run)])[0]
    words = shown.splitlines()[-1].split()
    assert words[:4] == ["step", "30", "eval", "loss"] and words[-2:] == ["104", "tokens"]
    assert float(words[4]) == pytest.approx(rows(folder / "whole", "eval")[-1]["eval_loss"], rel=1e-5)


class SignalledAlone(Supervisor):
    def beat(self):
        super().beat()
        if self.num_beats == 2:
            self.stop_signal = signal.SIGTERM


def stop_then_fill_the_disk(world, run):
    """Only the last rank gets the signal, and only its disk is full."""
    last, console = world.rank == world.size - 1, io.StringIO()
    with pytest.raises(Stopped) as stopped:
        train(Job(run), world, SignalledAlone(console) if last else Supervisor(console))
    if last:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, 2**15))
    with pytest.raises(HyperlaunchError) as failed:
        train(Job(run), world, Supervisor())
    return console.getvalue(), stopped.value.signal, str(failed.value)


def test_damage_a_signal_and_a_full_disk_on_one_rank_hold_for_all(folder):
    store = CheckpointStore(folder / "faults")
    for step in (3, 6):
        branch(folder, "whole", step, "faults")
    flip(store.final(6) / "__1_0.distcp")
    _, run = job(folder, "faults", "train.steps=30", "checkpoint.every=0")
    (shown, *first), (_, *second) = on_ranks(2, stop_then_fill_the_disk, run)
    assert "__1_0.distcp does not match its checksum" in shown and "Resuming after step 3" in shown
    stopped_at = open_weights(store.run_dir).step
    assert 5 <= stopped_at < 30 and f"Stopping after step {stopped_at}." in shown
    assert first == second and first[0] == signal.SIGTERM
    assert "Cannot save the checkpoint of step 30" in first[1] and f"step {stopped_at} is whole" in first[1]
    assert len(os.listdir(store.folder)) == 3
    assert column(store.run_dir) == column(folder / "whole")[3:]


@pytest.mark.gpu
def test_a_run_moves_to_a_gpu_and_back(folder):
    branch(folder, "whole", 3, "gpu")
    keys = (
        "precision=fp32",
        "checkpoint.every=1",
        "profile.steps=[5]",
        f"data.eval_path={folder / 'held_out.npy'}",
    )
    on_ranks(1, in_turn, [job(folder, "gpu", *keys)], device="cuda")
    on_ranks(2, in_turn, [job(folder, "gpu", "train.steps=9")])
    assert column(folder / "gpu") == pytest.approx(column(folder / "whole")[3:9], rel=1e-5)
    assert all(seconds > 0 for seconds in column(folder / "gpu", "step_s"))
