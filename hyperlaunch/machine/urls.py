"""Objects behind a URL such as s3://bucket/key, reached through fsspec.

An outage is waited out and reported. What waiting cannot cure becomes one message. A missing object raises
FileNotFoundError, as a file does. A `Url` holds only its text, so it may be pickled, and used after a fork.
"""

import errno
import io
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, TypeVar

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.outages import Outage, no_bucket, patience_s, waiting, without_credentials

T = TypeVar("T")

_FIRST_PATIENCE_S = 20.0  # A wrong endpoint looks like an outage.
_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 30.0, 1e6  # at the first attempt. One that takes longer doubles the limit
_MOST_REQUESTS = 32
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_MAY_NAME_A_USER = ("abfs", "abfss", "az", "sftp", "ssh", "hdfs", "webhdfs", "smb")
# One slash is enough, since `Path` drops the second. fsspec chains schemes, as in `simplecache::s3://`.
_URL = re.compile(r"\s*[A-Za-z][\w+.:-]+:/")

# By process. Those of a parent stay here after a fork: freeing one would close the parent's connections.
_filesystems: dict[tuple[int, str], Any] = {}


def is_url(path: object) -> bool:
    return _URL.match(str(path)) is not None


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
    before_write: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    """It may raise, before each attempt to change an object through this URL or one made from it."""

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
        if not host and scheme in _EXTRAS:  # as from s3://$UNSET/key. The client would take key for one
            raise InputError(f"{shown} names no bucket. Write it as {scheme}://BUCKET/KEY.")
        if host and scheme == "file":
            raise InputError(f"{shown} needs a whole path, as in file:///PATH. Or leave out file://.")
        if {".", ".."} & set(rest.split("/")) or "//" in rest.rstrip("/"):
            raise InputError(f"{shown} has an empty part, or . or .. as one. Write the key in full.")
        return cls(f"{scheme}://{rest.rstrip('/')}")

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return replace(self, text=f"{self.text}/{name}")

    @property
    def scheme(self) -> str:
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        above = self.text.rpartition("/")[0]
        return self if above.endswith("/") else replace(self, text=above)

    def check(self, given: str = "") -> None:
        """A command's first request, which fails soon if the extra, the keys or the bucket are missing."""

        def list_once(fs: Any, path: str, **options: Any) -> None:
            fs.ls(path, detail=False, **options)

        try:
            replace(self, patience_s=min(_FIRST_PATIENCE_S, patience_s()))._call(list_once, given=given)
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

    def children(self) -> list["Url"]:
        try:
            paths = self._call(lambda fs, path, **options: set(fs.ls(path, detail=False, **options)) - {path})
        except FileNotFoundError:
            return []
        return sorted(self / path.rstrip("/").rpartition("/")[2] for path in paths)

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
        self._put_bytes(content, if_absent=False)

    def create(self, content: bytes) -> bool:
        """Write unless the object exists. `content` must be unique: it tells whether a retry has won."""
        if self._put_bytes(content, if_absent=True):
            return True
        try:
            return self.read() == content
        except FileNotFoundError:
            return False

    def download(self, file: Path, size: int | None = None) -> None:
        """A failure may leave a part in `file`. See `folders.replacing`."""
        size = self.stat().size if size is None else size
        self._call(lambda fs, path, **options: fs.get_file(path, str(file), **options), size)

    def upload(self, file: Path, if_absent: bool = False) -> bool:
        """Returns whether it has written."""

        def put(fs: Any, path: str, **options: Any) -> None:
            try:
                fs.put_file(str(file), path, **options)
            except FileNotFoundError as error:
                if not file.exists():
                    raise
                # A large file goes up in parts, which a server may forget in an outage.
                raise ConnectionError("the server has lost the upload") from error

        return self._put(put, file.stat().st_size, if_absent)

    def copy(self, target: "Url", size: int = 0) -> None:
        """Within one bucket."""
        source = self._open()[1]
        target._put(lambda fs, path, **options: fs.cp_file(source, path, **options), size, False)

    def remove(self, names: Iterable[str]) -> None:
        """Remove the objects of these names below this one. One that is gone already is no failure."""

        def remove_one(name: str) -> None:
            with suppress(FileNotFoundError):
                (self / name)._call(lambda fs, path, **options: fs.rm_file(path, **options), writes=True)

        names = list(names)
        with ThreadPoolExecutor(_MOST_REQUESTS // 2) as pool:
            list((pool.map if len(names) > 1 else map)(remove_one, names))

    def remove_folder(self) -> None:
        self.remove(self.files())
        fs, path = self._open()
        if not fs.async_impl:  # It has real folders.
            with suppress(OSError):
                fs.rmdir(path)

    # These read as a `Path` does, so that the readers of a run's files take either.

    def read_bytes(self) -> bytes:
        return self.read()

    def open(self, mode: str) -> IO[bytes]:
        assert mode == "rb"
        return io.BytesIO(self.read())

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def _kind(self) -> str | None:
        try:
            return self._call(lambda fs, path, **options: fs.info(path, **options))["type"]
        except FileNotFoundError:
            return None

    def _put_bytes(self, content: bytes, if_absent: bool) -> bool:
        try:
            return self._put(
                lambda fs, at, **more: fs.pipe_file(at, content, **more), len(content), if_absent
            )
        except FileNotFoundError:  # For some clients this is the first sign, since a listing is just empty.
            raise no_bucket(self.text) from None

    def _put(self, put: Callable[..., Any], size: int, if_absent: bool) -> bool:
        """An object appears whole or not at all."""

        def request(fs: Any, path: str, **options: Any) -> None:
            if fs.async_impl and if_absent:
                try:
                    return put(fs, path, mode="create", **options)
                except OSError as error:
                    if error.errno != errno.ENOSYS:  # Some servers that speak S3 have no conditional put.
                        raise
            if if_absent and self.exists():
                raise FileExistsError(path)
            if fs.async_impl:
                return put(fs, path, **options)
            # On a file system, as behind sftp://, a reader could find a part of the file.
            draft = f"{path}.{os.getpid()}.partial"
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            put(fs, draft)
            fs.mv(draft, path)

        try:
            self._call(request, size, writes=True)
        except FileExistsError:
            return False
        return True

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

    def _call(self, request: Callable[..., T], size: int = 0, writes: bool = False, given: str = "") -> T:
        outage = Outage(self.text, given, patience_s() if self.patience_s is None else self.patience_s)
        timeout_s = _TIMEOUT_S + max(size, 0) / _SLOWEST_BYTES_PER_S
        with waiting():
            while True:
                if writes and self.before_write:
                    self.before_write()
                try:
                    fs, path = self._open(given)
                    # fsspec can end a call only of a file system that is asynchronous, as all buckets are.
                    result = request(fs, path, **({"timeout": timeout_s} if fs.async_impl else {}))
                except HyperlaunchError:
                    raise
                except Exception as error:
                    outage.wait_out(error)
                    if isinstance(error, TimeoutError):
                        timeout_s *= 2
                else:
                    outage.end()
                    return result


Place = Path | Url


def place_of(text: str, given: str = "") -> Place:
    """A path or a URL, as a user or a stored config writes it."""
    if not is_url(text):
        return Path(text)
    url = Url.parse(text, given)
    return Path(url.text.removeprefix("file://")) if url.text.startswith("file:///") else url


def _connect(url: Url) -> Any:
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if _EXTRAS.get(url.scheme) != "s3":
        return fsspec.url_to_fs(url.text, **options)[0]
    # The client's own retries are silent, so it gets few. Its own limit would never let a slow bucket answer.
    config = {"retries": {"mode": "standard", "total_max_attempts": 2}, "read_timeout": 300}
    config["max_pool_connections"] = _MOST_REQUESTS
    config |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    fs = fsspec.filesystem(url.scheme, config_kwargs=config, **options)
    fs.retries = 1
    return fs


def _stored(info: dict[str, Any]) -> Stored:
    marks = (
        "ETag",
        "etag",
        "generation",
        "mtime",
        "LastModified",
        "Last-Modified",
        "last_modified",
        "created",
    )
    return Stored(int(info["size"]), next((str(info[mark]) for mark in marks if info.get(mark)), ""))
