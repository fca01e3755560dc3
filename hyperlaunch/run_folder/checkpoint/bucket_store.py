"""The checkpoints of a run whose folder is a URL. They have the names that store.py gives them.

A bucket renames nothing, so a checkpoint is written in place:

    first rank    writes an object in .step-N.partial/, which marks step-N as unfinished
    each rank     uploads its own files from its own disk, and removes them there
    first rank    uploads the small files, then the manifest, and removes the mark
"""

import shutil
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from hyperlaunch.machine.scratch import new_scratch_folder
from hyperlaunch.machine.urls import Place, Url
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST
from hyperlaunch.run_folder.checkpoint.store import PARTIAL, WHOLE, CheckpointStore, Store


class BucketStore(Store[Url]):
    is_remote = True

    def steps(self) -> dict[int, Url]:
        folders = self._folders()
        found = {int(m[1]): name for name in folders if (m := WHOLE.fullmatch(name))}
        whole = [n for n in found if MANIFEST in folders[found[n]] or self.partial(n).name not in folders]
        return {step: self.folder / found[step] for step in sorted(whole, reverse=True)}

    def draft(self, step: int) -> Path:
        return self._drafts / self.final(step).name

    def announce(self, step: int) -> None:
        (self.partial(step) / "unfinished").write(b"")

    def send(self, step: int, names: Iterable[str]) -> None:
        for name in names:
            file, target = self.draft(step) / name, self.final(step) / name
            # A launch that lost its lease in the middle of an upload cannot replace a later launch's object.
            # To replace one takes a second request, and so a second look at the lease.
            if not target.upload(file, if_absent=True):
                target.upload(file)
            file.unlink()
        if not any(self.draft(step).iterdir()):
            self.draft(step).rmdir()

    def commit(self, step: int) -> None:
        names = [file.name for file in self.draft(step).iterdir()]
        self.send(step, sorted(names, key=lambda name: name == MANIFEST))
        self.partial(step).remove_folder()

    def drop_drafts(self) -> None:
        for folder in self._drafts.iterdir():
            shutil.rmtree(folder, ignore_errors=True)

    def clear_partials(self) -> None:
        folders = self._folders()
        for name in folders:
            if match := PARTIAL.fullmatch(name):
                if MANIFEST not in folders.get(self.final(int(match[1])).name, ()):
                    self.final(int(match[1])).remove_folder()
                (self.folder / name).remove_folder()

    @cached_property
    def _drafts(self) -> Path:
        return new_scratch_folder()

    def _folders(self) -> dict[str, list[str]]:
        folders: dict[str, list[str]] = {}
        for name in self.folder.files():
            folder, _, file = name.partition("/")
            folders.setdefault(folder, []).append(file)
        return folders

    def _names(self) -> list[str]:
        return list(self._folders())

    def _keep_copies(self, files: Iterable[Path], target: Url) -> None:
        for file in files:
            (target / file.name).upload(file)

    def _move(self, step: int, target: Url) -> None:
        folder = self.steps()[step]
        for name, stored in sorted(folder.files().items(), key=lambda item: item[0] == MANIFEST):
            (folder / name).copy(target / name, stored.size)
        self._remove(step, folder)

    def _remove(self, step: int, folder: Url) -> None:
        self.announce(step)
        folder.remove([MANIFEST])
        folder.remove_folder()
        self.partial(step).remove_folder()


def store_at(run_dir: Place) -> Store:
    return BucketStore(run_dir) if isinstance(run_dir, Url) else CheckpointStore(run_dir)
