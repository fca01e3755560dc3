"""A folder under TMPDIR that lasts as long as its process. What a killed one leaves, the next one removes."""

import atexit
import fcntl
import os
import shutil
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from hyperlaunch.machine.folders import local_cache_folder

_folders: dict[int, Path] = {}  # by process
_making = threading.Lock()


def new_scratch_folder() -> Path:
    """Empty, and within this process's folder."""
    with _making:
        if os.getpid() not in _folders:
            # Nodes may share TMPDIR, and NFS shows the lock of a folder only to the node that holds it.
            _folders[os.getpid()] = _claim(local_cache_folder(f"scratch-{socket.gethostname()}"))
    return Path(tempfile.mkdtemp(dir=_folders[os.getpid()]))


def remove_own(folder: Path, pid: int) -> None:
    """A forked process inherits what its parent meant to do at the end."""
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


def _claim(top: Path) -> Path:
    top.mkdir(exist_ok=True)
    turn = _lock(top, fcntl.LOCK_EX)  # No one must find a new folder before it is locked.
    try:
        for other in top.iterdir():
            with suppress(OSError):
                os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(other)
        folder = Path(tempfile.mkdtemp(dir=top))
        _lock(folder, fcntl.LOCK_EX)
    finally:
        os.close(turn)
    atexit.register(remove_own, folder, os.getpid())
    return folder


def _lock(folder: Path, how: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
