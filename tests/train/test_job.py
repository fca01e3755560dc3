"""A run's life in one process. test_layouts.py does the same with real ranks and the real step."""

import gc
import io
import json
import math
import os
import resource
import signal
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.stored import load_run
from hyperlaunch.engine.eager.engine import EagerEngine
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.run_folder.checkpoint.read import open_weights
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.callbacks import standard
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.preflight import preflight_eval
from tests.run_folder.saving import SHARD, flip, read
from tests.train.runs import column, rows, run_here, small_run, token_file

pytestmark = pytest.mark.usefixtures("eager")


@pytest.mark.parametrize("optimizer", [(), ("optimizer=sgd", "optimizer.momentum=0.9")], ids=["adamw", "sgd"])
def test_a_run_in_three_parts_equals_the_run_in_one(tmp_path, go, optimizer):
    keys = (*optimizer, "lr_schedule.kind=cosine", "lr_schedule.warmup_steps=3", "lr_schedule.total_steps=9")
    go("whole", "train.steps=9", *keys)
    for steps in (2, 5, 9):
        go("parts", f"train.steps={steps}", *keys)
    for key in ("step", "loss", "grad_norm", "lr"):
        assert column(tmp_path / "parts", key) == column(tmp_path / "whole", key)
    assert column(tmp_path / "parts", "step") == list(range(1, 10))


def test_the_run_folder_and_the_printed_lines(tmp_path, go, monkeypatch):
    monkeypatch.setattr(EagerEngine, "flops", 7e6)
    monkeypatch.setattr(standard, "known_hardware", lambda name: Hardware(fp32_tflops=0.07))
    keys = (
        "checkpoint.every=2",
        "checkpoint.keep=2",
        "train.steps=7",
        "log.every=3",
    )
    shown = go("[red]run", *keys)
    folder = tmp_path / "[red]run"
    assert sorted(os.listdir(folder)) == ["checkpoints", "config.yaml", "metrics.jsonl", "provenance.json"]
    assert list(CheckpointStore(folder).steps()) == [7, 6]
    assert load_run(folder) == small_run(tmp_path, "[red]run", *keys)
    assert [line.split()[1] for line in shown.splitlines() if " loss " in line] == [
        "1/7",
        "3/7",
        "6/7",
        "7/7",
    ]
    assert "MFU" in shown and "\x1b" not in shown
    for row in rows(folder):
        assert row["tokens_per_s"] * row["step_s"] == pytest.approx(48) and row["counted_tokens"] == 48
        assert row["mfu"] * row["step_s"] == pytest.approx(1e-4) and row["peak_memory_bytes"] > 0
    assert "has reached train.steps=7" in go("[red]run", *keys)
    assert column(folder, "step") == list(range(1, 8))


@pytest.mark.parametrize(("num_steps", "printed"), [(4, [1, 2, 3, 4]), (51, [1, 10, 20, 30, 40, 50, 51])])
@pytest.mark.long
def test_a_short_run_prints_each_step_and_a_long_one_every_tenth(go, num_steps, printed):
    lines = go("run", f"train.steps={num_steps}", "model.num_layers=1").splitlines()
    assert [line.split()[1] for line in lines if " loss " in line] == [f"{x}/{num_steps}" for x in printed]


@pytest.mark.long
def test_a_terminal_gets_a_bar_and_no_markup(go, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    go("[red]run:smile:", "train.steps=2")
    shown = go("[red]run:smile:", supervisor=Supervisor(terminal))
    assert "━" in shown and "left" in shown and "[red]run:smile:" in shown


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.long
def test_a_change_of_batch_size_skips_and_repeats_no_sample(tmp_path, go, on_step, shuffle):
    seen = []
    on_step(lambda index, tokens, result: seen.extend(tokens.tolist()))
    go("run", f"data.shuffle={shuffle}", "train.steps=2")
    go(
        "run",
        f"data.shuffle={shuffle}",
        "train.steps=4",
        "train.global_batch_size=4",
        "checkpoint.allow_changes=true",
    )
    samples = np.load(tmp_path / "train.npy")[:-1].reshape(20, 8).tolist()
    assert sorted(seen) == sorted(samples) and (seen == samples) != shuffle


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.global_batch_size=4", "train.global_batch_size was 6 and is 4"),
        ("train.seq_len=4", "train.seq_len was 8 and is 4"),
        ("model.rope_theta=500", "model.rope_theta was 10000.0 and is 500.0"),
        ("model.num_layers=3", "model.num_layers was 2 and is 3"),
        ("lora.rank=2", "lora.rank was 0 and is 2"),
        ("run.seed=1", "run.seed was 0 and is 1"),
        ("optimizer=sgd", "optimizer.kind was adamw and is sgd"),
        ("data.shuffle=false", "the training data differs .data.shuffle was true and is false"),
    ],
)
@pytest.mark.long
def test_a_change_of_meaning_is_named_and_needs_a_key(tmp_path, go, change, named):
    go("run", "train.steps=2")
    config = (tmp_path / "run/config.yaml").read_text()
    with pytest.raises(InputError, match=f"{named}.*checkpoint.allow_changes=true"):
        go("run", "train.steps=3", change)
    assert (tmp_path / "run/config.yaml").read_text() == config
    assert named.split(" .")[0] in go("run", "train.steps=3", change, "checkpoint.allow_changes=true")
    assert column(tmp_path / "run", "step") == [1, 2, 3]


@pytest.mark.long
def test_data_is_known_by_its_content(tmp_path, go, on_step):
    go("run", "train.steps=1", "data.shuffle=false")
    moved = (tmp_path / "train.npy").rename(tmp_path / "moved.npy")
    keys = (f"data.path={moved}", "data.shuffle=false")
    assert "optimizer.lr was 0.01 and is 0.02" in go("run", "train.steps=2", "optimizer.lr=0.02", *keys)
    assert column(tmp_path / "run", "lr") == [0.01, 0.02]
    token_file(moved, 20, seed=1)
    with pytest.raises(InputError, match="training data differs"):
        go("run", "train.steps=3", *keys)
    seen = []
    on_step(lambda index, tokens, result: seen.extend(tokens.flatten().tolist()))
    go("run", "train.steps=3", "checkpoint.allow_changes=true", *keys)
    assert seen == np.load(moved)[:48].tolist()


def test_a_field_that_the_first_release_ignored_is_a_change_of_data(tmp_path, go):
    file = tmp_path / "records.jsonl"
    file.write_text('{"prompt": "Tide?", "completion": "Noon."}\n')
    keys = (f"data.path={file}", "model.vocab_size=256", "train.seq_len=64")
    go("run", *keys, "train.steps=1")
    with pytest.raises(InputError, match="training data differs"):
        go("run", *keys, "train.steps=2", "data.fields.as_chat=true")


def test_no_key_loads_weights_of_another_shape(go):
    go("run", "train.steps=1")
    with pytest.raises(InputError, match=r"has shape \[33, 32\] in this model and \[33, 16\]"):
        go("run", "model.dim=32", "checkpoint.allow_changes=true")


@pytest.mark.long
def test_a_new_run_starts_from_another_runs_weights(tmp_path, go):
    go("base", "train.steps=3")
    source = f"checkpoint.init_from={tmp_path / 'base'}"
    assert "lora_a" in go("tuned", source, "lora.rank=2", "run.seed=5", "train.steps=2")
    base, tuned = open_weights(tmp_path / "base"), open_weights(tmp_path / "tuned")
    assert all(torch.equal(read(base, name), read(tuned, name)) for name in base.shapes)
    assert (tuned.step, tuned.progress.num_samples) == (2, 12)
    assert set(tuned.progress.num_updates) == set(tuned.shapes) - set(base.shapes)
    assert set(tuned.progress.num_updates.values()) == {2}
    with pytest.raises(InputError, match="which would start untrained"):
        go("deeper", source, "model.num_layers=3")
    with pytest.raises(InputError, match="which this model has no place for"):
        go("plain", f"checkpoint.init_from={tmp_path / 'tuned'}")
    with pytest.raises(InputError, match="init_from starts a new run"):
        go("base", f"checkpoint.init_from={tmp_path / 'tuned'}")


@pytest.mark.long
def test_each_step_stands_once_after_a_kill_or_damage(tmp_path, go):
    go("whole")
    folder, store = tmp_path / "run", CheckpointStore(tmp_path / "run")
    go("run", "checkpoint.every=2", "train.steps=5")
    store.final(5).rename(store.partial(5))
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "lo')
    flip(store.final(4) / SHARD)
    shown = go("run")
    assert "step-00000004 is damaged" in shown and "Resuming after step 2" in shown
    assert column(folder) == column(tmp_path / "whole")


def test_a_run_that_died_before_any_checkpoint_starts_again_and_says_so(tmp_path, go, on_step):
    on_step(lambda index, tokens, result: 1 / (3 - index))
    with pytest.raises(ZeroDivisionError):
        go("run")
    on_step(lambda index, tokens, result: None)
    assert "starts again from step 1" in go("run")
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("stop_step", [2, 3], ids=["while saving", "between saves"])
@pytest.mark.long
def test_a_signal_saves_its_step(tmp_path, go, on_step, stop_step):
    go("whole")
    supervisor = Supervisor(io.StringIO())
    on_step(lambda index, *_: index == stop_step and setattr(supervisor, "stop_signal", signal.SIGUSR1))
    with pytest.raises(Stopped) as stopped:
        go("run", "checkpoint.every=2", supervisor=supervisor)
    assert stopped.value.signal == signal.SIGUSR1
    assert open_weights(tmp_path / "run").step == len(rows(tmp_path / "run")) == stop_step
    go("run")
    assert column(tmp_path / "run") == column(tmp_path / "whole")


@pytest.mark.parametrize("late", [False, True], ids=["read at once", "read a step late"])
@pytest.mark.parametrize("bad_step", [3, 4], ids=["between saves", "at a save"])
@pytest.mark.long
def test_a_loss_that_is_not_finite_reaches_no_checkpoint(tmp_path, go, on_step, monkeypatch, bad_step, late):
    monkeypatch.setattr("hyperlaunch.train.callbacks.metrics._READ_LATE", ("cpu",) * late)
    on_step(lambda index, tokens, result: index == bad_step and result.loss.fill_(math.nan))
    with pytest.raises(HyperlaunchError, match=f"Step {bad_step} has loss nan"):
        go("run", "checkpoint.every=2")
    assert list(CheckpointStore(tmp_path / "run").steps()) == [2]
    assert column(tmp_path / "run", "step") == list(range(1, bad_step))


def test_weights_that_overflow_reach_no_checkpoint(tmp_path, go):
    go("run", "train.steps=1", "checkpoint.keep=1")
    with pytest.raises(
        HyperlaunchError, match=r"step 2 is not saved.* not finite\. The one of step 1 is whole"
    ):
        go("run", "train.steps=2", "checkpoint.keep=1", "optimizer.lr=1e30", "optimizer.weight_decay=1e30")
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-00000001"]


@pytest.mark.parametrize("max_samples", [None, 4])
@pytest.mark.long
def test_evaluation_counts_each_sample_once(tmp_path, go, max_samples):
    held_out = token_file(tmp_path / "held_out.npy", 13, seed=2)
    keys = (f"data.eval_path={held_out}", f"eval.max_samples={json.dumps(max_samples)}", "eval.every=4")
    go("run", *keys)
    run, count = load_run(tmp_path / "run"), max_samples or 13
    built, saved = model_of(Job(run)), open_weights(tmp_path / "run")
    model = built.module.to_empty(device="cpu")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        (saved.fill if name in saved.shapes else built.fill)(name, (0,) * tensor.dim(), tensor)
    tokens = torch.from_numpy(np.load(held_out)).long()[: 8 * count + 1]
    loss = F.cross_entropy(model(tokens[:-1].view(count, 8)).flatten(0, 1), tokens[1:]).item()
    earlier, last = rows(tmp_path / "run", "eval")
    expected = {"step": 6, "eval_loss": loss, "eval_perplexity": math.exp(loss), "eval_tokens": 8 * count}
    assert last.pop("eval_data_id") == earlier["eval_data_id"]
    assert earlier["step"] == 4 and last == pytest.approx(expected, rel=1e-5)
    assert f"step 6  eval loss {last['eval_loss']:.6f}" in run_here(evaluate_run, run)
    older = load_run(CheckpointStore(tmp_path / "run").final(6))
    assert f"over {8 * count} tokens" in run_here(evaluate_run, older)


def test_eval_needs_no_training_data_and_names_a_changed_model(tmp_path, go):
    go("run", f"data.eval_path={token_file(tmp_path / 'held_out.npy', 6)}", "train.steps=1")
    (tmp_path / "train.npy").unlink()
    run = load_run(tmp_path / "run")
    job = preflight_eval(Job(run), 1)
    shown = run_here(evaluate_run, job)
    assert f"eval loss {rows(tmp_path / 'run', 'eval')[0]['eval_loss']:.6f}" in shown
    assert "Changed" not in shown
    changed = run_here(evaluate_run, job.with_sections(model=replace(run.model, rope_theta=500.0)))
    assert "Changed since the checkpoint: model.rope_theta was 10000.0 and is 500.0" in changed


@pytest.mark.long
def test_an_evaluation_that_a_signal_cut_short_is_made_up(tmp_path, go, on_step):
    keys = (f"data.eval_path={token_file(tmp_path / 'held_out.npy', 13)}", "train.steps=2")
    supervisor = Supervisor(io.StringIO())
    on_step(lambda index, *_: index == 2 and setattr(supervisor, "stop_signal", signal.SIGTERM))
    with pytest.raises(Stopped):
        go("run", *keys, supervisor=supervisor)
    assert open_weights(tmp_path / "run").step == 2 and not (tmp_path / "run/eval.jsonl").exists()
    for _ in range(2):
        go("run", *keys)
    assert [row["step"] for row in rows(tmp_path / "run", "eval")] == [2]


@pytest.mark.long
def test_no_steps_saves_the_initial_weights(tmp_path, go):
    go("whole")
    go("run", "train.steps=0")
    assert list(CheckpointStore(tmp_path / "run").steps()) == [0]
    go("run")
    assert column(tmp_path / "run") == column(tmp_path / "whole")


@pytest.mark.long
def test_traces_cover_the_chosen_steps(tmp_path, go):
    go("run", "profile.steps=[2,4,5]")
    files = sorted((tmp_path / "run/traces").iterdir())
    assert [file.name for file in files] == ["step-2.rank-0.json", "step-4-5.rank-0.json"]
    events = [[event.get("name") for event in json.loads(file.read_text())["traceEvents"]] for file in files]
    assert [names.count("aten::_fused_adamw_") for names in events] == [1, 2]


@pytest.mark.long
def test_tensorboard_gets_every_step(tmp_path, go):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    go("run", "log.tensorboard=true")
    scalars = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == list(enumerate(column(tmp_path / "run"), 1))


def test_a_folder_that_cannot_be_made_is_named(tmp_path, go):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/traces").touch()
    with pytest.raises(HyperlaunchError, match=r"Cannot write .*run/traces.*: File exists"):
        go("run", "profile.steps=[2]")


@pytest.mark.long
def test_a_trace_that_fails_costs_no_checkpoint(tmp_path, go):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/traces").touch()
    with pytest.raises(HyperlaunchError, match="Cannot write"):
        go("run", "train.steps=2", "profile.steps=[2]")
    assert list(CheckpointStore(tmp_path / "run").steps()) == [2]


@pytest.mark.long
def test_a_trace_that_does_not_fit_is_reported_and_removed(tmp_path, go):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, limits[1]))
    try:
        with pytest.raises(HyperlaunchError, match=r"Cannot write .*step-2\.rank-0\.json"):
            go("run", "profile.steps=[2]")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any((tmp_path / "run/traces").iterdir())


@pytest.mark.long
def test_collections_after_the_first_step_leave_out_what_was_there(go, on_step):
    old, is_walked = [], []
    on_step(lambda *_: is_walked.append(any(each is old for each in gc.get_objects())))
    go("run", "train.steps=2")
    assert is_walked == [True, False]


@pytest.mark.long
def test_a_resume_continues_the_same_wandb_run(tmp_path, go, monkeypatch):
    wandb = SimpleNamespace(init=mock.Mock(), Error=ConnectionError)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for steps in (2, 3):
        go("run", "log.wandb_project=demo", f"train.steps={steps}")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first == second and first["project"] == "demo" and first["id"]
    assert [call.args[0] for call in wandb.init.return_value.log.call_args_list] == rows(tmp_path / "run")
    assert wandb.init.return_value.finish.call_args_list == [mock.call(exit_code=0)] * 2
