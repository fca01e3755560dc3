"""The folders in RUN_DIR/checkpoints. Each appears and disappears by one rename, so a kill leaves no half.

step-00000500             whole when it was written
.step-00000600.partial    being written or removed; never read
damaged-step-00000400     set aside; never read, never removed
"""

import itertools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from hyperlaunch.checkpoint.manifest import MANIFEST, unreadable
from hyperlaunch.errors import InputError

_WHOLE = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Shelf:
    run_dir: Path

    @property
    def folder(self) -> Path:
        return self.run_dir / "checkpoints"

    def check_readable(self) -> None:
        """A folder that cannot be listed looks empty, and a run with no checkpoint starts from step 1."""
        try:
            os.listdir(self.folder)
        except OSError as error:
            if os.path.lexists(self.folder):  # A link to a lost mount, too.
                raise unreadable(self.folder, error) from None

    def steps(self) -> dict[int, Path]:
        """The committed checkpoints, newest first."""
        found = {int(m[1]): path for path in self.folder.glob("step-*") if (m := _WHOLE.fullmatch(path.name))}
        return dict(sorted(found.items(), reverse=True))

    def damaged(self) -> list[Path]:
        return sorted(self.folder.glob("damaged-step-*"))

    def final(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def partial(self, step: int) -> Path:
        return self.folder / f".step-{step:08d}.partial"

    def commit(self, step: int) -> None:
        for file in self.partial(step).iterdir():
            if file.suffix != ".distcp":  # Each rank has synced its own shard.
                _sync(file)
        _sync(self.partial(step))
        self.partial(step).rename(self.final(step))
        _sync(self.folder)
        _sync(self.run_dir)

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` checkpoints. 0 keeps them all."""
        for step, folder in list(self.steps().items())[keep:] if keep else ():
            folder.rename(self.partial(step))
        self.clear_partials()

    def clear_partials(self) -> None:
        for folder in self.folder.glob(".step-*.partial"):
            if folder.is_symlink():
                folder.unlink()
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def set_aside(self, folder: Path) -> Path:
        names = (f"damaged-{folder.name}" + (f".{count}" if count else "") for count in itertools.count())
        return folder.rename(next(self.folder / name for name in names if not (self.folder / name).exists()))


def locate(source: Path) -> Path:
    """`source` if it is a checkpoint, else the newest checkpoint of the run in it."""
    if (source / MANIFEST).exists() or (source.is_dir() and _WHOLE.fullmatch(source.name)):
        return source
    shelf = Shelf(source)
    shelf.check_readable()
    for folder in shelf.steps().values():
        return folder
    problem = "holds no checkpoint" if source.exists() else "does not exist"
    raise InputError(f"{source} {problem}. Name a run folder, or a folder in its checkpoints/.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
