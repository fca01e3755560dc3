"""One launch at a time in a run folder."""

import fcntl
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from hyperlaunch.errors import InputError
from hyperlaunch.run_folder.held_folder import HeldFolder, hold_folder, unwritable

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
_DYING_S = 3.0
"""The ranks of a killed launcher hold the lock until they are gone too."""
_LEASE_S = 120.0
"""An NFS server keeps the locks of a dead host until their lease ends, which takes 90 s by default."""
_ABANDONED_S = 60.0
"""Where there are no locks, a holder shows that it lives by touching the file more often than this."""


@contextmanager
def lock_folder(name: Path) -> Iterator[tuple[HeldFolder, int]]:
    """Yields the folder, and the descriptor that holds its lock.

    The kernel frees the lock with the last process that has that open. A launch that wrote nothing else
    leaves no folder behind.
    """
    made = [path for path in (name, *name.parents) if not os.path.exists(path)]
    with ExitStack() as stack:
        stack.callback(_remove_empty, made)
        try:
            descriptor = _acquire(name)
        except OSError as error:
            raise unwritable(name, error) from None
        stack.callback(os.close, descriptor)
        stack.enter_context(_touching(descriptor))
        folder = stack.enter_context(hold_folder(name))
        try:
            yield folder, descriptor
        finally:
            with suppress(OSError):
                (folder.path / LOCK_FILE).unlink()
            if folder.find() != name:
                made.clear()  # What has that name now is someone else's.


def _acquire(folder: Path) -> int:
    file, started, is_announced = folder / LOCK_FILE, time.monotonic(), False
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        # The last holder may have removed the file between our opening and our locking it.
        if _take(descriptor) and _is_same_file(descriptor, file):
            return descriptor
        holder = _holder(descriptor)
        os.close(descriptor)
        waited_s = time.monotonic() - started
        if waited_s > (_DYING_S if _is_alive_here(holder) else _LEASE_S):
            raise InputError(
                f"run.dir={folder} is in use by another launch ({holder}). Stop that one, or choose another "
                "folder."
            )
        if waited_s > _DYING_S and not is_announced:
            is_announced = True
            log.warning(
                f"run.dir={folder} is locked by {holder}. Waiting up to {_LEASE_S:g} s, in case that host "
                "has died and left its lock behind."
            )
        time.sleep(0.1)


def _is_alive_here(holder: str) -> bool:
    match = re.fullmatch(r"process (\d{1,9}) on (.*)", holder)
    return match is not None and match[2] == socket.gethostname() and psutil.pid_exists(int(match[1]))


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # Lustre mounted without `flock`, for one.
        return _take_without_lock(descriptor)
    _sign(descriptor)
    return True


def _take_without_lock(descriptor: int) -> bool:
    if _holder(descriptor) and time.time() - os.fstat(descriptor).st_mtime < _ABANDONED_S:
        return False
    signed = _sign(descriptor)
    time.sleep(0.5)  # Of two launches that start together, the one that wrote last goes on.
    return _holder(descriptor) == signed


def _sign(descriptor: int) -> str:
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, f"{holder}\n".encode(), 0)
    return holder


def _holder(descriptor: int) -> str:
    return os.pread(descriptor, 200, 0).decode(errors="replace").strip()


@contextmanager
def _touching(descriptor: int) -> Iterator[None]:
    done = threading.Event()

    def touch() -> None:
        while not done.wait(_ABANDONED_S / 6):
            with suppress(OSError):
                os.utime(descriptor)

    threading.Thread(target=touch, name="lock", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _is_same_file(descriptor: int, file: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False
