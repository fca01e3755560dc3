"""`train.epochs`. The small run has 20 samples and a batch of 6, so an epoch has 4 steps."""

import io
import itertools

import numpy as np
import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.training import CheckpointConfig, TrainConfig
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.engine.eager.engine import EagerEngine
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.train.preflight import preflight
from tests.train.runs import column, rows, small_run, token_file

pytestmark = pytest.mark.usefixtures("eager")


def epochs(number):
    return f"train.epochs={number}", "train.steps=null"


@pytest.fixture
def counted(monkeypatch):
    """The samples whose labels are counted, in the order in which they train."""
    samples, call = [], EagerEngine.step

    def watched(self, batch, index):
        samples.extend(batch["tokens"][(batch["labels"] >= 0).any(dim=1)].tolist())
        return call(self, batch, index)

    monkeypatch.setattr(EagerEngine, "step", watched)
    return samples


def all_samples(folder):
    return sorted(np.load(folder / "train.npy")[:-1].reshape(20, 8).tolist())


@pytest.mark.long
def test_each_sample_trains_once_in_an_epoch_which_ends_with_a_checkpoint_and_an_evaluation(
    tmp_path, go, counted, monkeypatch
):
    monkeypatch.setenv("TERM", "xterm")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    held_out = f"data.eval_path={token_file(tmp_path / 'held_out.npy', 6)}"
    keys = (*epochs(2.5), held_out, "eval.per_epoch=2", "lr_schedule.warmup_ratio=0.15")
    shown, folder = go("run", *keys, supervisor=Supervisor(terminal)), tmp_path / "run"
    assert sorted(counted[:20]) == sorted(counted[20:40]) == all_samples(tmp_path)
    assert counted[:20] != counted[20:40]
    assert column(folder, "counted_tokens") == [48, 48, 48, 16] * 2 + [48, 48]
    assert column(folder, "epoch") == [0.3, 0.6, 0.9, 1, 1.3, 1.6, 1.9, 2, 2.3, 2.6]
    assert column(folder, "lr")[:3] == [0.005, 0.01, 0.01]
    assert list(CheckpointStore(folder).steps()) == [10, 8, 4]
    evaluated = [(row["step"], row["epoch"]) for row in rows(folder, "eval")]
    assert evaluated == [(2, 0.6), (4, 1), (6, 1.6), (8, 2), (10, 2.6)]
    assert "Epochs      2.6, in 10 steps" in shown
    assert "epoch 2.60" in shown.rpartition("━")[0].rpartition("step 10/10")[2]
    assert "has reached train.epochs=2.5" in go("run", *keys)


@pytest.mark.long
def test_a_run_that_stops_inside_epochs_equals_the_run_in_one(tmp_path, go):
    go("whole", *epochs(2))
    go("parts", *epochs(0.5))
    assert "1.3 of train.epochs=2, with train.steps=5" in go("parts", "train.epochs=2", "train.steps=5")
    go("parts", *epochs(2))
    for key in ("step", "epoch", "loss", "grad_norm"):
        assert column(tmp_path / "parts", key) == column(tmp_path / "whole", key)
    for number, message in ((1.5, "has done 2 epochs by step 8"), (2, "profile.steps has 9, .* step 8")):
        with pytest.raises(InputError, match=message):
            preflight(Job(small_run(tmp_path, "parts", *epochs(number), "profile.steps=[9]")), 1)


@pytest.mark.long
def test_an_epoch_survives_a_change_from_steps_and_of_batch_size(tmp_path, go, counted):
    go("run", "train.steps=1")
    go("run", *epochs(2), "train.global_batch_size=9", "checkpoint.allow_changes=true")
    assert sorted(counted[:20]) == sorted(counted[20:]) == all_samples(tmp_path)
    assert column(tmp_path / "run", "counted_tokens") == [8 * count for count in (6, 9, 5, 9, 9, 2)]


@pytest.mark.long
def test_going_back_is_repeated_for_fewer_epochs_and_not_for_more(tmp_path, go):
    go("run", *epochs(2))
    go("run", *epochs(2), "checkpoint.resume_from=4")
    assert "goes on from its newest" in go("run", *epochs(2.5), "checkpoint.resume_from=4")
    assert "Resuming after step 4" in go("run", *epochs(1.5), "checkpoint.resume_from=4")


def test_the_last_step_is_that_of_a_walk_through_the_samples():
    for size, batch_size, tenths in itertools.product((1, 5, 12, 30), (1, 4, 7), (1, 5, 10, 23, 30)):
        train = TrainConfig(steps=None, epochs=tenths / 10, global_batch_size=batch_size)
        per_epoch = -(-size // batch_size)
        whole = RunLength(train, size)
        assert whole.last_step == -(-tenths * per_epoch // 10)
        end = whole.samples_after(whole.last_step)
        for samples_done in range(end + 1):
            position, step = samples_done, 100
            while position < end:
                position, step = min(position + batch_size, (position // size + 1) * size), step + 1
            assert RunLength(train, size, 100, samples_done).last_step == step
            finished = RunLength(train, size, step, position)
            finished.check_not_past_the_end()
            assert not finished.steps_left


@pytest.mark.parametrize(
    ("recipe", "overrides", "steps", "num_epochs"),
    [
        ("train.epochs: 3", [], None, 3),
        ("defaults: [tiny]\ntrain.epochs: 3", [], None, 3),
        ("defaults: [tiny]", ["train.epochs=0.5"], None, 0.5),
        ("train: {steps: 5, epochs: 3}", [], 5, 3),
        ("defaults: [tiny]\ntrain.epochs: 3", ["train.steps=5"], 5, 3),
        ("defaults: [tiny]", ["train.steps=5", "train.epochs=3"], 5, 3),
        ("defaults: [tiny]\ntrain.epochs: 3", ["train.epochs=null"], 80, None),
    ],
)
def test_epochs_replace_only_inherited_steps(tmp_path, recipe, overrides, steps, num_epochs):
    (tmp_path / "my.yaml").write_text(recipe)
    train = compose([f"+recipe={tmp_path / 'my.yaml'}", *overrides]).train
    assert (train.steps, train.epochs) == (steps, num_epochs)


def test_the_later_way_to_warm_up_or_hold_out_replaces_the_earlier(tmp_path, go):
    run = compose(["+recipe=smollm2_135m", "lr_schedule.warmup_ratio=0.1", "data.eval_fraction=0.1"])
    assert (run.lr_schedule.warmup_steps, run.data.eval_path) == (0, ())
    go("run", *epochs(0.1), "lr_schedule.warmup_ratio=0.1")
    stored = load_run(tmp_path / "run", ["lr_schedule.warmup_steps=0"])
    assert (stored.lr_schedule.warmup_ratio, stored.train.steps, stored.train.epochs) == (None, None, 0.1)


def test_a_plan_knows_of_saves_at_the_end_of_an_epoch():
    def saves(num_epochs, **keys):
        train = TrainConfig(steps=None, epochs=num_epochs)
        return CheckpointConfig(every=0, **keys).saves_before_the_end(train)

    assert saves(2) and saves(1, per_epoch=2) and saves(1, keep_best=True)
    assert not saves(1) and not saves(2, per_epoch=0)
