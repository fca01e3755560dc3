"""Local paths: where caches lie, what cannot be one, and writing a file whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hyperlaunch.errors import InputError
from hyperlaunch.machine.outages import without_credentials
from hyperlaunch.machine.urls import is_url


def refuse_url(given: str, path: str | os.PathLike[str], or_hub_id: bool = False) -> None:
    """As a path, `s3://bucket/x` is the local folder `./s3:/bucket/x`. `given` opens the message."""
    text = os.fspath(path)
    if not is_url(text):
        return
    hub_id = ", or a hub id such as OWNER/NAME" if or_hub_id else ""
    raise InputError(
        f"{given}{without_credentials(text)} is a URL, and only a local path will do here. "
        f"Name a path on a disk or on a mounted bucket{hub_id}."
    )


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write to. What is there at the end replaces `file`, whole or not at all."""
    draft = file.with_name(f"{file.name}.{os.getpid()}.partial")
    try:
        yield draft
        if draft.exists():
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(file)
    finally:
        with suppress(OSError):
            draft.unlink()


def cache_folder(purpose: str) -> Path:
    """`$HYPERLAUNCH_CACHE/purpose`, by default under the user's cache folder."""
    refuse_url("HYPERLAUNCH_CACHE=", os.environ.get("HYPERLAUNCH_CACHE", ""))
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expanduser(os.environ.get("HYPERLAUNCH_CACHE") or f"{user_cache}/hyperlaunch"), purpose
    )


def local_cache_folder(purpose: str) -> Path:
    """A folder on this machine's own disk. It holds code, so only this user may write there."""
    folder = Path(tempfile.gettempdir(), f"hyperlaunch-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
        raise InputError(
            f"Another user can write to {folder}. Remove it, or set TMPDIR to a folder of yours."
        )
    return folder / purpose
