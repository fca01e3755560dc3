"""A process of its own for the user's rewards and environments, and the rank's way to call it.

A thread could not be stopped in a busy loop or a regular expression, and could not use signals. So the calls
run in the main thread of another process, which the rank watches and can kill.
"""

import asyncio
import inspect
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from hyperlaunch.data.printable import printable
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.forking import kill_group_on_close
from hyperlaunch.launch.ranks.round_result import describe_exit
from hyperlaunch.machine.outages import without_credentials
from hyperlaunch.user_code.targets import own_place

_POLL_S = 0.25
_PATIENCE_S = 2.0  # for a process to say where it hangs, or to end
_ASKS_WHERE = signal.SIGUSR2
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)  # A scheduler sends them to every process.


class Call(NamedTuple):
    subject: str  # for messages: "prompts.jsonl:7: the reward my.length"
    method: str  # of the object that the worker serves. It may return an awaitable.
    arguments: tuple[Any, ...] = ()
    seed: int = 0


class BadResult(Exception):
    """What the user's code did wrong, as the end of a sentence about it."""


class Worker:
    """It serves `served`, which is pickled. `beat` is called while it works."""

    def __init__(self, served: object, beat: Callable[[], None]) -> None:
        self._beat = beat
        near, far = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        path = os.pathsep.join(folder or os.getcwd() for folder in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", f"import {__name__} as w; w.serve({far.fileno()})"],
            env={**os.environ, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            pass_fds=(far.fileno(), lifeline),
            start_new_session=True,
        )
        kill_group_on_close(lifeline, self._process.pid)
        os.close(lifeline)
        far.close()
        self._connection = Connection(near.detach())
        self._connection.send(served)
        self._is_idle = True

    def run(self, calls: Sequence[Call], timeout_s: float, limit: str) -> list[Any]:
        """Their results. It raises if none makes progress for `timeout_s`, which the key `limit` has set."""
        if not calls:
            return []
        results: dict[int, Any] = {}
        latest, self._is_idle = 0, False
        try:
            self._connection.send(list(calls))
            while len(results) < len(calls):
                if not self._wait(timeout_s):
                    index, where = self._where_it_hangs()
                    if index is None:
                        index = min(set(range(len(calls))) - results.keys()) if latest in results else latest
                    raise HyperlaunchError(
                        f"{calls[index].subject} has not returned within {timeout_s:g} s.{where} Fix it, or "
                        f"raise {limit}."
                    )
                kind, index, value = self._connection.recv()
                if kind == "failed":
                    raise HyperlaunchError(f"{calls[index].subject} {value}")
                if kind == "done":
                    results[index] = value
                latest = latest if index is None else index
        except (EOFError, OSError):
            self._explain_exit(calls[latest].subject)
        self._is_idle = True
        return [results[index] for index in range(len(calls))]

    def close(self) -> None:
        """It ends what the user's code has started, too."""
        if self._connection.closed:
            return
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE_S if self._is_idle else 0)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._lifeline)

    def _wait(self, timeout_s: float) -> bool:
        """Whether a message came. Time counts by the polls, so a job that is suspended does not run out."""
        waited_s = 0.0
        while waited_s < timeout_s:
            self._beat()
            began = time.monotonic()
            if self._connection.poll(_POLL_S):
                return True
            if self._process.poll() is not None:  # A child of it may hold the connection open.
                raise EOFError
            waited_s += min(time.monotonic() - began, 2 * _POLL_S)
        return False

    def _where_it_hangs(self) -> tuple[int | None, str]:
        self._process.send_signal(_ASKS_WHERE)
        with suppress(EOFError, OSError):
            while self._connection.poll(_PATIENCE_S):
                kind, index, place = self._connection.recv()
                if kind == "stands":
                    return index, f" It stands at {place}." if place else ""
        return None, ""

    def _explain_exit(self, subject: str) -> NoReturn:
        try:
            code = self._process.wait(5 * _PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise HyperlaunchError(f"{subject} has closed files that it did not open. Fix it.") from None
        if -code in (signal.SIGKILL, *_STOP_SIGNALS):  # It came from outside, so a restart may help.
            raise ChildProcessError(f"{subject} was killed by signal {-code}, perhaps for lack of memory.")
        raise HyperlaunchError(f"{subject} ended its process, which {describe_exit(code)}") from None


# What follows runs in the worker.

_rank: Connection | None = None
_running: ContextVar[int | None] = ContextVar("running", default=None)


def still_working() -> None:
    """For a function that bounds its own time: the limit starts again."""
    _tell("working", _running.get())


def _tell(kind: str, index: int | None, value: Any = None) -> None:
    if _rank is not None:
        _rank.send((kind, index, value))


def serve(descriptor: int) -> None:
    global _rank
    _rank = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    signal.signal(_ASKS_WHERE, _say_where)
    _handle_stop_signals(lambda number, frame: None)  # The rank finishes its step first.
    os.register_at_fork(after_in_child=lambda: _handle_stop_signals(signal.SIG_DFL))
    with suppress(EOFError, ConnectionError), asyncio.Runner() as runner:
        served = _rank.recv()
        while True:
            _run(served, _rank.recv(), runner)


def _handle_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _say_where(number: int, frame: FrameType | None) -> None:
    _tell("stands", _running.get(), own_place(traceback.extract_stack(frame)))


def _run(served: object, calls: list[Call], runner: asyncio.Runner) -> None:
    """Plain functions run first, outside the event loop, so that they may start one of their own."""
    waiting = []
    for index, call in enumerate(calls):
        _running.set(index)
        _tell("begun", index)
        _seed(call.seed)
        try:
            result = getattr(served, call.method)(*call.arguments)
        except BaseException as error:
            _fail(index, error)
        if inspect.isawaitable(result):
            waiting.append(_finish(index, result))
        else:
            _tell("done", index, result)
    _running.set(None)
    if waiting:
        runner.run(_all_at_once(waiting))


async def _all_at_once(waiting: Sequence[Awaitable[None]]) -> None:
    _running.set(None)
    await asyncio.gather(*waiting)


async def _finish(index: int, awaitable: Awaitable[Any]) -> None:
    _running.set(index)
    try:
        result = await awaitable
    except BaseException as error:
        _fail(index, error)
    _tell("done", index, result)


def _seed(seed: int) -> None:
    """So that a function which draws numbers gives the same on every layout, and after a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def message_of(error: BaseException) -> str:
    """On one line, and fit to be shown and stored. It may quote the model, or a server's address."""
    said = " ".join(str(error).split()).rstrip(".")
    return printable(re.sub(r"[\w+]+://\S+", lambda url: without_credentials(url[0]), said[:500]))


def what_it_raised(error: BaseException) -> str:
    """The end of a sentence about the user's code."""
    place, said = own_place(traceback.extract_tb(error.__traceback__)), message_of(error)
    return f"raised {type(error).__name__}{f' at {place}' if place else ''}{f': {said}' if said else ''}."


def _fail(index: int, error: BaseException) -> NoReturn:
    if isinstance(error, BadResult):
        text = str(error)
    elif isinstance(error, HyperlaunchError):
        text = f"failed: {error}"
    else:
        text = what_it_raised(error)
    _tell("failed", index, text)
    os._exit(1)
