"""A run folder that is renamed, removed, read-only, or on a mounted bucket."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.run_folder.checkpoint.find import open_newest
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from tests.run_folder.saving import SHARD, alone, flip, read, store_with
from tests.train.runs import column, small_overrides

pytestmark = pytest.mark.usefixtures("eager")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.long
def test_a_renamed_run_keeps_to_its_own_folder(tmp_path, go, on_step):
    go("whole")
    go("other", "run.seed=1", "train.steps=2")
    others, has_tensorboard = [], find_spec("tensorboard") is not None

    def swap(index, tokens, result):
        if index == 3:
            (tmp_path / "run").rename(tmp_path / "renamed")
            others.append(contents((tmp_path / "other").rename(tmp_path / "run")))

    on_step(swap)
    shown = go("run", "checkpoint.every=2", "profile.steps=[4]", f"log.tensorboard={has_tensorboard}")
    assert others == [contents(tmp_path / "run")]
    assert column(tmp_path / "renamed") == column(tmp_path / "whole")
    assert list(CheckpointStore(tmp_path / "renamed").steps()) == [6, 4, 2]
    assert f"The run is in {tmp_path / 'renamed'}." in shown and "/proc/" not in shown


def test_a_run_whose_folder_is_replaced_stops(tmp_path, go, on_step):
    def replace_folder(index, tokens, result):
        if index == 3:
            shutil.rmtree(tmp_path / "run")
            (tmp_path / "run").mkdir()

    on_step(replace_folder)
    with pytest.raises(HyperlaunchError, match=f"folder {tmp_path / 'run'} was removed"):
        go("run")
    assert not os.listdir(tmp_path / "run")


@pytest.mark.ranks
@pytest.mark.slow
def test_a_restart_follows_a_renamed_folder(tmp_path, capfd):
    keys = small_overrides(tmp_path, "run", "train.steps=1000000", "checkpoint.every=5", "log.every=1000000")
    launcher = subprocess.Popen([sys.executable, "-m", "hyperlaunch", *keys], stdout=subprocess.DEVNULL)

    def wait_until(condition):
        while not condition():
            assert launcher.poll() is None
            time.sleep(0.05)

    try:
        wait_until(CheckpointStore(tmp_path / "run").steps)
        folder = (tmp_path / "run").rename(tmp_path / "renamed")
        (tmp_path / "run").mkdir()
        log = folder / "logs/rank0.log"
        os.kill(int(log.read_text().split("process ")[1].split()[0]), signal.SIGKILL)
        wait_until(lambda: "Saved" in log.read_text().partition("Resuming after")[2])
    finally:
        launcher.terminate()
        launcher.wait()
    assert not os.listdir(tmp_path / "run") and not (folder / ".lock").exists()
    assert f"Its log: {log}" in capfd.readouterr().err


def test_checkpoints_that_cannot_be_written_are_found_before_the_first_step(tmp_path, go, on_step):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to("/proc/self")  # Not even root can make a folder there.
    on_step(lambda *_: pytest.fail("A step was taken."))
    with pytest.raises(InputError, match=f"Cannot make a folder in {tmp_path}/run/checkpoints on .*run.dir"):
        go("run")


def refuse_renames(monkeypatch, is_refused):
    rename = os.rename

    def on_bucket(source, target, **options):
        if is_refused(source):
            raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
        rename(source, target, **options)

    monkeypatch.setattr(os, "rename", on_bucket)


def test_a_bucket_that_renames_nothing_is_refused_before_the_first_step(tmp_path, go, on_step, monkeypatch):
    refuse_renames(monkeypatch, os.path.exists)
    on_step(lambda *_: pytest.fail("A step was taken."))
    with pytest.raises(InputError, match=r"Cannot rename a file in .* another file system"):
        go("run")
    assert not os.listdir(tmp_path / "run")


@pytest.mark.long
def test_a_run_lives_on_a_bucket_that_renames_no_folder(tmp_path, go, monkeypatch):
    go("whole")
    refuse_renames(monkeypatch, os.path.isdir)
    store = CheckpointStore(tmp_path / "run")
    go("run", "checkpoint.every=1", "train.steps=4")
    flip(store.final(4) / SHARD)
    assert "Resuming after step 3" in go("run", "checkpoint.keep=0")
    go("run", "checkpoint.resume_from=3", "checkpoint.keep=2")
    names = ["abandoned-1", "damaged-step-00000004", "step-00000003", "step-00000006"]
    assert sorted(os.listdir(store.folder)) == names
    assert contents(store.folder / "abandoned-1/step-00000006")
    assert column(tmp_path / "run") == column(tmp_path / "whole")


class Killed(BaseException):
    pass


@pytest.mark.long
def test_a_kill_at_any_moment_of_a_save_to_a_bucket_leaves_only_whole_checkpoints(tmp_path, monkeypatch):
    refuse_renames(monkeypatch, os.path.isdir)
    found = set()
    for moment in itertools.count():
        store, calls = store_with(tmp_path / str(moment), 1), itertools.count()
        with monkeypatch.context() as patch:
            for name in ("rename", "mkdir", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name), calls, moment))
            try:
                store_with(store.run_dir, 2, keep=1)
                break
            except Killed:
                pass
        saved = open_newest(store, alone())
        assert not store.damaged()
        assert read(saved, "weight").eq(saved.step).all()
        assert sorted(store.folder.iterdir()) == sorted(store.steps().values())
        assert all(Path(folder, "manifest.json").exists() for folder in store.steps().values())
        found.add(tuple(store.steps()))
    assert found == {(1,), (2, 1), (2,)}


def dying(function, calls, moment):
    def call(*arguments, **options):
        if next(calls) >= moment:
            raise Killed
        return function(*arguments, **options)

    return call
