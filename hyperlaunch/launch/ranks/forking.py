"""A node's first rank imports torch and then forks the others, which so start with all of it in place.

    launcher --start--> first rank --fork--> middle --fork--> the other ranks
                                             (exits, and Linux hands its children to the launcher)

The launcher itself is not forked, since it has threads and may have asked the driver for its GPUs.
"""

import ctypes
import fcntl
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")


class RankFiles(NamedTuple):
    """The descriptors that are one rank's own."""

    channel: int
    lifeline: int
    output: int


def adopt_orphans(adopts: bool) -> bool:
    """In the launcher. Returns whether the system can."""
    return sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, adopts, 0, 0, 0)


def fork_ranks(ranks: Sequence[RankFiles]) -> int:
    """In the first rank. Returns in each rank, with its index, and leaves it only its own files.

    Where a fork is unsafe the others' channels just close, and the launcher starts them itself.
    """
    index = _fork(len(ranks)) if len(ranks) > 1 and _is_safe() else 0
    if index:
        os.setsid()
        kill_group_on_close(ranks[index].lifeline, os.getpid())
        os.dup2(ranks[index].output, 1)
        os.dup2(ranks[index].output, 2)
        os.environ["LOCAL_RANK"] = str(index)
        if "RANK" in os.environ:
            os.environ["RANK"] = str(index)
    for files in (*ranks[:index], *ranks[index + 1 :]):
        for file in files:
            os.close(file)
    return index


def _is_safe() -> bool:
    """A child would lose any other thread, and could not use a GPU whose driver its parent has opened."""
    with os.scandir("/proc/self/fd") as files:
        uses_gpu = any(os.path.realpath(file).startswith(_GPU_FILES) for file in files)
    return threading.active_count() == 1 and not uses_gpu


def _fork(num_ranks: int) -> int:
    # Python warns of the threads of numpy's BLAS, which ends them for a fork and starts them again.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if middle := os.fork():
            os.waitpid(middle, 0)
            return 0
    middle = os.getpid()
    for index in range(1, num_ranks):
        if os.fork() == 0:
            while os.getppid() == middle:
                time.sleep(0.001)
            return index
    os._exit(0)


def kill_group_on_close(read_end: int, group: int) -> None:
    """Have Linux kill a process group when the pipe's only writer, the launcher, ends in any way.

    Unlike PR_SET_PDEATHSIG this reaches a rank's children, such as compilers. Elsewhere the rank does it
    itself when its channel closes.
    """
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
