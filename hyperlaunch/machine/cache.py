"""The bound on the cache folder. The entries that were used longest ago go first, and none that is held.

    hold(entry)     before reading or making it. It stays until this process and its forks have ended.
    added(entry)    after making it
    trim()          once a run has all that it needs, and when a command ends

A holder lists its entries in a file of `holds` that it keeps locked, so a kill frees them too. `usage.json`
has the running total, so the entries are only listed and measured when that is above the bound or old.
A cache that is read-only or has no locks is used as it is, and never trimmed.
"""

import atexit
import fcntl
import json
import logging
import os
import re
import secrets
import shutil
import stat
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import cache_folder

log = logging.getLogger(__name__)

BOUND_VARIABLE = "HYPERLAUNCH_CACHE_GIB"
_DEFAULT_BYTES, _SHARE_OF_DISK = 100 * 2**30, 0.25
_FILL = 0.9  # A trim goes this far below the bound, so that the next is not due at once.
_RECOUNT_AFTER_S = 24 * 3600  # The total lacks what a killed process has left.

# The name of each folder on the way to an entry, and the entry's. Nothing else is counted or removed.
_ENTRIES = {
    "data": (r"v\d+", r"[a-z_]+", "[0-9a-f]{32}"),
    "programs": ("[0-9a-f]{64}",),
    "regions": ("[0-9a-f]{16}", "[0-9a-f]{64}"),
    "features": ("[0-9a-f]{2}", "[0-9a-f]{30}"),
    "inductor": ("[0-9a-f]{16}",),
}
_COMPANIONS = r"(\.lock|(\.\d+)?\.partial|\.[0-9a-f]{8}\.removed)?"


def hold(entry: Path) -> None:
    """`entry` need not exist yet."""
    if entry.is_relative_to(_root()):
        with suppress(OSError):
            _own_holds().add(str(entry.relative_to(_root())))
            os.utime(entry)


def added(entry: Path) -> None:
    if entry.is_relative_to(_root()):
        with suppress(OSError), _usage() as usage:
            usage.sizes[entry.relative_to(_root()).parts[0]] += _size_of(str(entry))


def recount() -> None:
    """The next trim measures all entries. For those that a library has filled."""
    with suppress(OSError), _usage() as usage:
        usage.counted_at = 0.0


def reserve(purpose: str, size: int, most_bytes: int) -> bool:
    """In place of `added`, for a purpose with a bound of its own. False if its held entries leave no room."""

    def take() -> bool:
        with _usage() as usage:
            fits = not usage.is_old and usage.sizes[purpose] + size <= most_bytes
            usage.sizes[purpose] += size if fits else 0
        return fits

    with suppress(OSError):
        if take():
            return True
        with _locked("trim"):
            if take():  # Another rank has made room meanwhile.
                return True
            _remove_oldest(most_bytes - size, purpose)
            return take()
    return False


def trim() -> None:
    with suppress(OSError), _locked("trim"):
        bound = bound_bytes()
        with _usage() as usage:
            _held_entries()
        if (usage.is_old or usage.sizes.total() > bound) and (freed := _remove_oldest(bound)):
            log.info(
                f"Removed {freed / 2**30:,.2f} GiB of unused entries from {_root()}, which keeps "
                f"{bound / 2**30:,.2f} GiB ({BOUND_VARIABLE})."
            )


def trim_in_background() -> None:
    threading.Thread(target=trim, name="trim the cache", daemon=True).start()


def bound_bytes() -> int:
    if not (text := os.environ.get(BOUND_VARIABLE, "").strip()):
        return min(_DEFAULT_BYTES, int(_SHARE_OF_DISK * shutil.disk_usage(_root()).total))
    if not re.fullmatch(r"(\d{1,12}\.?\d*|\.\d+)(e-\d+)?", text):
        raise InputError(f"{BOUND_VARIABLE}={text} is not a number of GiB. Use one such as 100.")
    return int(float(text) * 2**30)


def _root() -> Path:
    return cache_folder("")


def _own_folder() -> Path:
    return cache_folder("bound")


@contextmanager
def _locked(name: str) -> Iterator[None]:
    _own_folder().mkdir(parents=True, exist_ok=True)
    with (_own_folder() / f"{name}.lock").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do: a fork may have the file too.


@dataclass
class _Usage:
    counted_at: float = 0.0
    sizes: Counter[str] = field(default_factory=Counter)

    @property
    def is_old(self) -> bool:
        return abs(time.time() - self.counted_at) > _RECOUNT_AFTER_S


@contextmanager
def _usage() -> Iterator[_Usage]:
    """To read and change. Meanwhile no other process takes a hold."""
    file = _own_folder() / "usage.json"
    with _locked("entries"):
        try:
            stored = json.loads(file.read_bytes())
            usage = _Usage(float(stored["counted_at"]), +Counter(stored["sizes"]))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            usage = _Usage()
        yield usage
        with suppress(OSError):  # A full disk must not keep a trim from making room.
            file.write_text(json.dumps(vars(usage)))


class _Holds:
    """A fork goes on with its parent's: it shares the lock, and adds to the same list."""

    def __init__(self) -> None:
        self.file = _own_folder() / "holds" / f"{secrets.token_hex(16)}.hold"
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.names: set[str] = set()
        bound_bytes()  # A bad one is refused now, and not after the run.
        self._lock = self.file.open("ab", buffering=0)
        weakref.finalize(self, self._lock.close).atexit = False
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.began = self.file.stat().st_mtime

    def is_current(self) -> bool:
        """Not after the cache was moved or deleted."""
        return self.file.is_relative_to(_own_folder()) and self.file.exists()

    def add(self, name: str) -> None:
        if name not in self.names:
            # Opened each time, since NFS shows other machines only what was closed.
            with _locked("entries"), self.file.open("ab") as listed:
                listed.write(f"{name}\n".encode())
            self.names.add(name)


_holds: _Holds | None = None


def _own_holds() -> _Holds:
    global _holds
    if _holds is None or not _holds.is_current():
        with _locked("entries"):
            if _holds is None or not _holds.is_current():  # Else another thread was faster.
                _holds = _Holds()
    return _holds


@atexit.register
def _at_exit() -> None:
    """A long run has used its data until now."""
    with suppress(InputError):
        if _holds is not None and _holds.is_current():
            for name in list(_holds.names):
                with suppress(OSError):
                    os.utime(_root() / name)
            trim()


def _held_entries() -> set[str]:
    """It also clears away the lists of processes that have ended."""
    names: set[str] = set()
    for file in (_own_folder() / "holds").glob("?" * 32 + ".hold"):
        with file.open("rb") as listed:
            try:
                fcntl.flock(listed, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                names.update(listed.read().decode(errors="replace").split())
            else:
                file.unlink()
    return names


@dataclass
class _Entry:
    """With its lock, its drafts, and what an interrupted removal has left."""

    name: str
    purpose: str
    paths: list[str] = field(default_factory=list)
    size: int = 0
    used_at: float = 0.0


def _remove_oldest(most_bytes: int, purpose: str | None = None) -> int:
    """Measure the entries, and bring all, or those of `purpose`, below `most_bytes`. Returns the gain."""
    with _usage() as before:
        pass
    entries, sizes = list(_entries()), Counter[str]()
    for entry in entries:
        sizes[entry.purpose] += entry.size
        # Every run on CPUs uses Inductor's one entry, and adds to it. So it would never be the oldest.
        if entry.purpose == "inductor" and entry.size > most_bytes / 2:
            entry.used_at = 0.0
    entries.sort(key=lambda entry: entry.used_at)
    total = sizes[purpose] if purpose else sizes.total()
    excess = total - _FILL * most_bytes if total > most_bytes else 0
    # A launcher does not hold what its ranks have used, and the same command will want that again.
    began, freed, folders = _own_holds().began, 0, []
    with _usage() as usage:
        held = _held_entries()
        for entry in entries:
            if freed >= excess or entry.used_at >= began:
                break
            if entry.name not in held and purpose in (None, entry.purpose):
                with suppress(OSError):  # It may be another user's.
                    folders += _take_out(entry)
                    freed += entry.size
                    sizes[entry.purpose] -= entry.size
        usage.counted_at, usage.sizes = time.time(), sizes + (usage.sizes - before.sizes)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return freed


def _take_out(entry: _Entry) -> list[Path]:
    """Folders are only renamed, which is quick and leaves no half of an entry. Returns them."""
    folders = []
    for path in map(Path, entry.paths):
        if path.is_dir():
            folders.append(path.rename(_root() / f"{entry.name}.{secrets.token_hex(4)}.removed"))
        else:
            path.unlink(missing_ok=True)
    return folders


def _entries() -> Iterator[_Entry]:
    for purpose, (*on_the_way, last) in _ENTRIES.items():
        folders = [purpose]
        for pattern in on_the_way:
            folders = [f"{folder}/{each.name}" for folder in folders for each in _named(folder, pattern)]
        for folder in folders:
            found: dict[str, _Entry] = {}
            for each in _named(folder, last + _COMPANIONS):
                name = f"{folder}/{each.name.partition('.')[0]}"
                entry = found.setdefault(name, _Entry(name, purpose))
                with suppress(OSError):
                    if not each.name.endswith(".removed"):
                        entry.used_at = max(entry.used_at, each.stat().st_mtime)
                    entry.size += _size_of(each.path)
                    entry.paths.append(each.path)
            yield from found.values()


def _named(folder: str, pattern: str) -> list[os.DirEntry[str]]:
    """We make no links, so none is ours."""
    try:
        with os.scandir(_root() / folder) as found:
            return [each for each in found if re.fullmatch(pattern, each.name) and not each.is_symlink()]
    except OSError:
        return []


def _size_of(path: str) -> int:
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode):
        return found.st_size
    total = 0
    for name in os.listdir(path):
        with suppress(OSError):
            total += _size_of(os.path.join(path, name))
    return total
