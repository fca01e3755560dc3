"""The launcher's answer to SIGTERM, SIGUSR1, SIGHUP and Ctrl-C."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from hyperlaunch.launch.ranks.supervisor import Stopped


class StopSignals:
    """A signal raises `Stopped` at once, except while ranks run: they get the time to save."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.insisted = False
        """Ctrl-C came after an earlier signal: do not wait for the save."""
        self._deferred = False
        self._first_at = 0.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._first_at = number, time.monotonic()
        # A wrapper that forwards Ctrl-C delivers one key press twice.
        elif number == signal.SIGINT and time.monotonic() - self._first_at > 0.3:
            self.insisted = True
        if not self._deferred:
            raise Stopped(self.received)
