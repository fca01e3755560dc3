"""MLflow with its local store, and W&B offline. Both libraries are the real ones."""

import json
import math
import shutil
import socket
import sqlite3
import threading
from pathlib import Path

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.report import mlflow_writer, trackers
from hyperlaunch.report.texts import Texts
from hyperlaunch.run_folder.step_log import StepLog
from hyperlaunch.train.trainer import train
from tests.train.runs import column, run_here, small_run

pytestmark = pytest.mark.slow(shares="libraries")

ANSWERS = [{"prompt": "1 + 1", "answer": "<b>2</b>", "reward": 1.0}]


@pytest.fixture(autouse=True)
def sealed_off(tmp_path, monkeypatch):
    """No library reports to its makers, or finds the settings of the user."""
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "HOME": tmp_path / "home",
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "NO_PROXY": "127.0.0.1",
        "TOKEN": "hunter2-token",
    }.items():
        monkeypatch.setenv(name, str(value))


_empty_store = []


@pytest.fixture
def client(tmp_path, tmp_path_factory, sealed_off):
    """Making a store takes seconds, so the first is copied."""
    import mlflow

    if not _empty_store:
        _empty_store.append(tmp_path_factory.mktemp("store") / "empty.db")
        mlflow.MlflowClient(f"sqlite:///{_empty_store[0]}").search_experiments()
    with sqlite3.connect(_empty_store[0]) as empty, sqlite3.connect(tmp_path / "mlflow.db") as own:
        empty.backup(own)
    return mlflow.MlflowClient()


def launch(steps, *overrides, key="log.mlflow_experiment", goes_back=False, row=None, between=None):
    """Write these steps to the folder `run` and its tracker, as a run that has resumed before them."""
    Path("run").mkdir(exist_ok=True)
    job = Job(compose(["run.dir=run", f"{key}=demo", *overrides]))
    (tracker,) = trackers.open_trackers(job, steps.start - 1, goes_back=goes_back)
    file = StepLog(Path("run/metrics.jsonl"), steps.start - 1)
    for step in steps:
        values = {"step": step, "loss": 1 / step, **(row or {})}
        file.append(values)
        tracker.log(values)
        if between:
            between(tracker, step)
    tracker.close(failed=False)


def runs(client):
    return client.search_runs([client.get_experiment_by_name("demo").experiment_id])


def history(client, run, name="loss"):
    return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))


def losses(last):
    return [(step, 1 / step) for step in range(1, last + 1)]


@pytest.mark.usefixtures("eager")
def test_a_run_and_its_resume_are_one_mlflow_run(tmp_path, client):
    keys = "log.mlflow_experiment=demo", f"data.eval_path={tmp_path}/train.npy", "eval.every=2"
    for steps in (4, 6):
        run_here(train, small_run(tmp_path, "run", *keys, f"train.steps={steps}"))
    (run,) = runs(client)
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert history(client, run) == list(enumerate(column(tmp_path / "run"), 1))
    assert [step for step, _ in history(client, run, "eval_loss")] == [2, 4, 6]
    assert (run.data.params["train.steps"], run.data.tags["now.train.steps"]) == ("4", "6")


def test_steps_that_are_computed_again_are_sent_once(client):
    launch(range(1, 6))
    launch(range(3, 9))
    (run,) = runs(client)
    assert history(client, run) == losses(8)


def test_steps_that_are_computed_with_other_settings_go_to_a_new_run(client):
    launch(range(1, 4))
    launch(range(4, 6), "optimizer.lr=0.5", row={"loss": 9.0})
    assert len(runs(client)) == 1
    launch(range(4, 7), "optimizer.lr=0.1")
    diverged = [*losses(3), (4, 9.0), (5, 9.0)]
    assert sorted(history(client, run) for run in runs(client)) == [losses(6), diverged]


def test_a_run_that_goes_back_or_was_deleted_gets_a_new_one_with_its_history(client):
    launch(range(1, 6))
    launch(range(3, 4), goes_back=True)
    assert sorted(history(client, run) for run in runs(client)) == [losses(3), losses(5)]
    for run in runs(client):
        client.delete_run(run.info.run_id)
    launch(range(4, 5))
    assert [history(client, run) for run in runs(client)] == [losses(4)]


def test_mlflow_gets_odd_names_and_values_and_texts_but_no_secret(client, caplog, tmp_path):
    args = f"data.args={{token:'${{oc.env:TOKEN}}',long:{'x' * 7000}}}"
    odd = {"pass@1 (%)": 0.5, "../up": 2, "grad_norm": math.nan}

    def answer(tracker, step):
        tracker.log_texts(Texts(step, "answers", ANSWERS))

    launch(range(1, 2), "data._target_=mine.Data", args, row=odd, between=answer)
    (run,) = runs(client)
    assert not [record for record in caplog.records if record.name.startswith("hyperlaunch")]
    assert run.data.params["data.args.token"] == "${oc.env:TOKEN}"
    assert math.isnan(run.data.metrics.pop("grad_norm"))
    assert run.data.metrics == {"loss": 1.0, "pass_1 ___": 0.5, "_../up": 2}
    (table,) = tmp_path.glob("mlruns/**/answers/step-00000001.json")
    assert json.loads(table.read_text())["data"] == [["1 + 1", "<b>2</b>", 1.0]]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_rows_of_an_outage_are_sent_after_it(client, caplog, monkeypatch):
    monkeypatch.setattr(mlflow_writer, "_SEND_EVERY_S", 0.0)
    monkeypatch.setattr(mlflow_writer, "_RETRY_EVERY_S", 0.0)
    log_batch, calls = type(client).log_batch, []

    def flaky(self, *args, **options):
        calls.append(None)
        if len(calls) != 4:
            log_batch(self, *args, **options)
        if len(calls) in (3, 4):  # The first of these has arrived, and only its answer is lost.
            raise ConnectionError("down")

    monkeypatch.setattr(type(client), "log_batch", flaky)
    launch(range(1, 9))
    assert history(client, *runs(client)) == losses(8)
    assert sum("takes no rows" in message for message in caplog.messages) == 1


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("listens", [False, True])
def test_a_dead_or_silent_server_stops_no_run(tmp_path, client, monkeypatch, capsys, listens):
    monkeypatch.setattr(trackers, "_PATIENCE_S", 0.5 if listens else 30.0)
    with socket.socket() as server, monkeypatch.context() as patch:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{server.getsockname()[1]}")
        run_here(train, small_run(tmp_path, "run", "log.mlflow_experiment=demo"))
        server.close()
        for thread in threading.enumerate():
            if thread.name.startswith("MLflow"):
                thread.join(60)
    said = capsys.readouterr().out
    assert len(column(tmp_path / "run")) == 6 and "may lack rows" in said and "hunter2" not in said
    run_here(train, small_run(tmp_path, "run", "log.mlflow_experiment=demo", "train.steps=7"))
    assert history(client, *runs(client)) == list(enumerate(column(tmp_path / "run"), 1))


def wandb_records(file):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with a header of 7 bytes for each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pending)
            pending = b""


def test_wandb_offline_gets_the_rows_of_a_resume_and_no_secret(tmp_path, caplog):
    import wandb

    caplog.set_level("INFO", "hyperlaunch")

    def answer(tracker, step):
        tracker.log_texts(Texts(step, "answers", ANSWERS))

    keys = "data._target_=mine.Data", "data.args={token:'${oc.env:TOKEN}'}"
    try:
        launch(range(1, 3), *keys, key="log.wandb_project", between=answer)
        shutil.move("run/wandb", "first")  # Its folders are named by the second.
        launch(range(3, 5), *keys, key="log.wandb_project")
    finally:
        wandb.teardown()
    said = {record.message for record in caplog.records if record.name.startswith("hyperlaunch")}
    assert said == {
        f"W&B logs offline. `wandb sync` uploads the offline-run folders in {tmp_path}/run/wandb."
    }
    files = sorted(tmp_path.glob("**/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert {each.run.run_id for each in records if each.HasField("run")} == {Path("run/wandb_id").read_text()}
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == losses(4)
    assert [row["step"] for row in rows if any(name.startswith("answers") for name in row)] == [1, 2]
    assert b"${oc.env:TOKEN}" in files[0].read_bytes()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
