"""Where hyperlaunch keeps what it can rebuild."""

import os
import tempfile
from pathlib import Path

from hyperlaunch.errors import InputError


def cache_folder(purpose: str) -> Path:
    """`$HYPERLAUNCH_CACHE/purpose`, by default under the user's cache folder."""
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
