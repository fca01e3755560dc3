"""Where hyperlaunch keeps what it can rebuild."""

import os
from pathlib import Path


def cache_folder(purpose: str) -> Path:
    """`$HYPERLAUNCH_CACHE/purpose`, by default under the user's cache folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expanduser(os.environ.get("HYPERLAUNCH_CACHE") or f"{user_cache}/hyperlaunch"), purpose
    )
