"""The main program of a rank: `python -m hyperlaunch.launch.rank MODULE:FUNCTION CONSOLE_FD RANK_FILES`.

It starts before its rank is known, so that its imports overlap the launcher's own. The channel carries
lines of JSON: the assignment and requests to stop come in, reports go out.
"""

import faulthandler
import json
import os
import pkgutil
import queue
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from hyperlaunch.launch.ranks.activity import MainThread
from hyperlaunch.launch.ranks.channel import Channel
from hyperlaunch.launch.ranks.diagnosis import describe_error, in_collective, main_stack, own_line
from hyperlaunch.launch.ranks.forking import RankFiles, fork_ranks
from hyperlaunch.launch.ranks.imports import import_libraries, import_shared
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.launch.ranks.work import join_world, run_entry, stop_on, take_assignment

REPORT_EVERY_S = 0.25


class Reporter(threading.Thread):
    """Tells the launcher what the main thread does, even while that hangs."""

    def __init__(self, channel: Channel, supervisor: Supervisor) -> None:
        super().__init__(name="reporter", daemon=True)
        self.channel, self.supervisor = channel, supervisor
        self._main_thread = MainThread()
        self.assignments: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def run(self) -> None:
        while self.channel.is_open:
            self._report()
            select.select([self.channel], [], [], REPORT_EVERY_S)
            for message in self.channel.receive():
                if "stop" in message:
                    self.supervisor.stop_signal = self.supervisor.stop_signal or message["stop"]
                else:
                    self.assignments.put(message)
        os.killpg(0, signal.SIGKILL)  # The launcher is gone.

    def _report(self) -> None:
        stack = main_stack()
        self._main_thread.look(stack)
        report = {
            "moves": self._main_thread.num_moves,
            "stop": self.supervisor.stop_signal,
            "beats": self.supervisor.num_beats,
            "busy": self.supervisor.is_busy,
            "waiting": in_collective(stack),
            "where": own_line(stack),
        }
        self.channel.send(report)


def _work(entry_name: str, reporter: Reporter, console_fd: int) -> int:
    supervisor = reporter.supervisor
    with supervisor.busy("starting"):
        try:
            import_shared(entry_name)
            entry = pkgutil.resolve_name(entry_name)
        finally:  # A failed import, too, belongs in the rank's log.
            while "imports" in (assignment := reporter.assignments.get()):
                import_libraries(assignment["imports"])
            take_assignment(assignment)
        job, world = join_world(assignment, supervisor, console_fd)
    status = run_entry(entry, job, world, supervisor)
    # Before the return frees the process groups, which may take long and is no silence.
    reporter.channel.send({"end": "stopped" if status else "done", "status": status})
    return status


def main(entry_name: str, console_fd: str, files: str) -> NoReturn:
    supervisor = Supervisor()
    # A scheduler signals every process of a job, not only the launcher.
    stop_on(supervisor, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    ranks = [RankFiles(*each) for each in json.loads(files)]
    if len(ranks) > 1:
        with suppress(Exception):  # It will fail again once there is a log.
            import_shared(entry_name)
    index = fork_ranks(ranks)
    channel = Channel(socket.socket(fileno=ranks[index].channel))
    if index:
        channel.send({"pid": os.getpid()})
    reporter = Reporter(channel, supervisor)
    reporter.start()
    try:
        status = _work(entry_name, reporter, int(console_fd))
    except BaseException as error:
        with suppress(OSError):
            traceback.print_exc()
        # Before this rank's connections close, so that the launcher hears the cause before its echoes.
        channel.send(describe_error(error))
        os._exit(1)  # A clean exit would wait for threads that wait for other ranks.
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
