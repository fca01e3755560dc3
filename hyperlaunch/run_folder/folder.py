"""A run's folder, as the ranks of one launch use it.

Apart from checkpoints, only rank 0 touches the files. The others hear from it, so that all decide alike.
"""

import json
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.stored import CONFIG_FILE, save_run, to_plain
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.data.load import Data
from hyperlaunch.data.samples import num_evaluated
from hyperlaunch.distributed.world import World
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place, Url, place_of
from hyperlaunch.run_folder.access import check_shared_folder, check_writable
from hyperlaunch.run_folder.changes import model_changes
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
from hyperlaunch.run_folder.checkpoint.find import open_newest, open_step, open_together
from hyperlaunch.run_folder.checkpoint.manifest import Base, Progress
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.run_folder.disk import ANSWERS_FILE, EVAL_FILE, METRICS_FILE, read_rows, writing
from hyperlaunch.run_folder.evaluations import EvalHistory, EvalResult, read_results
from hyperlaunch.run_folder.health import Health
from hyperlaunch.run_folder.held_folder import HeldFolder, hold_folder
from hyperlaunch.run_folder.inherited_tokens import check_tokens_of_adapter, check_tokens_of_checkpoint
from hyperlaunch.run_folder.pretrained import check_pretrained, pretrained_checksums
from hyperlaunch.run_folder.provenance import PROVENANCE, Provenance, code_changes
from hyperlaunch.run_folder.resume import Start, decide_start
from hyperlaunch.run_folder.working_copy import WorkingCopy

log = logging.getLogger(__name__)


class Restorable(Protocol):
    def restore_state(self, saved: Reader) -> None: ...


class RunFolder:
    """Its methods are collective. `find_start` comes first, and nothing is written before `begin`."""

    path: Path
    """Where files are written. For a URL it is a folder of this rank's own, whose files are uploaded."""
    home: Place
    """Where the files stay: `path`, or the URL."""
    start: Start
    weights: Reader | None
    """The checkpoint that the launch takes its weights from: the run's own, or that of another run."""
    health: Health
    evaluations: EvalHistory

    def __init__(self, held: HeldFolder | WorkingCopy, job: Job, world: World) -> None:
        self.path, self.with_names, self._job, self._world = held.path, held.with_names, job, world
        self._copy = held if isinstance(held, WorkingCopy) else None
        self.home = self.path if self._copy is None else self._copy.url
        self.store, self.provenance = store_at(self.home), Provenance(job)

    @classmethod
    @contextmanager
    def open(cls, job: Job, world: World) -> Iterator["RunFolder"]:
        if isinstance(name := job.folder, Url):
            yield cls(WorkingCopy(name, world), job, world)
            return
        with hold_folder(name) as held:
            yield cls(held, job, world)

    def in_use(self) -> AbstractContextManager[None]:
        """Around all use. It takes a bucket's lease. A folder on a disk is locked before the ranks start."""
        return nullcontext() if self._copy is None else self._copy.uploading()

    def check_access(self) -> None:
        if self._copy is not None:
            self._copy.check_writable()
            return
        check_writable(self.path, self._world, self.with_names)
        check_shared_folder(self.path, self._world, with_names=self.with_names)

    def check_held(self) -> None:
        """Not collective, and cheap enough for each step."""
        if self._copy is not None:
            self._copy.check()

    def sync(self) -> None:
        """Not collective. What this rank has written is then in the bucket."""
        if self._copy is not None:
            self._copy.sync()

    def find_start(self, data: Data, pretrained_dir: Path | None, side_models: Mapping[str, Path]) -> Start:
        job, world, self.weights = self._job, self._world, None
        start = decide_start(job, self.store, data, self._open_checkpoint)
        if self._copy is not None and world.rank == 0:
            self._copy.fetch(start.progress.step)
        checksums = pretrained_checksums(pretrained_dir, side_models, world)
        if self.weights is None:
            notes = self._start_anew(pretrained_dir)
        else:
            changes = check_pretrained(job, self.weights, checksums)
            notes = [*start.notes, *changes, *code_changes(job, self.weights.folder)]
        for note in notes:
            log.info(note)
        progress = replace(start.progress, pretrained_sha256=checksums)
        self.start = replace(start, progress=progress, goes_back=world.gather(start.goes_back)[0])
        self.health = self._read_health(progress.step)
        results = world.gather(read_results(self.path, progress.step) if world.rank == 0 else [])[0]
        data_id, is_of_rewards = eval_data_id(job, data, progress), job.recipe.objective.kind == "grpo"
        self.evaluations = EvalHistory([EvalResult(*x) for x in results], data_id, is_of_rewards)
        return self.start

    def restore(self, *parts: Restorable) -> None:
        """On a resume, give each part its state back. The engine was built with its weights."""
        if self.start.resumed and self.weights:
            for part in parts:
                part.restore_state(self.weights)
        if self.weights:
            self.weights.files.free_disk()

    def evaluation_of(self, step: int) -> dict[str, Any] | None:
        """The row that an earlier launch has written."""
        rows = read_rows(self.path / EVAL_FILE) if self._world.rank == 0 else ()
        return self._world.gather(next((row for row in rows if row.get("step") == step), None))[0]

    def has_answers(self, step: int) -> bool:
        """Whether an earlier launch has answered `eval.prompts` at this step."""
        rows = read_rows(self.path / ANSWERS_FILE) if self._world.rank == 0 else ()
        return bool(self._world.gather(any(row.get("step") == step for row in rows))[0])

    def begin(self) -> None:
        """The launch is accepted. On rank 0 alone, this sets aside what the run goes back over."""
        run, done = self._job.recipe, self.start.progress.step
        if self.start.goes_back:
            with writing(self.store.folder):
                files = [self.path / name for name in (METRICS_FILE, EVAL_FILE, ANSWERS_FILE)]
                kept = self.store.abandon_after(done, filter(Path.exists, files))
            log.info(f"The checkpoints and metrics after step {done} are kept in {kept}.")
        # A later launch from this file must not go back again, nor accept further changes.
        stored = replace(run, checkpoint=replace(run.checkpoint, resume_from=None, allow_changes=False))
        with writing(self.path / CONFIG_FILE):
            save_run(stored, self.path / CONFIG_FILE)
        with writing(self.path):
            self.provenance.keep_in(self.path)

    def keep_log(self, file: Path | None) -> None:
        """This rank's log, once the launch is accepted. In a folder on a disk, it lies there already."""
        if self._copy is not None and file is not None:
            self._copy.add_log(file)

    def save_state(self, snapshot: Snapshot) -> None:
        snapshot.files[CONFIG_FILE] = dump_yaml(to_plain(self._job.recipe))
        snapshot.files[PROVENANCE] = self.provenance.to_text()

    def saver(self, base: Base | None, before_commit: Callable[[], None]) -> Saver:
        config = self._job.recipe.checkpoint

        def sync_logs() -> None:
            before_commit()
            self.sync()

        def after_commit(checkpoint: Place) -> None:
            log.info(f"Saved {checkpoint.parent.name}/{checkpoint.name}.")
            if self._copy is not None:
                self._copy.free_before(int(checkpoint.name.removeprefix("step-")))

        def protected(steps: Sequence[int]) -> set[int]:
            best = self.evaluations.protected(steps) if config.keep_best else set()
            return self.health.protected(steps) | best

        return Saver(self.store, config.keep, self._world, sync_logs, after_commit, protected, base)

    def _open_checkpoint(self, step: int | None) -> Reader | None:
        store, world = self.store, self._world
        self.weights = open_newest(store, world) if step is None else open_step(store, step, world)
        return self.weights

    def _start_anew(self, pretrained_dir: Path | None) -> list[str]:
        job, run, notes = self._job, self._job.recipe, []
        if (self.path / METRICS_FILE).exists():
            notes = [
                f"The run in {self.path} ended before its first checkpoint, and starts again from step 1."
            ]
        if run.checkpoint.init_from is None:
            return notes + (check_tokens_of_adapter(job, pretrained_dir) if run.lora.init_from else [])
        if run.lora.init_from is not None:
            raise InputError(
                "checkpoint.init_from and lora.init_from both say where to start. Remove one. To put an "
                "adapter on a run's weights, export that run and name the folder in model.pretrained."
            )
        self.weights = open_together(place_of(run.checkpoint.init_from), self._world)
        source = self.weights.folder
        check_tokens_of_checkpoint(job, source)
        notes.append(f"Starting from the weights of {source}.")
        notes += [f"Changed since that run: {change}." for change in model_changes(run, source)]
        return notes + code_changes(job, source, loaded_only=True)

    def _read_health(self, until: int) -> Health:
        """What the steps of earlier launches say about the checkpoints."""
        health = Health()
        if self._world.rank == 0:
            health = Health(step for step in self.store.steps() if step <= until)
            for row in read_rows(self.path / METRICS_FILE):
                with suppress(KeyError, TypeError, ValueError):  # A row that someone else has put there.
                    if row["step"] <= until:
                        health.record_row(row)
        return Health.from_plain(self._world.gather(health.to_plain())[0])


def eval_data_id(job: Job, data: Data, progress: Progress) -> int | None:
    """A number that stands for the sequences which an evaluation reads, and for the loss that it takes."""
    if data.eval is None:
        return None
    text = f"{data.eval_fingerprint} {num_evaluated(data.eval, job.recipe.eval)}"
    if job.recipe.objective.is_online:
        text += f" {job.recipe.generation.max_tokens}"
    keys, defaults = written_tree(job.recipe)["objective"], plain(ObjectiveConfig())
    for key, checksum in (progress.pretrained_sha256 or {}).items():
        if (name := key.removeprefix("objective.")) in keys:  # A side model counts by its content.
            keys |= {name: checksum, f"{name}_revision": None}
    if changed := {name: value for name, value in keys.items() if value != defaults[name]}:
        text += json.dumps(changed, sort_keys=True)
    return zlib.crc32(text.encode())
