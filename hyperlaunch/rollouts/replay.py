"""Take the steps after a checkpoint again from their stored rollouts, so that a kill costs no sampling.

Stored rollouts serve only a launch that would come to the weights which have sampled them: one with the same
settings, data and code, from a checkpoint on the same way. Any others are set aside, and never removed.

RUN_DIR/replay.json           a digest of those, and the first step whose rollouts were sampled under it
RUN_DIR/rollouts/set-aside-N  the rollouts of steps that the run has then sampled again
"""

import itertools
import json
import logging
from collections.abc import Sequence
from contextlib import suppress

from hyperlaunch.config.job import Job
from hyperlaunch.data.cache import digest_of
from hyperlaunch.distributed.world import World
from hyperlaunch.machine.folders import replacing
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.store import ROLLOUTS_FOLDER, RolloutStore
from hyperlaunch.run_folder.changes import deciding_keys
from hyperlaunch.run_folder.disk import writing
from hyperlaunch.run_folder.folder import RunFolder

log = logging.getLogger(__name__)

_RECORD = "replay.json"


class Replay:
    """Its methods are collective. Only the first rank touches files, and none before `write`."""

    def __init__(self, job: Job, folder: RunFolder, world: World) -> None:
        self._world, self._path, self._store = world, folder.path, RolloutStore(folder.path)
        self._settings, self._first_step = _digest(job, folder), folder.start.length.steps_done + 1
        self._stored: list[int] = []  # the steps that may be replayed
        self._has_written = False
        if world.rank == 0 and not folder.start.goes_back:
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads((self._path / _RECORD).read_bytes())
                if record["settings"] == self._settings and record["first_step"] <= self._first_step:
                    self._first_step, self._stored = record["first_step"], self._store.steps()
        self._stored = world.gather(self._stored)[0]

    def has(self, step: int) -> bool:
        return step in self._stored

    def read(self, step: int) -> list[Rollout] | None:
        """None if the step has to be sampled."""
        if not self.has(step):
            return None
        rollouts = self._store.read(step) if self._world.rank == 0 else None
        rows = self._world.gather([vars(rollout) for rollout in rollouts or ()])[0]
        if rows:
            log.info(f"Step {step} trains on its stored rollouts.")
        return [Rollout(**row) for row in rows] or None

    def write(self, step: int, rollouts: Sequence[Rollout]) -> None:
        """Other answers lead to other weights, so nothing later is replayed."""
        is_first, self._has_written, self._stored = not self._has_written, True, []
        if self._world.rank != 0:
            return
        if is_first:
            self.set_aside_from(step)
            with writing(self._path / _RECORD), replacing(self._path / _RECORD) as draft:
                draft.write_text(json.dumps({"settings": self._settings, "first_step": self._first_step}))
        self._store.write(step, rollouts)

    def set_aside_from(self, step: int) -> None:
        store, folder = self._store, self._path / ROLLOUTS_FOLDER
        if self._world.rank != 0:
            return
        files = [store.file(n, kind) for kind in (False, True) for n in store.steps(kind) if n >= step]
        if files:
            names = (folder / f"set-aside-{count}" for count in itertools.count(1))
            target = next(name for name in names if not name.exists())
            with writing(target):
                target.mkdir()
                for file in files:
                    file.rename(target / file.name)
            log.info(f"The rollouts from step {step} on are not used, and are kept in {target}.")
        store.remove_after(step - 1)  # what a kill has left half written


def _digest(job: Job, folder: RunFolder) -> str:
    """Of all that decides a step's prompts, rewards and update."""
    progress, sources = folder.start.progress, folder.provenance.checksums()
    start = job.recipe.checkpoint.init_from, progress.pretrained_sha256
    return digest_of(deciding_keys(job.recipe), progress.data_fingerprint, start, sources)
