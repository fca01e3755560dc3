"""Trackers that fail or stall. wandb is a mock here, whose errors are those of the real one."""

import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.config.stored import from_plain
from hyperlaunch.report import trackers
from hyperlaunch.train.trainer import train
from tests.train.runs import column, run_here, small_run

ROWS = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]


@pytest.fixture
def wandb(monkeypatch):
    library = SimpleNamespace(init=mock.Mock(), __version__="0.32.0", Error=ConnectionError)
    monkeypatch.setitem(sys.modules, "wandb", library)
    return library


@pytest.fixture
def stall(monkeypatch):
    monkeypatch.setattr(trackers, "_START_PATIENCE_S", 0.05)
    monkeypatch.setattr(trackers, "_PATIENCE_S", 0.2)
    test_is_over = threading.Event()
    yield lambda *_, **__: test_is_over.wait() and sys.exit()
    test_is_over.set()


@pytest.fixture
def launch(tmp_path, caplog):
    """Send ROWS to the trackers of the run in `tmp_path`, and return what the user is told."""

    def launch(log=None, folder=None):
        caplog.clear()
        run = from_plain({"run": {"dir": str(tmp_path)}, "log": log or {"wandb_project": "demo"}})
        for tracker in trackers.open_trackers(Job(run), 0, folder):
            for row in ROWS:
                tracker.log(row)
            tracker.close(failed=False)
        return "\n".join(caplog.messages)

    return launch


def ids(wandb):
    return [call.kwargs["id"] for call in wandb.init.call_args_list]


def logged(started):
    return [call.args[0] for call in started.log.call_args_list]


def method(wandb, name):
    return wandb.init if name == "init" else getattr(wandb.init.return_value, name)


@pytest.mark.usefixtures("eager")
def test_a_run_trains_to_its_end_with_both_trackers_broken(tmp_path, wandb, capsys):
    wandb.init.side_effect = ConnectionError("no API key")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    run_here(train, small_run(tmp_path, "run", "log.wandb_project=demo", "log.tensorboard=true"))
    assert len(column(tmp_path / "run")) == 6
    said = capsys.readouterr().out
    assert "no API key" in said and f"TensorBoard ({tmp_path}/run/tensorboard) could not start" in said


@pytest.mark.parametrize("error", [ConnectionError("lost"), SystemExit("lost")])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("init", "could not start"),
        ("define_metric", "could not start"),
        ("log", "failed at step 1"),
        ("finish", "could not finish"),
    ],
)
def test_a_failure_is_reported_once(launch, wandb, name, message, error):
    method(wandb, name).side_effect = error
    (line,) = launch().splitlines()
    assert message in line and "lost" in line and "metrics.jsonl" in line


@pytest.mark.parametrize("name", ["init", "log", "finish"])
def test_a_call_that_never_returns_is_left_behind(launch, wandb, stall, name):
    method(wandb, name).side_effect = stall
    assert "did not finish within 0.2 s" in launch()


def test_tensorboard_on_a_disk_that_hangs_is_left_behind(launch, stall, monkeypatch):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", stall)
    assert "did not finish" in launch({"tensorboard": True})


def test_the_rows_that_wait_are_bounded_and_reported(launch, wandb, stall, monkeypatch):
    monkeypatch.setattr(trackers, "_MAX_BACKLOG", 2)
    monkeypatch.setattr(trackers, "_PATIENCE_S", 0.0)
    wandb.init.side_effect = stall
    late, given_up = launch().splitlines()
    assert "does not answer" in late and "gets none from step 3 on" in given_up


def test_a_deleted_run_is_replaced_once(launch, wandb):
    assert launch() == ""
    started = mock.Mock()
    wandb.init.side_effect = [ConnectionError("Run initialization has timed out"), started, mock.Mock()]
    said = launch()
    assert launch() == ""
    first, refused, second, third = ids(wandb)
    assert first == refused != second == third
    assert first in said and second in said and logged(started) == ROWS


def test_without_the_server_the_rows_are_kept_offline_and_the_id_for_later(launch, wandb):
    launch()
    offline = mock.Mock()
    wandb.init.side_effect = [ConnectionError("down"), ConnectionError("down"), offline, mock.Mock()]
    assert "wandb sync" in launch()
    assert wandb.init.call_args.kwargs["mode"] == "offline" and logged(offline) == ROWS
    launch()
    assert ids(wandb)[-1] == ids(wandb)[0] != ids(wandb)[-2]


@pytest.mark.parametrize(
    ("version", "mode", "continues"),
    [("0.30.0", "offline", False), ("0.30.0", "online", True), ("0.31.0", "offline", True)],
)
def test_a_wandb_that_cannot_resume_offline_gets_a_new_id(launch, wandb, version, mode, continues):
    wandb.__version__, wandb.setup = version, lambda: SimpleNamespace(settings=SimpleNamespace(mode=mode))
    said = launch() + launch()
    assert (len(set(ids(wandb))) == 1) == continues == (not said)


def test_files_go_to_the_folder_that_the_run_holds(launch, wandb, tmp_path):
    (tmp_path / "held").mkdir()
    assert launch({"wandb_project": "demo", "tensorboard": True}, tmp_path / "held") == ""
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")} == {
        "held/wandb_id",
        "held/tensorboard",
    }
    assert wandb.init.call_args.kwargs["dir"] == str(tmp_path / "held")
