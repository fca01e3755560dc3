"""The files of one checkpoint, as one process reads them."""

import os
import re
import shutil
import weakref
from collections.abc import Iterable
from pathlib import Path

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.machine.scratch import new_scratch_folder, remove_own
from hyperlaunch.machine.urls import Place, Url

_OF_A_RANK = re.compile(r"__(\d+)_\d+\.distcp|state-(\d+)\.pt")


class CheckpointFiles:
    """From a bucket, a file that is checked here stays on this disk. Of others, ranges are fetched."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._copies: Path | None = None

    def on_disk(self, name: str) -> Path:
        if isinstance(self.folder, Path):
            return self.folder / name
        if self._copies is None:
            self._copies = new_scratch_folder()
            weakref.finalize(self, remove_own, self._copies, os.getpid())
        copy = self._copies / Path(name).name
        try:
            (self.folder / name).download(copy)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise HyperlaunchError(
                f"Cannot fetch {self.folder / name} into {self._copies}: {error.strerror}. Free some space "
                "there, or set TMPDIR to a folder on a larger disk."
            ) from None
        return copy

    def read(self, name: str, position: int = 0, length: int | None = None) -> bytes:
        has_copy = self._copies is not None and (self._copies / name).exists()
        file = (self._copies if self._copies and has_copy else self.folder) / name
        if isinstance(file, Url):
            return file.read() if length is None else file.read(position, position + length)
        with file.open("rb") as stream:
            stream.seek(position)
            return stream.read(length)

    def free_disk(self) -> None:
        if self._copies is not None:
            shutil.rmtree(self._copies, ignore_errors=True)
            self._copies = None


def share_of(names: Iterable[str], rank: int, num_ranks: int) -> list[str]:
    """The files that a rank checks. They are those that it will read most of, if shards lie in rank order."""
    writers = {name: int(m[1] or m[2]) if (m := _OF_A_RANK.fullmatch(name)) else 0 for name in sorted(names)}
    num_writers = max(writers.values(), default=0) + 1
    return [name for name, writer in writers.items() if writer * num_ranks // num_writers == rank]
