"""The folders in RUN_DIR/checkpoints. Each appears and disappears by one rename, so a kill leaves no half.

step-00000500             whole when it was written
.step-00000600.partial    being written or removed; never read
damaged-step-00000400     set aside; never read, never removed
abandoned-1               what followed the step that the run went back to; never read, never removed

A bucket renames no folders, mounted or not. There the manifest goes last: a step-N that lacks it, beside a
.step-N.partial, is being written or removed. Disks know that rule too, so a run may be copied either way.
"""

import itertools
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from hyperlaunch.machine.urls import Url
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST, unreadable

WHOLE = re.compile(r"step-(\d+)")
PARTIAL = re.compile(r"\.step-(\d+)\.partial")

P = TypeVar("P", Path, Url)


class Store(ABC, Generic[P]):
    """What a disk and a bucket have in common."""

    is_remote = False

    def __init__(self, run_dir: P) -> None:
        self.run_dir: P = run_dir
        self.folder: P = run_dir / "checkpoints"

    def final(self, step: int) -> P:
        return self.folder / f"step-{step:08d}"

    def partial(self, step: int) -> P:
        return self.folder / f".step-{step:08d}.partial"

    def damaged(self) -> list[P]:
        return [self.folder / name for name in sorted(self._names()) if name.startswith("damaged-step-")]

    def prune(self, keep: int, protected: Collection[int] = ()) -> None:
        """Remove all but the newest `keep` checkpoints and the `protected` ones. 0 keeps them all."""
        for step, folder in list(self.steps().items())[keep:] if keep else ():
            if step not in protected:
                self._remove(step, folder)

    def set_aside(self, step: int) -> P:
        """For a damaged checkpoint."""
        name = f"damaged-{self.steps()[step].name}"
        target = self._unused(name + (f".{count}" if count else "") for count in itertools.count())
        self._move(step, target)
        return target

    def abandon_after(self, step: int, files: Iterable[Path]) -> P:
        """Move the checkpoints after `step` to a new folder, together with copies of `files`."""
        target = self._unused(f"abandoned-{count}" for count in itertools.count(1))
        self._keep_copies(files, target)
        for later, folder in sorted(self.steps().items()):
            if later > step:
                self._move(later, target / folder.name)
        return target

    def _unused(self, names: Iterable[str]) -> P:
        used = self._names()
        return next(self.folder / name for name in names if name not in used)

    def check_readable(self) -> None:
        """For a store in which what cannot be listed looks empty."""

    @abstractmethod
    def steps(self) -> dict[int, P]:
        """The committed checkpoints, newest first."""

    @abstractmethod
    def draft(self, step: int) -> Path:
        """Where this rank writes its files of a checkpoint."""

    def announce(self, step: int) -> None:
        """For a remote store, on the first rank, before any rank sends."""

    def send(self, step: int, names: Iterable[str]) -> None:
        """For a remote store: these files of the draft are written."""

    def drop_drafts(self) -> None:
        """For a remote store, after a save has failed."""

    @abstractmethod
    def commit(self, step: int) -> None:
        """On the first rank, once its draft has the manifest."""

    @abstractmethod
    def clear_partials(self) -> None: ...

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def _keep_copies(self, files: Iterable[Path], target: P) -> None: ...

    @abstractmethod
    def _move(self, step: int, target: P) -> None: ...

    @abstractmethod
    def _remove(self, step: int, folder: P) -> None: ...


class CheckpointStore(Store[Path]):
    """On a file system that all ranks share."""

    def check_readable(self) -> None:
        """A folder that cannot be listed looks empty, and a run with no checkpoint starts from step 1."""
        # A link to a lost mount exists too. This is asked first, since another rank may be making the folder.
        if not os.path.lexists(self.folder):
            return
        try:
            os.listdir(self.folder)
        except OSError as error:
            raise unreadable(self.folder, error) from None

    def steps(self) -> dict[int, Path]:
        found = {int(m[1]): path for path in self.folder.glob("step-*") if (m := WHOLE.fullmatch(path.name))}
        return {step: found[step] for step in sorted(found, reverse=True) if not self._is_unfinished(step)}

    def draft(self, step: int) -> Path:
        return self.partial(step)

    def commit(self, step: int) -> None:
        partial, final = self.partial(step), self.final(step)
        for file in partial.iterdir():
            if file.suffix != ".distcp":  # Each rank has synced its own shard.
                _sync(file)
        _sync(partial)
        if not _rename_folder(partial, final):
            final.mkdir()
            for file in sorted(partial.iterdir(), key=lambda file: file.name == MANIFEST):
                file.rename(final / file.name)
                _sync(final)
            _delete(partial)
        _sync(self.folder)
        _sync(self.run_dir)

    def clear_partials(self) -> None:
        for folder in list(self.folder.glob(".step-*.partial")):
            if match := PARTIAL.fullmatch(folder.name):
                self._clear_partial(int(match[1]))

    def abandon_after(self, step: int, files: Iterable[Path]) -> Path:
        target = super().abandon_after(step, files)
        _sync(target)
        _sync(self.folder)
        return target

    def _names(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def _keep_copies(self, files: Iterable[Path], target: Path) -> None:
        target.mkdir()
        for file in files:
            _sync(shutil.copyfile(file, target / file.name))

    def _is_unfinished(self, step: int) -> bool:
        return os.path.exists(self.partial(step)) and not os.path.lexists(self.final(step) / MANIFEST)

    def _move(self, step: int, target: Path) -> None:
        folder = self.steps()[step]
        if not _rename_folder(folder, target):
            target.mkdir()
            for file in folder.iterdir():
                _sync(shutil.copyfile(file, target / file.name))
            self._remove(step, folder)

    def _remove(self, step: int, folder: Path) -> None:
        if not _rename_folder(folder, self.partial(step)):
            self.partial(step).mkdir(exist_ok=True)
            if (folder / MANIFEST).exists():
                (folder / MANIFEST).rename(self.partial(step) / MANIFEST)
        self._clear_partial(step)

    def _clear_partial(self, step: int) -> None:
        if self._is_unfinished(step):
            _delete(self.final(step))
        _delete(self.partial(step))


def nearest_steps(steps: Iterable[int], wanted: int) -> str:
    """A few of `steps`, for a message that offers them in place of `wanted`."""
    nearest = sorted(steps, key=lambda step: abs(step - wanted))[:5]
    return ", ".join(map(str, sorted(nearest)))


def _rename_folder(folder: Path, target: Path) -> bool:
    """Buckets refuse with many different errors. One that has another cause comes again for the files."""
    try:
        folder.rename(target)
    except OSError:
        return False
    return True


def _delete(folder: Path) -> None:
    if folder.is_symlink() or folder.is_file():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
