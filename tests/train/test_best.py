"""`checkpoint.keep_best`, `eval.patience` and `--step`, on evaluation losses that the test dictates."""

import io
import math
import signal

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.run_folder.named_step import choose_checkpoint
from hyperlaunch.tasks import evaluation
from tests.train.runs import column, token_file

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.long]

BEST = ("checkpoint.keep_best=true", "checkpoint.keep=1")


@pytest.fixture
def run(tmp_path, go, on_step, monkeypatch):
    """Train with an evaluation after each step, whose loss is `losses[step - 1]`."""
    taken, held_out = [], token_file(tmp_path / "held_out.npy", 6)

    def run(losses, *keys, signal_at=None):
        supervisor, evaluate = Supervisor(io.StringIO()), evaluation.evaluate

        def note(index, *_):
            taken.append(index)
            supervisor.stop_signal = signal.SIGTERM if index == signal_at else None

        on_step(note)
        with monkeypatch.context() as patch:
            patch.setattr(
                evaluation, "evaluate", lambda *a: evaluate(*a) | {"eval_loss": losses[taken[-1] - 1]}
            )
            common = (f"data.eval_path={held_out}", "eval.every=1", f"train.steps={len(losses)}")
            return go("run", *common, *keys, supervisor=supervisor)

    return run


def steps(tmp_path):
    return sorted(CheckpointStore(tmp_path / "run").steps())


def chosen(tmp_path, step):
    return int(choose_checkpoint(tmp_path / "run", step).name.removeprefix("step-"))


def test_the_best_checkpoint_stays_across_resumes_until_there_is_a_better(tmp_path, run):
    losses = [math.nan, 3, 2, 2.5, 2, 2.7, 2.8, 1]
    assert "The lowest evaluation loss is 2.000000, at step 3." in run(losses[:5], *BEST)
    assert steps(tmp_path) == [3, 5]
    run(losses[:7], *BEST, "checkpoint.every=1")
    assert steps(tmp_path) == [3, 6, 7]  # A healthy step was taken from 6.
    assert [chosen(tmp_path, step) for step in ("best", "6", None)] == [3, 6, 7]
    run(losses, *BEST)
    assert steps(tmp_path) == [7, 8] and chosen(tmp_path, "best") == 8


def test_going_back_keeps_the_best_on_either_side(tmp_path, run):
    run([3, 2, 4, 1, 4], "checkpoint.keep_best=true", "checkpoint.keep=0", "checkpoint.every=1")
    run([3, 2, 4, 5, 6, 7], *BEST, "checkpoint.resume_from=3", "checkpoint.every=1")
    assert steps(tmp_path) == [2, 5, 6] and chosen(tmp_path, "best") == 2
    assert (tmp_path / "run/checkpoints/abandoned-1/step-00000004").is_dir()


def test_losses_on_other_data_are_not_compared_and_cost_no_checkpoint(tmp_path, run):
    losses = [1, 2, 9, 8, 9, 9]
    run(losses[:2], *BEST)
    token_file(tmp_path / "held_out.npy", 6, seed=3)
    assert "not compared" in run(losses, *BEST, "checkpoint.every=1", "eval.patience=2")
    assert steps(tmp_path) == [1, 4, 5, 6] and chosen(tmp_path, "best") == 4


def test_patience_counts_on_after_a_stop_and_a_run_that_lost_it_is_done(tmp_path, run):
    losses, keys = [3, 4, 2, 2, 5, 6, 1, 7], ("eval.patience=3", "checkpoint.keep=1")
    with pytest.raises(Stopped):
        run(losses, *keys, signal_at=5)
    shown = run(losses, *keys)
    assert "Stopping early after step 6: the loss has not fallen in 3 evaluations" in shown
    assert "Done." in shown and steps(tmp_path)[-1] == 6
    assert "has stopped early at step 6" in run(losses, *keys)
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
    assert "eval.patience was 3 and is 4" in run(losses, "eval.patience=4")
    assert steps(tmp_path)[-1] == 8


def test_a_step_that_cannot_be_had_is_refused(tmp_path, run):
    assert "That step has no checkpoint" in run([3, 1, 2, 4], "checkpoint.every=3")
    for step, message in (
        ("best", r"step 2 has the lowest .* --step 3 \(2.000000\).*checkpoint.keep_best=true"),
        ("2", r"no checkpoint of that step.*\(3, 4\)"),
        ("-1", "Use best, or a number"),
    ):
        with pytest.raises(InputError, match=message):
            chosen(tmp_path, step)
    with pytest.raises(InputError, match="is one checkpoint"):
        choose_checkpoint(choose_checkpoint(tmp_path / "run", None), "best")
    (tmp_path / "run/eval.jsonl").write_text('[]\n{"step": 3}\n{"step": 4, "eval_lo')
    with pytest.raises(InputError, match="has no evaluation loss"):
        chosen(tmp_path, "best")


@pytest.mark.parametrize(("key", "kept"), [("keep_best=true", [1, 3, 4, 5]), ("keep=0", [1, 2, 3, 4, 5])])
def test_a_resume_that_forgets_a_key_removes_no_checkpoint(tmp_path, run, key, kept):
    losses = [1, 2, 3, 4, 5, 6]
    run(losses[:5], f"checkpoint.{key}", "checkpoint.every=1")
    with pytest.raises(InputError, match=f"checkpoint.{key.replace('=', ' was ')} .* removes"):
        run(losses)
    assert steps(tmp_path) == kept
    run(losses, "checkpoint.allow_changes=true")
    assert steps(tmp_path) == [4, 5, 6]


def test_losses_of_another_objective_are_not_compared(tmp_path, run):
    losses = [1, 5, 4]
    run(losses[:1], *BEST)
    assert "not compared" in run(losses, *BEST, "objective.label_smoothing=0.5")
    assert chosen(tmp_path, "best") == 3 and 1 in steps(tmp_path)
