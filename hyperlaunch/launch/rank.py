"""The main program of a rank: `python -m hyperlaunch.launch.rank MODULE:FUNCTION CONSOLE_FD RANK_FILES`.

It starts before its rank is known, so that its imports overlap the launcher's own. The channel carries
lines of JSON: the assignment and requests to stop come in, reports go out.
"""

import faulthandler
import io
import json
import os
import pkgutil
import queue
import select
import signal
import socket
import sys
import sysconfig
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NoReturn

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks import out_of_memory
from hyperlaunch.launch.ranks.activity import MainThread
from hyperlaunch.launch.ranks.channel import Channel
from hyperlaunch.launch.ranks.forking import RankFiles, fork_ranks
from hyperlaunch.launch.ranks.imports import import_libraries, import_shared
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor

REPORT_EVERY_S = 0.25
# The launcher finds silent ranks, and names the cause. A collective's own limit is for when that fails too.
# It must outlast the first step, in which each stage of a pipeline waits while the ones before it tune
# kernels.
_LEAST_COLLECTIVE_TIMEOUT_S = 1800.0
# A rank whose innermost line lies in one of these is taken to wait for another.
WAITING_PACKAGES = tuple(Path(__file__).parents[1] / name for name in ("distributed", "engine"))
_COLLECTIVE_CODE = ("/torch/distributed/", "/torch/cuda/", *(f"{folder}/" for folder in WAITING_PACKAGES))
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), "<")

Stack = tuple[tuple[CodeType, int], ...]  # each function and its line, the innermost first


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
        stack = _main_stack()
        self._main_thread.look(stack)
        report = {
            "moves": self._main_thread.num_moves,
            "stop": self.supervisor.stop_signal,
            "beats": self.supervisor.num_beats,
            "busy": self.supervisor.activity is not None,
            "waiting": _in_collective(stack),
            "where": _place(stack),
        }
        self.channel.send(report)


class _Terminal(io.FileIO):
    """A closed terminal or pipe must not keep the run from saving."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data)
        return len(data)


def _main_stack() -> Stack:
    """It holds no frames: one would keep a function's tensors alive after the function has returned."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(top)) if top else ()


def _in_collective(stack: Stack) -> bool:
    file = stack[0][0].co_filename if stack else ""
    return any(part in file for part in _COLLECTIVE_CODE) and "/torch/distributed/checkpoint/" not in file


def _place(stack: Stack) -> str:
    """The innermost line of the user's code, else the innermost line."""
    places = [f"{code.co_filename}:{line} in {code.co_name}" for code, line in stack]
    own = (place for place in places if not place.startswith(_LIBRARIES))
    return next(own, places[0] if places else "its exit")


def _is_cut_off(error: BaseException | None) -> bool:
    """Whether the error may be a mere echo of another rank's."""
    if error is None:
        return False
    stack = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))[::-1]
    echo = isinstance(error, RuntimeError) and _in_collective(stack)
    return echo or isinstance(error, ConnectionError) or _is_cut_off(error.__cause__)


def _describe(error: BaseException) -> dict[str, Any]:
    if isinstance(error, HyperlaunchError) and not _is_cut_off(error):
        return {"end": "refused", "status": error.exit_status, "message": str(error)}
    first_line = str(error).strip().partition("\n")[0][:500]
    return {
        "end": "cut_off" if _is_cut_off(error) else "crashed",
        "status": 1,
        "message": f"failed: {type(error).__name__}: {first_line}",
        "detail": "".join(traceback.format_exception(error))[-20_000:],
    }


def _work(entry_name: str, reporter: Reporter, console_fd: int) -> int:
    supervisor = reporter.supervisor
    with supervisor.busy("starting"):
        try:
            import_shared(entry_name)
            from hyperlaunch.config.stored import from_launcher
            from hyperlaunch.distributed.world import World

            entry = pkgutil.resolve_name(entry_name)
        finally:  # A failed import, too, belongs in the rank's log.
            while "imports" in (assignment := reporter.assignments.get()):
                import_libraries(assignment["imports"])
            os.environ.update(assignment["environment"])
            with open(assignment["log"], "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        if os.environ["RANK"] == "0":
            terminal = io.BufferedWriter(_Terminal(console_fd, "w"))
            supervisor.console = io.TextIOWrapper(
                terminal, sys.stdout.encoding, "replace", line_buffering=True
            )
        job = from_launcher(assignment)
        run = job.recipe
        world = World.join(assignment["device"], max(_LEAST_COLLECTIVE_TIMEOUT_S, 3 * run.launch.timeout_s))
    status = 0
    try:
        entry(job, world, supervisor)
    except Stopped as stopped:
        status = 128 + stopped.signal
    except Exception as error:
        if not out_of_memory.is_out_of_memory(error):
            raise
        traceback.print_exc()
        advice = out_of_memory.advice(error, run.pass_config, run.train.micro_batch_size)
        raise HyperlaunchError(advice) from None
    finally:
        if supervisor.console:
            supervisor.console.flush()
    world.close()
    # Before the return frees the process groups, which may take long and is no silence.
    reporter.channel.send({"end": "stopped" if status else "done", "status": status})
    return status


def main(entry_name: str, console_fd: str, files: str) -> NoReturn:
    supervisor = Supervisor()

    def ask_to_stop(number: int, frame: FrameType | None) -> None:
        supervisor.stop_signal = supervisor.stop_signal or number

    # A scheduler signals every process of a job, not only the launcher.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, ask_to_stop)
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
        channel.send(_describe(error))
        os._exit(1)  # A clean exit would wait for threads that wait for other ranks.
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
