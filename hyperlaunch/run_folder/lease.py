"""One launch at a time in a bucket, which has no locks.

    RUN_DIR/.lease/7      who holds it. The highest number counts

The holder writes its object anew every few seconds. Another launch watches that by its own clock, so clocks
need not agree, and takes over by creating the next number, which a conditional put lets only one do. A holder
that was merely cut off must then write no more, so it reads the lease before each attempt at a write.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.outages import Housekeeping, waiting
from hyperlaunch.machine.urls import Url

log = logging.getLogger(__name__)

LEASE_FOLDER = ".lease"
_RENEW_S = 3.0
_ABANDONED_S = 20.0
_LOOK_EVERY_S = 0.25
_MOST_BYTES = 4096  # A range takes one request, and a whole object two.


class LeaseLost(HyperlaunchError):
    pass


@dataclass(frozen=True)
class _Holder:
    token: str = ""
    host: str = "an unknown host"
    pid: int = 0
    machine: str = ""
    renewed_at: float = 0.0

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def has_died_here(self) -> bool:
        if not self.machine or self.machine != _machine():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


class Lease:
    """Every rank of a launch has one with the same `token`. The first rank takes it."""

    def __init__(self, run_dir: Url) -> None:
        self.token = secrets.token_hex(16)
        self.loss: LeaseLost | None = None
        """Once a check has failed."""
        self._run_dir, self._folder = run_dir, run_dir / LEASE_FOLDER
        self._released = threading.Event()
        self._renewing: threading.Thread | None = None

    @property
    def fenced(self) -> Url:
        """The run's URL, through which nothing is written without the lease."""
        return replace(self._run_dir, before_write=self.check)

    def check(self) -> None:
        _, holder = _read(self._folder)
        if holder is None or holder.token != self.token:
            cause = f"Another launch ({holder}) has taken it" if holder else "It was removed or taken"
            self.loss = LeaseLost(
                f"This launch has lost run.dir={self._run_dir}, and writes no more. {cause} while this one "
                "ran, or was cut off from the bucket. Start the same command again once no other is running."
            )
            raise self.loss

    def take(self) -> None:
        own = _Holder(self.token, socket.gethostname(), os.getpid(), _machine(), time.time())
        with waiting():
            while True:
                number = self._wait_until_free() + 1
                if (self._folder / str(number)).create(own.to_bytes()):
                    if _read(self._folder) == (number, own):
                        break
                    self._folder.remove([str(number)])  # Others have gone past that number meanwhile.
        self._renewing = Housekeeping(target=self._renew, args=(number, own), name="lease", daemon=True)
        self._renewing.start()
        self._folder.remove(str(earlier) for earlier in _sizes(self._folder) if earlier < number)

    def release(self) -> None:
        if self._renewing is not None:
            self._released.set()
            self._renewing.join()
            with suppress(LeaseLost):
                (self.fenced / LEASE_FOLDER).remove_folder()

    def _wait_until_free(self) -> int:
        """Returns the highest number so far."""
        seen, silent_s = None, 0.0
        while True:
            asked = time.monotonic()
            number, holder = _read(self._folder)
            if holder is None or holder.has_died_here():
                return number
            if seen is None:
                log.warning(
                    f"run.dir={self._run_dir} is leased to {holder}. Waiting up to {_ABANDONED_S:g} s, in "
                    "case that has died."
                )
            elif holder != seen:
                raise InputError(
                    f"run.dir={self._run_dir} is in use by another launch ({holder}). Stop that one, or "
                    "choose another URL."
                )
            elif silent_s >= _ABANDONED_S:
                return number
            seen = holder
            time.sleep(_LOOK_EVERY_S)
            silent_s += min(time.monotonic() - asked, 1.0)  # In an outage, the holder cannot write either.

    def _renew(self, number: int, own: _Holder) -> None:
        file = self.fenced / LEASE_FOLDER / str(number)
        while self.loss is None and not self._released.wait(_RENEW_S):
            with suppress(HyperlaunchError):  # The next checkpoint meets the same failure, and reports it.
                file.write(replace(own, renewed_at=time.time()).to_bytes())


def seems_leased(run_dir: Url) -> bool:
    """For display. Unlike all that decides who writes, this compares two machines' clocks."""
    _, holder = _read(run_dir / LEASE_FOLDER)
    is_recent = holder is not None and time.time() - holder.renewed_at < 3 * _ABANDONED_S
    return is_recent and holder is not None and not holder.has_died_here()


def _sizes(folder: Url) -> dict[int, int]:
    return {int(name): x.size for name, x in folder.files().items() if name.isascii() and name.isdigit()}


def _read(folder: Url) -> tuple[int, _Holder | None]:
    sizes = _sizes(folder)
    if not (number := max(sizes, default=0)):
        return 0, None
    try:
        content = (folder / str(number)).read(0, _MOST_BYTES) if sizes[number] else b""
        return number, _Holder(**json.loads(content))
    except FileNotFoundError:
        return number, None
    except (ValueError, TypeError):  # Half written, or of a later release.
        return number, _Holder()


def _machine() -> str:
    """The same wherever a process id means the same process. Empty if that cannot be known."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
