"""Tell long work from a hang. Loading, compiling and saving may take any time, as long as something moves.

Processor time alone proves nothing: a host that waits for its GPU spins.
"""

import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import psutil

from hyperlaunch.machine.outages import is_waiting

# Below these, it is a loop that polls, an idle worker or a progress bar.
_LEAST_THREAD_S = 0.002
_LEAST_CHILDREN_S = 0.05
_LEAST_BYTES = 64 << 10


class MainThread:
    """Inside a rank: counts how often its main thread has computed its way to another line.

    A request to a bucket counts too. It has a limit of its own, and says what it waits for.
    """

    def __init__(self) -> None:
        self.num_moves = 0
        self._clock = time.pthread_getcpuclockid(threading.main_thread().ident or 0)
        self._stack: Hashable = None
        self._cpu_s = 0.0

    def look(self, stack: Hashable) -> None:
        cpu_s = time.clock_gettime(self._clock)
        has_computed = stack != self._stack and cpu_s - self._cpu_s >= _LEAST_THREAD_S
        self.num_moves += has_computed or is_waiting()
        self._stack, self._cpu_s = stack, cpu_s


class ProcessActivity:
    """From outside a rank, or from one thread of it: its files, and its children, such as compilers."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._num_bytes, self._children_s, self._own_s = 0, 0.0, 0.0

    def has_worked(self, count_own_time: bool) -> bool:
        """Since the last call."""
        num_bytes, children_s, own_s = self._num_bytes, self._children_s, self._own_s
        with suppress(psutil.Error):
            self._measure(psutil.Process(self._pid))
        return (
            self._num_bytes - num_bytes >= _LEAST_BYTES
            or self._children_s - children_s >= _LEAST_CHILDREN_S
            or (count_own_time and self._own_s > own_s)
        )

    def _measure(self, process: psutil.Process) -> None:
        own = process.cpu_times()
        self._own_s = own.user + own.system
        # A process's times go on to hold those of the children that it has waited for.
        living = sum(sum(child.cpu_times()[:4]) for child in process.children(recursive=True))
        self._children_s = own.children_user + own.children_system + living
        with suppress(AttributeError, OSError):  # Only Linux has these counters.
            files = process.io_counters()
            self._num_bytes = files.read_chars + files.write_chars + files.read_bytes
            if self._pid == os.getpid():  # Looking for children reads a file for each process of the machine.
                self._num_bytes -= int(Path("/proc/thread-self/io").read_text().split()[1])
