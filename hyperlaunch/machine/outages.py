"""Which failures of a bucket are waited out, for how long, and what the user hears of each."""

import errno
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hyperlaunch.errors import HyperlaunchError, InputError

log = logging.getLogger(__name__)

PATIENCE_VARIABLE = "HYPERLAUNCH_BUCKET_PATIENCE_S"
_PATIENCE_S = 1800.0
_REPORT_EVERY_S = 30.0
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
_SECRETS = re.compile(r"(?<=/)[^/@]*:.*@|(?<=/)[^/]*@|\?.*", re.DOTALL)

_waits: list[None] = []


class Unreachable(HyperlaunchError):
    """The storage has not answered for as long as one may wait."""


class Housekeeping(threading.Thread):
    """A thread that makes requests all the time, and that no step waits for."""


@contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for a bucket that has its own limit, and so is no hang."""
    if isinstance(threading.current_thread(), Housekeeping):
        yield
        return
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


def is_waiting() -> bool:
    return bool(_waits)


def patience_s() -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or str(_PATIENCE_S)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise InputError(f"{PATIENCE_VARIABLE}={text} is not a number of seconds, such as {_PATIENCE_S:g}.")
    return float(text)


def without_credentials(url: str) -> str:
    """For a message. Whatever could be a secret is left out."""
    return ascii(_SECRETS.sub("", url.strip()))[1:-1]


def no_bucket(opening: str) -> InputError:
    return InputError(f"{opening} is in a bucket that does not exist. Create it, or name another.")


class Outage:
    """The failures of one request to `url`. `given` opens the message of one that lasts."""

    def __init__(self, url: str, given: str, limit_s: float) -> None:
        self._url, self._given, self._limit_s = url, given, limit_s
        self._began = time.monotonic()
        self._failed: float | None = None
        self._reported: float | None = None
        self._pause_s = 0.1

    def wait_out(self, error: Exception) -> None:
        """Returns when it is time to try again."""
        self._raise_if_lasting(error)
        now = time.monotonic()
        if self._failed is None:  # A long transfer may have gone well until shortly before.
            self._failed = max(self._began, now - 60)
        left_s = self._limit_s - (now - self._failed)
        if left_s <= 0:
            raise Unreachable(
                f"{self._given}{self._url} could not be reached for {now - self._began:.0f} s: "
                f"{_reason(error)}. Check the network and the endpoint, and start the same command again."
            ) from None
        if self._reported is None or now - self._reported >= _REPORT_EVERY_S:
            self._reported = now
            log.warning(f"Cannot reach {self._url}: {_reason(error)}. Retrying for up to {left_s:.0f} s.")
        time.sleep(self._pause_s)
        self._pause_s = min(2 * self._pause_s, 3.0)

    def end(self) -> None:
        if self._failed is not None:
            log.info(f"Reached {self._url} again after {time.monotonic() - self._began:.0f} s.")

    def _raise_if_lasting(self, error: Exception) -> None:
        """The clients share no classes of errors, so whatever is not known to last counts as an outage."""
        url, opening = self._url, self._given + self._url
        text = re.sub(r"\w+://\S+", "", f"{type(error).__name__} {error} {error.__cause__}")
        number = error.errno if isinstance(error, OSError) else None
        if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", text):
            raise no_bucket(opening)
        if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
        if isinstance(error, FileExistsError) or "PreconditionFailed" in text:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url) from None
        if number in _DISK_ERRORS:
            raise error
        refusals = r"(No|Partial|Default)Credentials|ProfileNotFound|Forbidden|Authentication|ExpiredToken"
        if isinstance(error, PermissionError) or re.search(refusals, text):
            raise InputError(
                f"{opening} cannot be used with this machine's credentials: {_reason(error)}. Give it ones "
                "that may, as the service's own tools take them, such as in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY."
            ) from None
        is_invalid = number in (errno.EINVAL, errno.EPERM, errno.ENOSYS) or "ParamValidation" in text
        is_misuse = isinstance(error, ValueError | TypeError | NotImplementedError)
        of_one_transfer = r"RequestTimeout|IncompleteBody|BadDigest|InvalidPart\b"
        if (is_invalid or is_misuse) and not re.search(of_one_transfer, text):
            raise InputError(f"{opening} cannot be used: {_reason(error)}. Check the URL.") from None


def _reason(error: Exception) -> str:
    """The first line, without what an endpoint's URL may hold of secrets."""
    unnamed = "no answer in time" if isinstance(error, TimeoutError) else type(error).__name__
    text = getattr(error, "strerror", None) or str(error) or unnamed
    line = re.sub(r"\w+://[^\s\"']+", lambda url: without_credentials(url[0]), str(text).splitlines()[0])
    return line.rstrip(".:")
