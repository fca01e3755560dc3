"""The cache stays within its bound, and loses nothing that is held or that is not its own."""

import os
import signal
import subprocess
import sys
import time

import pytest

from hyperlaunch.data.cache import cached
from hyperlaunch.errors import InputError
from hyperlaunch.machine import cache

KIB = 1024


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERLAUNCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(cache.BOUND_VARIABLE, f"{35 * KIB / 2**30:.12f}")
    return tmp_path / "cache"


def aged(entry, age_s):
    for each in entry.parent.glob(f"{entry.name}*"):
        os.utime(each, (time.time() - age_s,) * 2)
    return entry


def make(root, name, age_s, inside=None):
    """10 KiB, as a run that has ended left them."""
    file = root / name / inside if inside else root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(bytes(10 * KIB))
    cache.added(root / name)
    return aged(root / name, age_s)


def program(root, number, age_s):
    return make(root, f"programs/{number:064x}", age_s)


def data(key):
    return cached("tokens", key, lambda folder: {"size": (folder / "a").write_bytes(bytes(10 * KIB))})[0]


def end_the_run():
    cache._holds = None


def test_the_least_recently_used_of_any_kind_go_first(root):
    entries = [
        aged(data("old"), 900),
        make(root, f"inductor/{1:016x}", 800, "fxgraph/a"),
        make(root, f"regions/{1:016x}/{1:064x}", 700),
        make(root, f"features/01/{1:030x}", 600),
        program(root, 1, 500),
        aged(data("used again"), 1000),
        program(root, 2, 300),
    ]
    end_the_run()
    data("used again")
    aged(entries[5], time.time() - entries[5].stat().st_mtime + 10)
    end_the_run()
    cache.trim()
    assert [entry.exists() for entry in entries] == [False] * 4 + [True] * 3
    assert len(list(root.glob("data/*/*/*"))) == 2  # the entry and its lock


def test_inductors_files_go_first_once_they_fill_half_of_the_cache_and_no_run_holds_them(root):
    old = program(root, 1, 900)
    for name in "abcd":
        inductor = make(root, f"inductor/{1:016x}", 0, name)
    cache.hold(inductor)
    cache.trim()
    assert inductor.exists() and not old.exists()
    old = program(root, 1, 900)
    end_the_run()
    cache.trim()
    assert old.exists() and not inductor.exists()


def test_what_is_not_an_entry_is_neither_counted_nor_removed(root, tmp_path):
    names = ["notes.txt", "programs/mine.py", "data/train.jsonl", "data/v4/tokens/mine/a", "inductor/ab/c.py"]
    others = [make(root, name, 9000) for name in names]
    outside = make(tmp_path, "outside", 9000, f"{3:064x}")
    (root / "regions").mkdir()
    links = [root / f"regions/{1:016x}", root / f"programs/{9:064x}"]
    for link in links:
        link.symlink_to(outside)
    entries = [program(root, number, 900 - number) for number in range(4)]
    cache.trim()
    assert [entry.exists() for entry in entries] == [False, True, True, True]
    assert all(each.exists() for each in (*others, *links, outside / f"{3:064x}"))


def test_what_a_kill_has_left_goes_too(root, monkeypatch):
    left = [
        make(root, f"data/v4/tokens/{1:032x}.partial", 900, "a"),
        make(root, f"programs/{1:064x}.7.partial", 900),
    ]
    monkeypatch.setenv(cache.BOUND_VARIABLE, "0")
    cache.trim()
    assert not any(each.exists() for each in left)


HOLDER = """
import os, sys
from pathlib import Path
from hyperlaunch.machine.cache import hold

hold(Path(sys.argv[1]))
if os.fork() == 0:
    hold(Path(sys.argv[2]))
    print(os.getpid(), flush=True)
sys.stdin.read()
"""


def test_entries_stay_while_a_run_or_its_fork_lives_and_not_after_a_kill(root, monkeypatch):
    monkeypatch.setenv(cache.BOUND_VARIABLE, "0")
    *held, free = (program(root, number, 900) for number in range(3))
    command = [sys.executable, "-c", HOLDER, *held]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        fork = int(run.stdout.readline())
        for entry in held:
            aged(entry, 900)
        cache.trim()
        assert not free.exists()
        run.kill()
        run.wait()
        cache.trim()
        assert all(entry.exists() for entry in held)
        os.kill(fork, signal.SIGKILL)
        (listed,) = (file for file in root.glob("bound/holds/*") if file != cache._holds.file)
        with listed.open("rb") as file:
            cache.fcntl.flock(file, cache.fcntl.LOCK_SH)  # until the fork is gone
    cache.trim()
    assert not any(entry.exists() for entry in held) and not listed.exists()


def test_a_command_trims_when_it_ends_and_keeps_what_it_used(root):
    entries = [program(root, number, 900 - number) for number in range(5)]
    code = "import sys, pathlib; from hyperlaunch.machine.cache import hold; hold(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, entries[0]], check=True)
    assert [entry.exists() for entry in entries] == [True, False, False, True, True]


def test_no_entry_is_looked_at_by_a_start_or_below_the_bound(root, monkeypatch):
    program(root, 1, 900)
    cache.trim()
    looks, entries = [], cache._entries
    monkeypatch.setattr(cache, "_entries", lambda: looks.append(None) or entries())
    end_the_run()
    data("a")
    cache.trim()
    for key in "bcd":
        data(key)
    assert not looks
    cache.trim()
    assert len(looks) == 1 and not list(root.glob("programs/*"))


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"counted_at": 1e99, "sizes": {"data": "x"}}'])
def test_a_damaged_total_is_counted_again(root, content):
    entries = [program(root, number, 900 - number) for number in range(4)]
    (root / "bound/usage.json").write_bytes(content)
    cache.trim()
    assert [entry.exists() for entry in entries] == [False, True, True, True]


@pytest.mark.parametrize("text", ["10GB", "-1", "nan"])
def test_a_bad_bound_is_refused(monkeypatch, text):
    monkeypatch.setenv(cache.BOUND_VARIABLE, text)
    with pytest.raises(InputError, match=f"HYPERLAUNCH_CACHE_GIB={text} is not a number"):
        data("a")
