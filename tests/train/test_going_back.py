"""A run that diverges keeps its last good checkpoint, and `checkpoint.resume_from` goes back to it."""

import os
import time

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import load_run
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.train.preflight import preflight
from tests.run_folder.saving import SHARD, flip
from tests.train.runs import column, small_run, token_file

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.long]

TIGHT = ("checkpoint.every=1", "checkpoint.keep=1")


def steps(folder):
    return list(CheckpointStore(folder).steps())


@pytest.mark.parametrize("background", ["true", "false"])
def test_an_absurd_rate_costs_no_good_checkpoint_however_often_it_resumes(tmp_path, go, background):
    go("whole")
    go("run", "train.steps=3", *TIGHT)
    keys = (*TIGHT, f"checkpoint.async={background}")
    for lr in (1e30, 1e30, 0.01):
        with pytest.raises(HyperlaunchError, match=r"checkpoint.resume_from=3 goes back"):
            go("run", f"optimizer.lr={lr}", "train.steps=12", *keys)
        assert 3 in steps(tmp_path / "run")
    go("run", "checkpoint.resume_from=3", *keys)
    assert column(tmp_path / "run") == column(tmp_path / "whole")


def test_finite_steps_that_have_diverged_replace_no_good_checkpoint(tmp_path, go):
    go("run", "train.steps=3", *TIGHT)
    for last in (4, 6, 9):
        shown = go("run", "optimizer.lr=100", f"train.steps={last}", *TIGHT)
        assert steps(tmp_path / "run")[-1] == 3 and len(steps(tmp_path / "run")) <= 3
    assert min(column(tmp_path / "run")[4:]) > 100
    assert shown.count("may have diverged") == 1 and "checkpoint.resume_from=3" in shown


def test_the_older_checkpoint_goes_once_a_healthy_step_is_taken_from_the_newer(tmp_path, go, on_step):
    seen = {}

    def look(index, tokens, result):
        deadline = time.monotonic() + 30
        while index == 8 and len(steps(tmp_path / "run")) > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        seen[index] = steps(tmp_path / "run")

    on_step(look)
    shown = go("run", "checkpoint.every=3", "checkpoint.keep=1", "checkpoint.async=false", "train.steps=8")
    assert (seen[7], seen[8], steps(tmp_path / "run")) == ([6, 3], [6], [8, 6])
    assert "diverged" not in shown


def test_going_back_loses_nothing(tmp_path, go):
    folder, held_out = tmp_path / "run", token_file(tmp_path / "held_out.npy", 6)
    keys = ("checkpoint.every=2", f"data.eval_path={held_out}", "eval.every=2")
    go("run", *keys)
    before = {name: (folder / name).read_text() for name in ("metrics.jsonl", "eval.jsonl")}
    shown = go("run", *keys, "checkpoint.resume_from=2", "optimizer.lr=0.001", "train.steps=5")
    kept = folder / "checkpoints/abandoned-1"
    assert "Resuming after step 2" in shown and f"after step 2 are kept in {kept}." in shown
    assert {name: (kept / name).read_text() for name in before} == before
    assert [open_weights(each).step for each in sorted(kept.glob("step-*"))] == [4, 6]
    assert steps(folder) == [5, 4, 2] and column(folder, "lr") == [0.01] * 2 + [0.001] * 3
    assert load_run(folder).checkpoint.resume_from is None


def test_the_same_command_goes_back_once_and_another_goes_back_again(tmp_path, go, on_step):
    go("run", "checkpoint.every=2")
    command = ("checkpoint.resume_from=2", "optimizer.lr=0.001", "checkpoint.async=false", *TIGHT)
    taken = []
    for dies_at in (3, 6):
        on_step(lambda index, *_, dies_at=dies_at: taken.append(index) or 1 / (dies_at - index))
        with pytest.raises(ZeroDivisionError):
            go("run", *command)
    on_step(lambda index, *_: taken.append(index))
    assert 2 not in steps(tmp_path / "run")
    preflight(Job(small_run(tmp_path, "run", *command)), 1)
    assert "goes on from its newest checkpoint" in go("run", *command, "train.steps=7")
    assert taken == [3, 3, 4, 5, 6, 6, 7]
    for lr in (0.002, 0.003):
        go("run", "checkpoint.resume_from=6", f"optimizer.lr={lr}", "train.steps=7")
        assert column(tmp_path / "run", "lr")[5:] == [0.001, lr]
    assert len(list((tmp_path / "run/checkpoints").glob("abandoned-*"))) == 3


def test_going_back_with_no_step_to_take_makes_that_checkpoint_the_newest(tmp_path, go):
    go("run", "checkpoint.every=2")
    go("run", "checkpoint.resume_from=4", "train.steps=4")
    assert open_weights(tmp_path / "run").step == 4 and column(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_a_refused_launch_sets_nothing_aside(tmp_path, go):
    with pytest.raises(InputError, match=r"resume_from=2, and .* holds no checkpoint. Name the run's"):
        preflight(Job(small_run(tmp_path, "run", "checkpoint.resume_from=2")), 1)
    go("run", "checkpoint.every=2")
    listing = sorted(os.listdir(tmp_path / "run/checkpoints"))
    for keys, message in (
        (["checkpoint.resume_from=3"], r"Use one that it holds \(2, 4, 6\)"),
        (["checkpoint.resume_from=4", "train.steps=3"], "is at step 4"),
        (["checkpoint.resume_from=4", "run.seed=1"], "run.seed was 0 and is 1"),
    ):
        with pytest.raises(InputError, match=message):
            preflight(Job(small_run(tmp_path, "run", *keys)), 1)
    flip(CheckpointStore(tmp_path / "run").final(4) / SHARD)
    with pytest.raises(HyperlaunchError, match=r"run/checkpoints/step-00000004 is damaged.*another step"):
        go("run", "checkpoint.resume_from=4")
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == listing
    assert len(column(tmp_path / "run")) == 6
