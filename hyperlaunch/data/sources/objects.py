"""Data at a URL: which objects an entry names, and their copies in the cache.

An object goes by a path, so that the rules for endings, splits and order are those of files:

    s3://bucket/a.jsonl     is listed as     s3:/bucket/a.jsonl
                            and copied to    CACHE/data/v4/objects/DIGEST/s3:/bucket/a.jsonl
"""

import glob
import re
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from hyperlaunch.data.cache import cached
from hyperlaunch.data.progress import progress
from hyperlaunch.errors import InputError
from hyperlaunch.machine.outages import Unreachable, patience_s
from hyperlaunch.machine.urls import Stored, Url

Item = TypeVar("Item")
Result = TypeVar("Result")

_NUM_REQUESTS = 32  # at once
_NUM_DOWNLOADS = 8  # They share the line, and one that gets too little of it times out.
_FIRST_PATIENCE_S = 20.0


@dataclass(frozen=True)
class Object:
    """In the version that the listing showed."""

    url: Url
    stored: Stored

    @property
    def key(self) -> list[Any]:
        return [self.url.text, self.stored.size, self.stored.version]

    def waiting(self, seconds: float | None) -> "Object":
        """For how long its requests wait out an outage. None: as long as any."""
        return replace(self, url=replace(self.url, patience_s=seconds))

    def is_unchanged(self) -> bool:
        now = _one(self.url).get(self.url)
        if now is not None and now != self.stored and now.size == self.stored.size:
            # Some file systems spell a version in one way for an object, and in another in a listing.
            now = replace(self.url, text=f"{glob.escape(self.url.text)}*").glob().get(self.url)
        return now == self.stored


def path_of(url: Url | str) -> Path:
    return Path(str(url))


def url_of(path: Path) -> Url:
    scheme, _, rest = str(path).partition(":/")
    return Url(f"{scheme}://{'/' if scheme in ('file', 'local') else ''}{rest}")


def find_objects(key: str, entry: str) -> dict[Path, Object]:
    """One object, a folder's or a glob's. As on a disk, hidden ones are left out."""
    url = Url.parse(entry, f"{key}=")
    _reach(key, url)
    found = _one(url) or _visible(url, {url / name: stored for name, stored in url.files().items()})
    if not found and re.search(r"[*?[]", entry):
        base = Url(re.split(r"[*?[]", url.text)[0].rpartition("/")[0])
        below = {} if url.name == "**" else (url / "**").glob()
        found = _visible(base, url.glob() | below)
        if not found:
            raise InputError(f"{key}: no object matches {entry}. Check the pattern.")
    if not found or (url.name.endswith(".idx") and url in found):
        # Megatron's tools name a pair of .bin and .idx by the part that they share.
        tokens = _one(Url(url.text.removesuffix(".idx") + ".bin"))
        found = tokens if tokens and _one(_index_of(*tokens)) else found
    if not found:
        raise InputError(f"{key}: {entry} does not exist. Check the URL.")
    return {path_of(each): Object(each, stored) for each, stored in found.items()}


def indexes_of(objects: Sequence[Object]) -> list[Object | None]:
    """Megatron's .idx beside each .bin. A glob such as *.bin has not listed it."""
    bins = [each.url for each in objects if each.url.name.lower().endswith(".bin")]
    found = _one(_index_of(bins[0])) if len(bins) == 1 else {}
    for folder in {url.parent for url in bins} if len(bins) > 1 else ():
        found |= Url(f"{glob.escape(folder.text)}/*.idx").glob()
    indexes = {url: Object(index, found[index]) for url in bins if (index := _index_of(url)) in found}
    return [indexes.get(each.url) for each in objects]


def exists(key: str, url: Url) -> bool:
    _reach(key, url.parent)
    return bool(_one(url))


def _reach(key: str, url: Url) -> None:
    """A wrong endpoint looks like an outage. So only a bucket that has answered before is waited for."""

    def ask(_folder: Path) -> dict[str, Any]:
        _one(replace(url, patience_s=min(_FIRST_PATIENCE_S, patience_s())))
        return {}

    try:
        cached("reached", url.text.split("/")[:3], ask)
    except (InputError, Unreachable) as error:
        raise type(error)(f"{key}: {error}") from None


def download(objects: Sequence[Object], show_progress: bool) -> list[Path]:
    """Only those that the cache lacks in this version."""

    def copy(listed: Object, seconds: float | None) -> Path:
        name, asked = str(path_of(listed.url)), listed.waiting(seconds)

        def build(folder: Path) -> dict[str, Any]:
            (folder / name).parent.mkdir(parents=True)
            with suppress(FileNotFoundError):
                asked.url.download(folder / name, listed.stored.size)
                if (folder / name).stat().st_size == listed.stored.size and asked.is_unchanged():
                    return {}
            raise InputError(f"{listed.url} changed while it was read. Start again when it is complete.")

        file = cached("objects", listed.key, build)[0] / name
        advance(listed.stored.size)
        return file

    with progress("Downloading", sum(each.stored.size for each in objects), show_progress) as advance:
        return concurrently(copy, objects, _NUM_DOWNLOADS)


def concurrently(
    request: Callable[[Item, float | None], Result], items: Sequence[Item], at_once: int = _NUM_REQUESTS
) -> list[Result]:
    """`request` is told how long to wait out an outage. Only this thread waits, so that is reported once."""
    attempts = [(item, Future[Result]()) for item in items]
    pending = deque(attempts)

    def work() -> None:
        with suppress(IndexError):  # None is left.
            while True:
                item, attempt = pending.popleft()
                try:
                    attempt.set_result(request(item, 0.0))
                except BaseException as error:
                    attempt.set_exception(error)

    def result(item: Item, attempt: Future[Result]) -> Result:
        try:
            return attempt.result()
        except Unreachable:
            return request(item, None)

    try:
        # Python would wait for an executor's threads at its exit, so a signal would wait for the downloads.
        for _ in items[:at_once]:
            threading.Thread(target=work, name="objects", daemon=True).start()
        return [result(*each) for each in attempts]
    finally:
        pending.clear()


def _one(url: Url) -> dict[Url, Stored]:
    try:
        return {url: url.stat()}
    except FileNotFoundError:
        return {}


def _index_of(tokens: Url) -> Url:
    return Url(tokens.text[: -len(".bin")] + ".idx")


def _visible(folder: Url, found: dict[Url, Stored]) -> dict[Url, Stored]:
    """That also leaves out a key with `..` in it, and the marks that consoles make for folders."""
    names = {url: url.text.removeprefix(folder.text) for url in found}
    return {url: found[url] for url, name in names.items() if "/." not in name and not name.endswith("/")}
