"""The launcher's hold on one rank's process."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.activity import ProcessActivity
from hyperlaunch.launch.ranks.channel import Channel
from hyperlaunch.launch.ranks.round_result import RankState, describe_exit

_LOOK_EVERY_S = 0.5


class RankProcess:
    """Imports `entry` at once, and works once it is assigned a rank. It never outlives the launcher."""

    def __init__(self, entry: str, environment: Mapping[str, str], keep_open: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        console = os.dup(1)
        self.channel = Channel(ours)
        self._early_output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        arguments = [entry, str(theirs.fileno()), str(console)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "hyperlaunch.launch.rank", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._early_output,
            stderr=subprocess.STDOUT,
            pass_fds=(theirs.fileno(), lifeline, console, *keep_open),
            start_new_session=True,
        )
        self.pid = self._process.pid
        _kill_group_on_close(lifeline, self.pid)
        theirs.close()
        os.close(lifeline)
        os.close(console)
        self._rank, self._log, self._saves = -1, Path(os.devnull), True
        self._report: dict[str, Any] = {"stop": None, "beats": 0, "busy": True, "moves": 0}
        self._report |= {"waiting": False, "where": ""}
        self._activity, self._on_gpu = ProcessActivity(self.pid), False
        self._log_file: BinaryIO | None = None
        self._end: dict[str, Any] = {}
        self._idle_s = self._unheard_s = self._ended_s = self._unchecked_s = 0.0

    def assign(self, rank: int, log: Path, saves: bool, assignment: Mapping[str, Any]) -> None:
        self._rank, self._log, self._saves = rank, log, saves
        self._on_gpu = assignment["device"] == "cuda"
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            # Held open, so that it stays this run's even if the folder is renamed.
            self._log_file = log.open("ab", buffering=0)
            heading = f"--- rank {rank}, process {self.pid} on {socket.gethostname()}, {time.ctime()}\n"
            self._log_file.write(heading.encode())
        except OSError as error:
            raise HyperlaunchError(f"Cannot write {log}: {error.strerror}.") from None
        self.channel.send({**assignment, "log": str(log)})

    def poll(self, elapsed_s: float) -> RankState:
        """The state now, `elapsed_s` after the last call."""
        self._idle_s += elapsed_s
        self._unheard_s += elapsed_s
        self._ended_s += elapsed_s if self._end else 0
        code = self._process.poll()  # First: whatever it said before it ended is then in the channel.
        for message in self.channel.receive():
            self._unheard_s = 0.0
            if "end" in message:
                self._end = message
                continue
            signs = ("beats", "busy", "moves") if message["busy"] else ("beats", "busy")
            if any(message[sign] != self._report[sign] for sign in signs):
                self._idle_s = 0.0
            self._report = message
        if code is not None and not self._end:
            self._end = {"end": "died", "status": 1, "message": describe_exit(code)}
        report = self._report
        if report["busy"] and not self._end:
            self._look_for_work(elapsed_s)
        may_be_killed = report["stop"] is not None and not (self._saves and report["beats"])
        return RankState(
            self._rank,
            str(self._log),
            self._idle_s,
            self._unheard_s,
            report["waiting"],
            report["where"],
            may_be_killed,
            ended_s=self._ended_s,
            **(self._end or {"status": 128 + report["stop"] if may_be_killed else 0}),
        )

    def log_stacks(self) -> bool:
        """Have a rank that still runs write where its threads stand. Says whether there was one."""
        if running := self._rank >= 0 and not self._end:
            self._process.send_signal(signal.SIGUSR2)
        return running

    def close(self) -> None:
        """End the process and all that it started. One that finished its job may first run its exit hooks."""
        if self._early_output.closed:
            return
        if self._end.get("end") in ("done", "stopped"):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(60)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        with self._early_output as early, suppress(OSError), self._log_file or open(os.devnull, "wb") as log:
            early.seek(0)
            if output := early.read():
                log.write(b"--- printed during its imports:\n" + output)
        self.channel.close()
        os.close(self._lifeline)

    def _look_for_work(self, elapsed_s: float) -> None:
        self._unchecked_s += elapsed_s
        if self._idle_s < _LOOK_EVERY_S or self._unchecked_s < _LOOK_EVERY_S:
            return
        self._unchecked_s = 0.0
        # One long call that holds the interpreter lock keeps the reports back. On a GPU it may be a launch
        # that spins.
        is_held_back = self._unheard_s >= _LOOK_EVERY_S and not self._on_gpu
        if self._activity.has_worked(count_own_time=is_held_back):
            self._idle_s = self._unheard_s = 0.0


def _kill_group_on_close(read_end: int, group: int) -> None:
    """Have Linux kill a process group when the pipe's only writer, the launcher, ends in any way.

    Unlike PR_SET_PDEATHSIG this reaches a rank's children, such as compilers. Elsewhere the rank does it
    itself when its channel closes.
    """
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
