"""Objects behind a URL such as s3://bucket/key, reached through fsspec.

An outage is waited out and reported. What waiting cannot cure becomes one message. A missing object raises
FileNotFoundError, as a file does. A `Url` holds only its text, so it may be pickled, and used after a fork.
"""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hyperlaunch.errors import HyperlaunchError, InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE_VARIABLE = "HYPERLAUNCH_BUCKET_PATIENCE_S"
_PATIENCE_S = 1800.0
_FIRST_PATIENCE_S = 20.0  # A wrong endpoint looks like an outage.
_REPORT_EVERY_S = 30.0
_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 60.0, 1e6
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_MAY_NAME_A_USER = ("abfs", "abfss", "az", "sftp", "ssh", "hdfs", "webhdfs", "smb")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
# One slash is enough, since `Path` drops the second. fsspec chains schemes, as in `simplecache::s3://`.
_URL = re.compile(r"\s*[A-Za-z][\w+.:-]+:/")
_SECRETS = re.compile(r"(?<=/)[^/@]*:.*@|(?<=/)[^/]*@|\?.*", re.DOTALL)

# By process. Those of a parent stay here after a fork: freeing one would close the parent's connections.
_filesystems: dict[tuple[int, str], Any] = {}


class Unreachable(HyperlaunchError):
    """The storage has not answered for as long as one may wait."""


def is_url(path: object) -> bool:
    return _URL.match(str(path)) is not None


def without_credentials(url: str) -> str:
    """For a message. Whatever could be a secret is left out."""
    return ascii(_SECRETS.sub("", url.strip()))[1:-1]


@dataclass(frozen=True)
class Stored:
    size: int
    version: str
    """It changes when the object does."""


@dataclass(frozen=True, order=True)
class Url:
    text: str
    patience_s: float | None = field(default=None, compare=False)
    """How long a call waits out an outage. None: as the environment says."""

    @classmethod
    def parse(cls, text: str, given: str = "") -> "Url":
        """Check what a user wrote, without any import or request. `given` opens the message."""
        shown = given + without_credentials(text)
        match = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://(([^/]*).*)", text.strip())
        if match is None or not match[2].strip("/") or "::" in match[2].partition("[")[0]:
            raise InputError(f"{shown} is not a URL such as s3://bucket/key.")
        scheme, rest, host = match[1].lower(), match[2], match[3]
        has_password = re.match(r"[^/@]*:(?!\d+/).*@", rest)
        if has_password or ("@" in host and scheme not in _MAY_NAME_A_USER) or re.search(r"\?.*=", rest):
            raise InputError(
                f"{shown} was given with credentials or a query, which would be stored with the run. Leave "
                "them out, and give credentials as the service's own tools take them, such as in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if {".", ".."} & set(rest.split("/")) or "//" in rest.rstrip("/"):
            raise InputError(f"{shown} has an empty part, or . or .. as one. Write the key in full.")
        return cls(f"{scheme}://{rest.rstrip('/')}")

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.text}/{name}", self.patience_s)

    @property
    def scheme(self) -> str:
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        above = self.text.rpartition("/")[0]
        return self if above.endswith("/") else Url(above, self.patience_s)

    def check(self, given: str = "") -> None:
        """A command's first request, which fails soon if the extra, the keys or the bucket are missing."""

        def list_once(fs: Any, path: str, **options: Any) -> None:
            fs.ls(path, detail=False, **options)

        try:
            self._call(list_once, given=given, patience_s=min(_FIRST_PATIENCE_S, patience_s()))
        except FileNotFoundError:
            return

    def stat(self) -> Stored:
        info = self._call(lambda fs, path, **options: fs.info(path, **options))
        if info["type"] == "directory":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.text)
        return _stored(info)

    def files(self) -> dict[str, Stored]:
        """All objects below this one, by their names relative to it."""

        def find(fs: Any, path: str, **options: Any) -> dict[str, Stored]:
            found = fs.find(path, detail=True, **options).items()
            below = {name[len(path) + 1 :]: info for name, info in found if name.startswith(f"{path}/")}
            return {name: _stored(below[name]) for name in sorted(below) if name and not name.endswith("/")}

        try:
            return self._call(find)
        except FileNotFoundError:
            return {}

    def glob(self) -> dict["Url", Stored]:
        """The objects that this pattern matches, in the order of their names."""

        def match(fs: Any, path: str, **options: Any) -> dict[Url, Stored]:
            start = self.text.removesuffix(path)
            found = sorted(fs.glob(path, detail=True, **options).items())
            return {Url(start + name): _stored(info) for name, info in found if info["type"] != "directory"}

        return self._call(match)

    def read(self, start: int | None = None, end: int | None = None) -> bytes:
        size = (end or 0) - (start or 0)
        return self._call(lambda fs, path, **more: fs.cat_file(path, start=start, end=end, **more), size)

    def write(self, content: bytes) -> None:
        self._call(lambda fs, path, **options: fs.pipe_file(path, content, **options), len(content))

    def create(self, content: bytes) -> bool:
        """Write unless the object exists. `content` must be unique: it tells whether a retry has won."""
        try:
            self._call(lambda fs, path, **options: fs.pipe_file(path, content, mode="create", **options))
        except FileExistsError:
            try:
                return self.read() == content
            except FileNotFoundError:
                return False
        return True

    def download(self, file: Path, size: int | None = None) -> None:
        """A failure may leave a part in `file`. See `folders.replacing`."""
        size = self.stat().size if size is None else size
        self._call(lambda fs, path, **options: fs.get_file(path, str(file), **options), size)

    def upload(self, file: Path) -> None:
        self._call(lambda fs, path, **options: fs.put_file(str(file), path, **options), file.stat().st_size)

    def copy(self, target: "Url", size: int = 0) -> None:
        """Within one bucket."""
        self._call(lambda fs, path, **options: fs.cp_file(path, target._open()[1], **options), size)

    def remove(self, names: Iterable[str]) -> None:
        """Remove the objects of these names below this one. One that is gone already is no failure."""
        for name in names:
            try:
                (self / name)._call(lambda fs, path, **options: fs.rm_file(path, **options))
            except FileNotFoundError:
                continue

    def _open(self, given: str = "") -> tuple[Any, str]:
        """This process's file system, and the path in it."""
        try:
            import fsspec

            kind = fsspec.get_filesystem_class(self.scheme)
        except ImportError as error:
            extra = _EXTRAS.get(self.scheme)
            fix = f"Run: pip install 'hyperlaunch[{extra}]'" if extra else f"{str(error).rstrip('.')}."
            raise InputError(f"{given}{self} needs a package that is not installed. {fix}") from None
        except ValueError:
            raise InputError(
                f"{given}{self} has a scheme that fsspec does not know. Use one such as s3, gs or az."
            ) from None
        key = os.getpid(), "/".join(self.text.split("/")[:3])
        if key not in _filesystems:
            _filesystems[key] = _connect(self)
        return _filesystems[key], kind._strip_protocol(self.text)

    def _call(
        self, request: Callable[..., T], size: int = 0, given: str = "", patience_s: float | None = None
    ) -> T:
        outage = _Outage(self, given, self.patience_s if patience_s is None else patience_s)
        timeout_s = _TIMEOUT_S + max(size, 0) / _SLOWEST_BYTES_PER_S
        while True:
            try:
                fs, path = self._open(given)
                # fsspec can end a call only of a file system that is asynchronous, as all buckets are.
                result = request(fs, path, **({"timeout": timeout_s} if fs.async_impl else {}))
            except HyperlaunchError:
                raise
            except Exception as error:
                _raise_if_lasting(error, self, given)
                outage.wait(error)
                if isinstance(error, TimeoutError):
                    timeout_s *= 2
            else:
                outage.end()
                return result


def patience_s() -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or str(_PATIENCE_S)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise InputError(f"{PATIENCE_VARIABLE}={text} is not a number of seconds, such as {_PATIENCE_S:g}.")
    return float(text)


class _Outage:
    """The failures of one call."""

    def __init__(self, url: Url, given: str, limit_s: float | None) -> None:
        self._url, self._given = url, given
        self._limit_s = patience_s() if limit_s is None else limit_s
        self._began: float | None = None
        self._reported: float | None = None
        self._pause_s = 0.1

    def wait(self, error: Exception) -> None:
        now = time.monotonic()
        self._began = now if self._began is None else self._began
        if now - self._began >= self._limit_s:
            raise Unreachable(
                f"{self._given}{self._url} could not be reached for {now - self._began:.0f} s: "
                f"{_reason(error)}. Check the network and the endpoint, and start the same command again."
            ) from None
        if self._reported is None or now - self._reported >= _REPORT_EVERY_S:
            self._reported = now
            log.warning(
                f"Cannot reach {self._url}: {_reason(error)}. "
                f"Retrying for up to {self._limit_s - (now - self._began):.0f} s."
            )
        time.sleep(self._pause_s)
        self._pause_s = min(2 * self._pause_s, 3.0)

    def end(self) -> None:
        if self._began is not None:
            log.info(f"Reached {self._url} again after {time.monotonic() - self._began:.0f} s.")


def _connect(url: Url) -> Any:
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if url.scheme in ("file", "local"):
        options["auto_mkdir"] = True
    if _EXTRAS.get(url.scheme) != "s3":
        return fsspec.url_to_fs(url.text, **options)[0]
    # The client's own retries are silent, so it gets few.
    users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    config = {"retries": {"mode": "standard", "total_max_attempts": 2}, **users}
    fs = fsspec.filesystem(url.scheme, config_kwargs=config, **options)
    fs.retries = 1
    return fs


def _raise_if_lasting(error: Exception, url: Url, given: str) -> None:
    """The clients share no classes of errors, so whatever is not known to last counts as an outage."""
    text = f"{type(error).__name__} {error} {error.__cause__}"
    if re.search("NoSuchBucket|ContainerNotFound|bucket does not exist", text):
        raise InputError(f"{given}{url} is in a bucket that does not exist. Create it, or name another.")
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url.text) from None
    if isinstance(error, FileExistsError) or "PreconditionFailed" in text:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url.text) from None
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        raise error
    is_refused = re.search(r"(No|Partial|Default)Credentials|ProfileNotFound|Forbidden|Authentication", text)
    if isinstance(error, PermissionError) or is_refused:
        raise InputError(
            f"{given}{url} cannot be used with this machine's credentials: {_reason(error)}. Give it ones "
            "that may, as the service's own tools take them, such as in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        ) from None
    is_invalid = isinstance(error, OSError) and error.errno in (errno.EINVAL, errno.EPERM, errno.ENOSYS)
    is_misuse = isinstance(error, ValueError | TypeError | NotImplementedError) or "ParamValidation" in text
    if (is_invalid and not re.search("RequestTimeout|IncompleteBody|BadDigest", text)) or is_misuse:
        raise InputError(f"{given}{url} cannot be used: {_reason(error)}. Check the URL.") from None


def _reason(error: Exception) -> str:
    """The first line, without what an endpoint's URL may hold of secrets."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    line = re.sub(r"\w+://[^\s\"']+", lambda url: without_credentials(url[0]), str(text).splitlines()[0])
    return line.rstrip(".:")


def _stored(info: dict[str, Any]) -> Stored:
    marks = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
    return Stored(int(info["size"]), next((str(info[mark]) for mark in marks if info.get(mark)), ""))
