"""Save checkpoints one at a time, in the background if asked, and commit each only when it is whole."""

import json
import logging
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hyperlaunch.distributed.device import synchronize
from hyperlaunch.distributed.world import World, gather_json
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.manifest import (
    MANIFEST,
    OPTIMIZERS,
    Base,
    Checksum,
    Manifest,
    Progress,
)
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot, TensorSlice, serialized
from hyperlaunch.run_folder.checkpoint.store import Store
from hyperlaunch.run_folder.health import Diverged

log = logging.getLogger(__name__)

_FIRST_REPORT_S = 5.0


class Saver:
    """Every rank makes the same calls of `save`.

    On rank 0, `before_commit` runs once all files are written, and `after_commit` gets the final folder.
    `protected` names those of the checkpoints that must stay although they are beyond the newest `keep`.
    The tensors of `base` are left out of each checkpoint, which refers to them. Without a `group`, the
    first save makes one.
    """

    def __init__(
        self,
        store: Store,
        keep: int,
        world: World,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[Place], None] = lambda folder: None,
        protected: Callable[[Sequence[int]], Collection[int]] = lambda steps: (),
        base: Base | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.store, self.keep, self.world = store, keep, world
        self._before_commit, self._after_commit = before_commit, after_commit
        self._protected, self._base = protected, base
        self._steps_left: list[int] = []  # by the last pruning, newest first
        self._step = 0  # of the last save
        self._group = group
        self._copies: dict[tuple[str, tuple[int, ...]], torch.Tensor] = {}
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def snapshot(self, progress: Progress) -> Snapshot:
        return Snapshot(progress, frozenset(self._base.tensors if self._base else ()))

    def save(self, snapshot: Snapshot, background: bool, waits_for_upload: bool = True) -> None:
        """Once this returns, what the snapshot refers to may change."""
        # DCP takes most of a second to import, and the first step should not wait for that.
        from hyperlaunch.run_folder.checkpoint.write import write_slices

        self.wait()
        if self._group is None:
            # Collectives of two threads on one group would interleave differently on each rank.
            self._group = self.world.side_group()
        tensors = {name: own for name, own in snapshot.tensors.items() if name not in snapshot.left_out}
        # From a GPU, DCP makes a host copy of its own. That must not come on top of the one kept here.
        source = self._stage(tensors) if background or self._copies else tensors
        local = serialized(snapshot.local) if snapshot.local else None
        self._step = snapshot.progress.step

        def write() -> dict[str, Any]:
            part: dict[str, Any] = {"num_updates": snapshot.progress.num_updates}
            part["records"] = snapshot.optimizer_records
            with _noting_failure(part):
                folder = self.store.draft(self._step)
                part["chunks"], checksums = write_slices(source, folder, self.world.rank, local)
                part["files"] = {name: astuple(checksum) for name, checksum in checksums.items()}
            return part

        if background:
            self._start(lambda: self._commit(write(), snapshot))
        elif self.store.is_remote:
            self._start(partial(self._commit, write(), snapshot))
            if waits_for_upload:
                self.wait()
        else:
            self._commit(write(), snapshot)

    def prune_in_background(self) -> None:
        """Remove checkpoints that are no longer protected, so that the next save finds their room free."""
        if self._thread is not None and self._thread.is_alive():
            return
        protected = self._protected(self._steps_left)
        if all(step in protected for step in self._steps_left[self.keep :]):
            return

        def work() -> None:
            with suppress(OSError, HyperlaunchError):  # The next save tries again, and reports it.
                self._prune()

        self._start(work)

    def check(self) -> None:
        """Raise the failure of a save that has ended."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def wait(self) -> None:
        began = time.monotonic()
        while self._thread is not None:
            self._thread.join(max(_FIRST_REPORT_S, min(time.monotonic() - began, 60)))
            if not self._thread.is_alive():
                self._thread = None
            elif self.store.is_remote:
                log.info(
                    f"The run has waited {time.monotonic() - began:.0f} s for the checkpoint of step "
                    f"{self._step} to reach {self.store.folder}."
                )
        self.check()

    def _start(self, work: Callable[[], None]) -> None:
        def keep_failure() -> None:
            try:
                work()
            except Exception as error:
                self._failure = error

        self._thread = threading.Thread(target=keep_failure, name="checkpoint", daemon=True)
        self._thread.start()

    def _stage(self, boxes: Mapping[str, Sequence[TensorSlice]]) -> dict[str, list[TensorSlice]]:
        """The only part of a background save that training waits for. Its host buffers are kept for reuse."""
        staged = {name: [self._copy(name, box) for box in own] for name, own in boxes.items()}
        synchronize(self.world.device)
        return staged

    def _copy(self, name: str, box: TensorSlice) -> TensorSlice:
        if box.is_copy:
            return box
        key, values = (name, box.offsets), box.values
        if key not in self._copies:
            self._copies[key] = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
        return replace(box, values=self._copies[key].copy_(values, non_blocking=True))

    def _commit(self, part: dict[str, Any], snapshot: Snapshot) -> None:
        """Each rank reports its part to the first, which commits. Raises on all ranks or on none."""
        step = snapshot.progress.step
        if self.store.is_remote:
            self._send(part, step)
        parts = gather_json(part, self._group, only_on_first=True)
        outcome: dict[str, Any] = next((each for each in parts if "failure" in each), {})
        if self.world.rank == 0 and not outcome:
            with _noting_failure(outcome):
                self._seal(snapshot, parts)
        if failure := gather_json(outcome.get("failure"), self._group)[0]:
            raise self._abandon(step, failure)

    def _send(self, part: dict[str, Any], step: int) -> None:
        if self.world.rank == 0 and "failure" not in part:
            with _noting_failure(part):
                self.store.announce(step)
        if not any(gather_json("failure" in part, self._group)):
            with _noting_failure(part):
                self.store.send(step, part["files"])

    def _seal(self, snapshot: Snapshot, parts: list[dict[str, Any]]) -> None:
        from hyperlaunch.run_folder.checkpoint.write import Chunk, write_maps

        progress, folder = snapshot.progress, self.store.draft(snapshot.progress.step)
        folder.mkdir(exist_ok=True)
        write_maps([Chunk(*fields) for part in parts for fields in part["chunks"]], folder)
        files = {name: Checksum(*fields) for part in parts for name, fields in part["files"].items()}
        num_updates = dict(ChainMap(*(part["num_updates"] for part in parts)))
        records = dict(ChainMap(*(part["records"] for part in parts)))
        if records:
            (folder / OPTIMIZERS).write_text(json.dumps(records))
        for name, text in snapshot.files.items():
            (folder / name).write_text(text, encoding="utf-8")
        self._before_commit()
        files |= {file.name: Checksum.of(file) for file in folder.iterdir() if file.name not in files}
        manifest = Manifest(replace(progress, num_updates=num_updates), files, self._base)
        (folder / MANIFEST).write_text(manifest.to_text())
        self.store.commit(progress.step)
        self._prune()
        self._after_commit(self.store.final(progress.step))

    def _prune(self) -> None:
        self._steps_left = []
        if self.keep:
            self.store.prune(self.keep, self._protected(list(self.store.steps())))
            self._steps_left = list(self.store.steps())

    def _abandon(self, step: int, failure: dict[str, str]) -> HyperlaunchError:
        self.store.drop_drafts()
        if problem := failure.get("bucket"):  # The next launch clears what is left there.
            return HyperlaunchError(f"Cannot finish saving the checkpoint of step {step}. {problem}")
        if self.world.rank == 0:
            self.store.clear_partials()
        newest = next(iter(self.store.steps()), None)
        left = "There is no earlier one." if newest is None else f"The one of step {newest} is whole."
        if tensor := failure.get("not_finite"):
            return Diverged(
                f"The checkpoint of step {step} is not saved, because {tensor} is not finite. {left} "
                "Start again with a lower optimizer.lr."
            )
        if self.store.is_remote:
            return HyperlaunchError(
                f"Cannot write the checkpoint of step {step} to a node's own disk, from where it is "
                f"uploaded: {failure['disk']}. {left} Free some space under TMPDIR, or set that to a folder "
                "on a larger disk, and start the same command again."
            )
        return HyperlaunchError(
            f"Cannot save the checkpoint of step {step} in {self.store.folder}: {failure['disk']}. {left} "
            "Free some space or fix the disk, and start the same command again."
        )


@contextmanager
def _noting_failure(part: dict[str, Any]) -> Iterator[None]:
    """The other ranks wait for this one's report, and must hear of a failure in it."""
    try:
        yield
    except OSError as error:
        part["failure"] = {"disk": error.strerror}
    except FloatingPointError as error:
        part["failure"] = {"not_finite": str(error)}
    except HyperlaunchError as error:
        part["failure"] = {"bucket": str(error)}
