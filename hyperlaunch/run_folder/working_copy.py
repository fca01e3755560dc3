"""A bucket cannot append to an object. So a rank writes a run's files on its own disk, and uploads them.

Checkpoints take another way: see checkpoint/bucket_store.py.
"""

import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from hyperlaunch.distributed.world import World
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.folders import replacing
from hyperlaunch.machine.outages import Housekeeping, waiting
from hyperlaunch.machine.scratch import new_scratch_folder
from hyperlaunch.machine.urls import Stored, Url
from hyperlaunch.run_folder.disk import ANSWERS_FILE, EVAL_FILE, METRICS_FILE, writing
from hyperlaunch.run_folder.lease import LEASE_FOLDER, Lease, LeaseLost

log = logging.getLogger(__name__)

_UPLOAD_EVERY_S = 10.0
_GROWING_BYTES_PER_S = 200e3  # Such a file goes up whole each time.
_LOG_EVERY_S = 60.0
_LEAVING_S = 10.0
_STEP_LOGS = (METRICS_FILE, EVAL_FILE, ANSWERS_FILE)
_GROWING = re.compile(rf"logs/rank[0-9]|tensorboard/|wandb/|({'|'.join(_STEP_LOGS)})$")
_OF_THE_RUN = re.compile(
    rf"(\.lease|checkpoints|graphs|reference|rollouts|source|traces)/|{_GROWING.pattern}"
)
_MOST_OTHER_FILES, _MOST_OTHER_BYTES = 256, 64 * 2**20
_DRAFT = re.compile(r"\.(partial|tmp)$")
_ROLLOUTS = re.compile(r"rollouts/[a-z]+-([0-9]+)\.jsonl")
_SET_ASIDE = re.compile(r"rollouts/set-aside-[0-9]+/")


class WorkingCopy:
    """`path` begins empty, and `url` is the run's folder in the bucket."""

    def __init__(self, run_dir: Url, world: World) -> None:
        self._world, self._lease = world, Lease(run_dir)
        self.path, self.url = new_scratch_folder(), self._lease.fenced
        self._in_bucket: dict[str, tuple[int, int]] = {}  # each file's size and time, when the two were equal
        self._due_at: dict[str, float] = {}  # when a file that grows may next go up in the background
        self._log: dict[str, Path] = {}
        self._syncing, self._ended = threading.Lock(), threading.Event()

    def with_names(self, text: str) -> str:
        """`text` for the user, who knows the files by their URLs."""
        return text.replace(str(self.path), str(self.url))

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Hold the lease, and keep the bucket up to date. Collective."""
        try:
            self._take_lease()
            Housekeeping(target=self._sync_often, name="uploads", daemon=True).start()
            yield
        except (Exception, SystemExit, KeyboardInterrupt):
            self._leave(self.sync)  # Other ranks may be dead, and the bucket may be the cause.
            raise
        except BaseException:  # A signal has stopped all ranks.
            self._finish()
            raise
        self._finish()

    def check_writable(self) -> None:
        """Every node writes and deletes, since each has its own rights. The first save may be hours away."""

        def try_writing() -> None:
            if self._world.local_rank == 0:
                name = f"trial-{self._world.rank}"
                (self.url / LEASE_FOLDER / name).write(b"")
                (self.url / LEASE_FOLDER).remove([name])

        try:
            self._together(try_writing)
        except LeaseLost:
            raise InputError(
                f"run.dir={self.url} is not the same bucket on every node. Give all of them the same run.dir "
                "and the same endpoint."
            ) from None

    def check(self) -> None:
        """It makes no request."""
        if self._lease.loss:
            raise self._lease.loss

    def fetch(self, resumed_step: int) -> None:
        """Get what earlier launches have written, and this one may read or continue."""
        stored = self.url.files()
        for folder in {match[0] for name in stored if (match := _SET_ASIDE.match(name))}:
            (self.path / folder).mkdir(parents=True)  # The run must see that this name is taken.
        for name in _to_fetch(stored, resumed_step):
            file = self.path / name
            with self._syncing, writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                with replacing(file) as draft:  # A part of the file would be uploaded over the whole.
                    (self.url / name).download(draft, stored[name].size)
                self._in_bucket[name] = _mark(file)

    def add_log(self, file: Path) -> None:
        """Its name has the time, since a launch on an empty disk cannot add to an earlier one's log."""
        self._log = {f"logs/{file.stem}-{_now()}.log": file}

    def sync(self, paced: bool = False) -> None:
        """Upload the files that have changed, and remove the rollouts that the run has discarded."""
        with waiting(), self._syncing:
            files, marks = dict(self._files()) | self._log, {}
            for name, file in files.items():
                with suppress(FileNotFoundError):
                    marks[name] = _mark(file)
            changed = [name for name, mark in marks.items() if mark != self._in_bucket.get(name)]
            if paced:
                changed = [name for name in changed if self._due_at.get(name, 0) <= time.monotonic()]
            # In the order in which the run does it, so that after a kill replay.json fits the rollouts.
            self._upload({name: files[name] for name in changed if _SET_ASIDE.match(name)})
            for name in list(self._in_bucket):
                if _ROLLOUTS.fullmatch(name) and self._in_bucket[name] != marks.get(name):
                    self.url.remove([name])
                    del self._in_bucket[name]
            self._upload({name: files[name] for name in changed if not _SET_ASIDE.match(name)})

    def _upload(self, files: dict[str, Path]) -> None:
        for name, file in files.items():
            with suppress(FileNotFoundError):
                mark, target = _mark(file), self.url / name
                if name not in self._in_bucket and not _OF_THE_RUN.match(name) and target.is_file():
                    # It was not fetched, so a callback that appends to it has begun anew.
                    target.copy(self.url / f"{name}.before-{_now()}", target.stat().size)
                target.upload(file)
                self._in_bucket[name] = mark
                if _GROWING.match(name):
                    least_s = _LOG_EVERY_S if name in self._log else 0
                    self._due_at[name] = time.monotonic() + max(least_s, mark[0] / _GROWING_BYTES_PER_S)

    def free_before(self, step: int) -> None:
        """Rollouts would fill the disk. Those that no resume will read stay only in the bucket."""
        with waiting(), self._syncing:
            for name in list(self._in_bucket):
                if (rollouts := _ROLLOUTS.fullmatch(name)) and int(rollouts[1]) < step:
                    (self.path / name).unlink(missing_ok=True)
                    del self._in_bucket[name]

    def _files(self) -> Iterator[tuple[str, Path]]:
        for folder, _, names in os.walk(self.path):
            for file in (Path(folder, name) for name in sorted(names)):
                if not file.is_symlink() and file.is_file() and not _DRAFT.search(file.name):
                    yield file.relative_to(self.path).as_posix(), file

    def _sync_often(self) -> None:
        while not self._ended.wait(_UPLOAD_EVERY_S):
            try:
                self.sync(paced=True)
            except LeaseLost:
                return
            except (HyperlaunchError, OSError) as error:
                log.warning(f"The run's files in the bucket are out of date. {error}")

    def _take_lease(self) -> None:
        self._together(self._lease.take if self._world.rank == 0 else lambda: None)
        self._lease.token = self._world.gather(self._lease.token)[0]

    def _finish(self) -> None:
        try:
            self._together(self.sync)
        finally:
            self._leave()

    def _together(self, work: Callable[[], None]) -> None:
        """Fails on all ranks or on none."""
        failure = None
        try:
            work()
        except HyperlaunchError as error:
            failure = str(error), type(error).__name__
        for message, kind in filter(None, self._world.gather(failure)):
            raise {"InputError": InputError, "LeaseLost": LeaseLost}.get(kind, HyperlaunchError)(message)

    def _leave(self, last_work: Callable[[], None] = lambda: None) -> None:
        """Waits out no outage: a lease that stays costs the next launch a few seconds."""

        def work() -> None:
            for part in (last_work, self._lease.release):
                with suppress(HyperlaunchError, OSError):
                    part()

        self._ended.set()
        thread = threading.Thread(target=work, name="leaving", daemon=True)
        thread.start()
        with waiting():
            thread.join(_LEAVING_S)
        if self._syncing.acquire(blocking=False):  # For good: a later sync would find all rollouts discarded.
            shutil.rmtree(self.path, ignore_errors=True)


def _to_fetch(stored: dict[str, Stored], resumed_step: int) -> Iterator[str]:
    """The key may also hold an export or a data set, so other files come only within a bound."""
    for name in stored:
        rollouts = _ROLLOUTS.fullmatch(name)
        if name in _STEP_LOGS or (rollouts and int(rollouts[1]) >= resumed_step):
            yield name
    folders = {str(folder) for name in stored for folder in PurePosixPath(name).parents}
    others = [name for name in stored if not _OF_THE_RUN.match(name) and name not in folders]
    others.sort(key=lambda name: (name.count("/"), stored[name].size))
    room = _MOST_OTHER_BYTES
    for name in others[:_MOST_OTHER_FILES]:
        if stored[name].size <= room and not {"", ".", ".."} & set(name.split("/")):
            room -= stored[name].size
            yield name


def _now() -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime())


def _mark(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
