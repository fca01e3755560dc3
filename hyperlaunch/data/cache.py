"""Folders that are built once, by whichever process comes first, and never change after."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from hyperlaunch.errors import InputError
from hyperlaunch.machine.cache import added, hold
from hyperlaunch.machine.folders import cache_folder

FORMAT_VERSION = 4
"""Raise it when the files of an entry change, or the tokens that the same input gives."""

_CLOCK_TICK_S = 0.02


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def cached(kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder for `key` and the facts that `build` returned when it filled it."""
    folder = cache_folder("data") / f"v{FORMAT_VERSION}" / kind / digest_of(key)
    hold(folder)
    if (facts := _facts(folder)) is not None:
        return folder, facts
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (facts := _facts(folder)) is None:
                for stale in (folder, partial):
                    shutil.rmtree(stale, ignore_errors=True)
                partial.mkdir()
                try:
                    facts = build(partial)
                    _seal(partial, facts)
                    partial.rename(folder)
                    added(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the data cache in {folder.parent}: {error.strerror}. "
            "Make room, or set HYPERLAUNCH_CACHE to another folder."
        ) from None
    return folder, facts


def stamp(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    """Differs after any write to the files: a tool can put back the time of modification, not of change."""
    try:
        stats = [(str(file), file.stat()) for file in files]
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check the file.") from None
    # A second write within one tick of the file system's clock would leave the same times.
    if abs(time.time() - max(stat.st_ctime for _, stat in stats)) < _CLOCK_TICK_S:
        time.sleep(_CLOCK_TICK_S)
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def mapped(file: Path, dtype: DTypeLike) -> np.ndarray:
    """A file of an entry as an array. An empty one cannot be mapped."""
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)


def _seal(folder: Path, facts: dict[str, Any]) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    (folder / "entry.json").write_text(
        json.dumps({"version": FORMAT_VERSION, "sizes": sizes, "facts": facts})
    )
    for file in (*files, folder / "entry.json"):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def _facts(folder: Path) -> dict[str, Any] | None:
    """None for an entry that is missing, or that a cleaner of old files has eaten into."""
    try:
        entry = json.loads((folder / "entry.json").read_text())
        whole = all((folder / name).stat().st_size == size for name, size in entry["sizes"].items())
        return entry["facts"] if whole and entry["version"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError):
        return None
