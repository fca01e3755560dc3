"""What a rank's job tells the launcher, and what it hears from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from hyperlaunch.machine.outages import is_waiting


class Stopped(BaseException):
    """The job ended early because of a signal. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = int(signal)


class Supervisor:
    """Plain state, which a thread of the rank reports. No call here blocks or costs a system call."""

    def __init__(self, console: TextIO | None = None) -> None:
        self.console = console
        """The user's terminal, on rank 0 only. Standard output and error go to the rank's log."""
        self.log: Path | None = None
        self.stop_signal: int | None = None
        """This rank's view. Ranks agree on it, save, and raise `Stopped`."""
        self.num_beats = 0
        self.activity: str | None = None

    @property
    def is_busy(self) -> bool:
        return self.activity is not None or is_waiting()

    def beat(self) -> None:
        """A step, or a batch of an evaluation, is done. Before the first, a stop has nothing to save."""
        self.num_beats += 1

    @contextmanager
    def busy(self, activity: str) -> Iterator[None]:
        """Work that may take longer than `launch.timeout_s`, such as compiling or saving, if it moves."""
        before, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = before
