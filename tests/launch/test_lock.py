import errno
import fcntl
import os
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.run_folder import lock
from hyperlaunch.run_folder.lock import lock_folder
from tests.launch.launchers import eventually


def test_a_folder_is_locked_under_any_of_its_names_until_it_is_released(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_DYING_S", 0)
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("run")
    with lock_folder(tmp_path / "run"):
        for _ in range(2):  # A refused launch leaves the lock as it is.
            with pytest.raises(InputError, match="in use by another launch"), lock_folder(tmp_path / "link"):
                pass
    with lock_folder(tmp_path / "link"):
        pass
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize("name", ["file", "file/run"])
def test_a_file_in_the_way_is_bad_input(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match=r"run\.dir=.* cannot be written"), lock_folder(tmp_path / name):
        pass
    assert (tmp_path / "file").read_text() == "mine"


def test_a_renamed_folder_leaves_the_lock_under_its_old_name_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_DYING_S", 0)
    first = lock_folder(tmp_path / "run")
    first.__enter__()
    (tmp_path / "run").rename(tmp_path / "old")
    with lock_folder(tmp_path / "run"):
        first.__exit__(None, None, None)
        assert not (tmp_path / "old/.lock").exists()
        with pytest.raises(InputError, match="in use by another launch"), lock_folder(tmp_path / "run"):
            pass


@pytest.mark.parametrize(
    ("holder", "freed_at_s", "waited_s"),
    [
        ("process 7 on dead-host", 90, 90),
        (f"process 99999999 on {socket.gethostname()}", 90, 90),
        ("process 7 on live-host", None, 120),
        (f"process {os.getpid()} on {socket.gethostname()}", None, 3),
    ],
    ids=["a dead host", "this host before it rebooted", "a live host", "a live process here"],
)
def test_a_lock_is_awaited_for_as_long_as_nfs_keeps_it(
    tmp_path, monkeypatch, caplog, holder, freed_at_s, waited_s
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    with (tmp_path / ".lock").open("w") as held:
        print(holder, file=held, flush=True)
        fcntl.flock(held, fcntl.LOCK_EX)

        def sleep(seconds):
            clock.now += seconds
            if freed_at_s and clock.now >= freed_at_s:
                fcntl.flock(held, fcntl.LOCK_UN)

        clock.sleep = sleep
        monkeypatch.setattr(lock, "time", clock)
        outcome = nullcontext() if freed_at_s else pytest.raises(InputError, match=holder)
        with outcome, lock_folder(tmp_path):
            assert f"process {os.getpid()} " in (tmp_path / ".lock").read_text()
    assert clock.now == pytest.approx(waited_s, abs=0.2)
    assert caplog.text.count("Waiting up to 120 s") == (waited_s > 3)


def test_a_file_system_without_locks_holds_one_launch_too(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(lock, "_DYING_S", 0)
    file = tmp_path / ".lock"
    file.write_text("process 7 on dead-host")
    os.utime(file, (0, 0))
    with lock_folder(tmp_path), pytest.raises(InputError, match=f"in use .*process {os.getpid()} "):
        lock_folder(tmp_path).__enter__()
    assert not file.exists()


def test_a_holder_keeps_its_file_fresh(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_ABANDONED_S", 0.06)
    with lock_folder(tmp_path):
        os.utime(tmp_path / ".lock", (0, 0))
        assert eventually(lambda: (tmp_path / ".lock").stat().st_mtime > 0)
