"""The user's own schedule and callbacks, and the moving average of the weights."""

import pytest
import torch
from safetensors.torch import load_file

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.export.command import export
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from tests.engine.test_eager import each_in_turn
from tests.ranks import on_ranks
from tests.train.runs import column, rows, run_here, small_run, token_file

OWN = "tests.train.extensions"
EAGER = "engine=eager"


@pytest.mark.parametrize(
    ("target", "args", "shares"),
    [
        (f"{OWN}.halving", "{every: 2}", [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (f"{OWN}.falling", "{}", [1 - step / 7 for step in range(1, 7)]),
        ("torch.optim.lr_scheduler.StepLR", "{step_size: 4, gamma: 0.1}", [1, 1, 1, 1, 0.1, 0.1]),
    ],
)
@pytest.mark.long
def test_a_schedule_gives_the_rates_and_survives_a_resume(tmp_path, go, target, args, shares):
    keys = [EAGER, f"lr_schedule._target_={target}", f"lr_schedule.args={args}"]
    keys += ["lr_schedule.total_steps=6"] * ("falling" in target)
    go("run", *keys, "train.steps=3")
    go("run", *keys)
    assert column(tmp_path / "run", "lr") == pytest.approx([0.01 * share for share in shares])


def test_a_schedule_replaces_that_of_a_recipe():
    schedule = compose(["+recipe=llama8b", f"lr_schedule._target_={OWN}.falling"]).lr_schedule
    assert (schedule.kind, schedule.warmup_steps) == ("constant", 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"lr_schedule._target_={OWN}.negative", "gives step 4 the rate -0.01"),
        (f"lr_schedule._target_={OWN}.halving", r"every.*lr_schedule\.args"),
        (f"lr_schedule._target_={OWN}.negative lr_schedule.total_steps=3", "total_steps has no effect"),
        (f"lr_schedule._target_={OWN}.falling lr_schedule.warmup_steps=3", "warmup_steps has no effect"),
        ("lr_schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "metrics"),
        (f"train.callbacks={OWN}.halving", r"Derive that from hyperlaunch\.Callback"),
        (f"train.callbacks={OWN}.KeepsAPath", "could not load safely"),
        (f"train.callbacks={OWN}.Fails", r"extensions\.py:\d+: ZeroDivisionError"),
        (f"train.callbacks={OWN}.LogsTheLoss", "logs loss"),
        ("train.ema_decay=1", "less than 1"),
    ],
)
def test_what_cannot_work_is_refused(go, keys, message):
    with pytest.raises(InputError, match=message):
        go("run", EAGER, *keys.split())


@pytest.mark.long
def test_a_callback_keeps_its_state_and_can_stop_the_run(tmp_path, go):
    keys = EAGER, f"data.eval_path={token_file(tmp_path / 'held_out.npy', 6, seed=1)}", "eval.every=2"
    tally = f"train.callbacks=[{{_target_: {OWN}.Tally, args: {{stop_at: 3}}}}]"
    go("whole", *keys, f"train.callbacks={OWN}.Tally")
    go("parts", *keys, tally, "train.steps=2")  # Its last evaluation follows its checkpoint.
    assert "Stopping early after step 3: the tally is full." in go("parts", *keys, tally)
    assert "Stopping early after step 3" in go("parts", *keys, tally)
    go("parts", *keys, f"train.callbacks={OWN}.Tally")
    assert [row["seen"] for row in rows(tmp_path / "parts", "eval")] == [1, 2, 3]
    assert column(tmp_path / "whole", "evaluations") == [0, 0, 1, 1, 2, 2]
    for key in ("total", "evaluations", "norm"):
        assert column(tmp_path / "parts", key) == column(tmp_path / "whole", key)


@pytest.mark.long
def test_the_average_is_what_is_evaluated_and_exported(tmp_path, go):
    held_out = f"data.eval_path={token_file(tmp_path / 'held_out.npy', 6, seed=1)}"
    keys = EAGER, held_out, "eval.every=1", "checkpoint.every=1", "checkpoint.keep=0"
    go("plain", *keys)
    for steps in (2, 6):
        go("run", *keys, "train.ema_decay=0.5", f"train.steps={steps}")
    assert column(tmp_path / "run") == column(tmp_path / "plain")

    export(tmp_path / "run", tmp_path / "average", check=False)
    export(tmp_path / "run", tmp_path / "last", check=False, average=False)
    history = [open_weights(folder) for folder in sorted((tmp_path / "plain" / "checkpoints").iterdir())]
    shares = [0.5 ** (6 - step) for step in range(1, 7)]
    for name, found in load_file(tmp_path / "average" / "model.safetensors").items():
        weights = [each.whole(name, torch.float32) for each in history]
        torch.testing.assert_close(found, sum(map(torch.mul, weights, shares)) / sum(shares))
        assert torch.equal(load_file(tmp_path / "last" / "model.safetensors")[name], weights[-1])

    averaged, last = (rows(tmp_path / name, "eval")[-1]["eval_loss"] for name in ("run", "plain"))
    assert f"{averaged:.6f}" != f"{last:.6f}"
    for decay, loss in (("0.5", averaged), ("null", last)):
        run = small_run(tmp_path, "run", *keys, f"train.ema_decay={decay}")
        assert f"eval loss {loss:.6f}" in run_here(evaluate_run, run)
    with pytest.raises(InputError, match=r"train\.ema_decay was 0\.5 and is null"):
        go("run", *keys, "train.steps=7")
    with pytest.raises(InputError, match="--no-average has no effect"):
        export(tmp_path / "plain", tmp_path / "out", average=False)


def test_a_plan_counts_the_average(tmp_path):
    def plan(*keys):
        job = Job(small_run(tmp_path, "run", "hardware=h100", "launch.nproc_per_node=1", *keys))
        return make_plan(job, model_of(job), job.recipe.batch_shape(False), machine_for(job))

    without, averaged = plan(), plan("train.ema_decay=0.9")
    more = averaged.fullest.at_peak["optimizer"] - without.fullest.at_peak["optimizer"]
    assert more == 4 * without.num_parameters


@pytest.mark.ranks
def test_they_move_between_layouts(tmp_path, go):
    held_out = f"data.eval_path={token_file(tmp_path / 'held_out.npy', 6, seed=1)}"
    tally = f"train.callbacks=[{{_target_: {OWN}.Tally, args: {{stop_at: 3}}}}]"
    keys = held_out, "eval.every=2", "train.ema_decay=0.5", tally
    layouts = {"tp": "tp.size=2", "pp": "pp.stages=2", "eager": EAGER}
    jobs = [(train, Job(small_run(tmp_path, name, *keys, layout))) for name, layout in layouts.items()]
    for said in on_ranks(2, each_in_turn, jobs)[0]:
        assert "Stopping early after step 3" in said
    for name in ("one", *layouts):
        go(name, *keys[:-1], f"train.callbacks={OWN}.Tally", EAGER)
    for name in layouts:
        assert column(tmp_path / name, "total") == pytest.approx(column(tmp_path / "one", "total"), rel=1e-5)
        losses = ([row["eval_loss"] for row in rows(tmp_path / each, "eval")] for each in (name, "one"))
        assert next(losses) == pytest.approx(next(losses), rel=1e-5)
