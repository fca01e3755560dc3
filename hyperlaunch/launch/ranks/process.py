"""The launcher's hold on one rank's process."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.activity import ProcessActivity
from hyperlaunch.launch.ranks.channel import Channel
from hyperlaunch.launch.ranks.forking import RankFiles, kill_group_on_close
from hyperlaunch.launch.ranks.round_result import RankState, describe_exit

_LOOK_EVERY_S = 0.5


def open_log(log: Path, rank: int, pid: int) -> BinaryIO:
    """With a heading for this start."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("ab", buffering=0)
        file.write(f"--- rank {rank}, process {pid} on {socket.gethostname()}, {time.ctime()}\n".encode())
    except OSError as error:
        raise HyperlaunchError(f"Cannot write {log}: {error.strerror}.") from None
    return file


class RankProcess:
    """Imports its entry at once, and works once it is assigned a rank. It never outlives the launcher."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self.channel = Channel(ours)
        self._early_output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._files = RankFiles(theirs.detach(), lifeline, os.dup(self._early_output.fileno()))
        self._process: psutil.Process | None = None
        self._rank, self._log, self._saves = -1, Path(os.devnull), True
        self._report: dict[str, Any] = {"stop": None, "beats": 0, "busy": True, "moves": 0}
        self._report |= {"waiting": False, "where": ""}
        self._on_gpu = False
        self._log_file: BinaryIO | None = None
        self._end: dict[str, Any] = {}
        self._idle_s = self._unheard_s = self._ended_s = self._unchecked_s = 0.0

    @property
    def has_started(self) -> bool:
        return self._process is not None

    def start(
        self,
        entry: str,
        environment: Mapping[str, str],
        keep_open: Sequence[int],
        to_fork: Sequence["RankProcess"] = (),
    ) -> None:
        """After its imports the process forks those of `to_fork`, which are then to be adopted."""
        console, files = os.dup(1), [each._files for each in (self, *to_fork)]
        handed = (console, *chain(*files))
        arguments = [entry, str(console), json.dumps(files)]
        self._hold(
            psutil.Popen(
                [sys.executable, "-P", "-u", "-m", "hyperlaunch.launch.rank", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._early_output,
                stderr=subprocess.STDOUT,
                pass_fds=(*handed, *keep_open),
                start_new_session=True,
            )
        )
        kill_group_on_close(self._files.lifeline, self.pid)
        for file in handed:
            os.close(file)

    def adopt(self, timeout_s: float) -> None:
        """Wait until it has been forked, or until it is clear that it will not be."""
        while not self.has_started and self.channel.is_open and wait([self.channel.fileno()], timeout_s):
            for message in self.channel.receive():
                if "pid" in message:
                    self._hold(psutil.Process(message["pid"]))
                elif "end" in message:
                    self._end = message

    def _hold(self, process: psutil.Process) -> None:
        self._process, self.pid, self._activity = process, process.pid, ProcessActivity(process.pid)

    def _exit_code(self, timeout_s: float) -> int | None:
        assert self._process is not None
        with suppress(psutil.TimeoutExpired):
            return self._process.wait(timeout_s)
        return None

    def assign(self, rank: int, log: Path, saves: bool, assignment: Mapping[str, Any]) -> None:
        self._rank, self._log, self._saves = rank, log, saves
        self._on_gpu = assignment["device"] == "cuda"
        # Held open, so that it stays this run's even if the folder is renamed.
        self._log_file = open_log(log, rank, self.pid)
        self.channel.send({**assignment, "log": str(log)})

    def poll(self, elapsed_s: float) -> RankState:
        """The state now, `elapsed_s` after the last call."""
        self._idle_s += elapsed_s
        self._unheard_s += elapsed_s
        self._ended_s += elapsed_s if self._end else 0
        code = self._exit_code(0)  # First: whatever it said before it ended is then in the channel.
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
            os.kill(self.pid, signal.SIGUSR2)
        return running

    def close(self) -> None:
        """End the process and all that it started. One that finished its job may first run its exit hooks."""
        if self._early_output.closed:
            return
        if self.has_started:
            if self._end.get("end") in ("done", "stopped"):
                self._exit_code(60)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._exit_code(60)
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
