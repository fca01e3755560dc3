"""What the starting model gives each answer of `objective=dpo`. It is computed once, and kept with the run.

RUN_DIR/reference/KEY.npz    for one model and one set of sequences: [rows, pairs, 2], and NaN where unknown

A launch computes what its own steps will read and no earlier launch has. It uses the engine's own shards, so
a resume loads the starting weights into them for that time, and no second model takes memory.
"""

import logging
import time
import zipfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from hyperlaunch.config.schema.layout import max_pairs
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.pairs import PairSamples
from hyperlaunch.data.samples import Samples, num_evaluated
from hyperlaunch.engine.batches import as_tensors
from hyperlaunch.engine.engine import TrimmedBatch
from hyperlaunch.engine.loss_scale import WAY_OUT
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.machine.folders import replacing
from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.run_folder.disk import writing
from hyperlaunch.tasks.starting_weights import StartingWeights
from hyperlaunch.tasks.task import Launch

log = logging.getLogger(__name__)

FORMAT = 1
_SECONDS_BETWEEN_SAVES = 60


class ReferenceLogprobs:
    """Its methods are collective."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._engine = launch, launch.engine
        self._world, self._is_training = launch.engine.world, launch.samples is not None
        self._start = StartingWeights(launch)

    def save_state(self, snapshot: Snapshot) -> None:
        self._start.save_state(snapshot)

    def supply(self) -> None:
        """Give the samples the values that this launch will read."""
        data, trained = self._launch.data, self._launch.samples
        if trained is not None:
            self._supply(data.train, data.fingerprint, trained)
        if data.eval is not None:
            evaluated = range(num_evaluated(data.eval, self._launch.job.recipe.eval))
            self._supply(data.eval, f"held out {data.eval_fingerprint}", evaluated)

    def _supply(self, samples: Samples, fingerprint: str, indices: range) -> None:
        assert isinstance(samples, PairSamples)
        key = digest_of(FORMAT, *self._start.identity, fingerprint)
        name = f"reference/{key}.npz"
        file = self._launch.folder / name
        table = samples.reference = self._read(self._launch.home / name, len(samples))
        if not np.isnan(table).any():
            return
        is_missing = np.zeros(len(table), bool)
        is_missing[samples.rows_among(indices)] = True
        if not (missing := np.flatnonzero(is_missing & np.isnan(table[:, 0, 0])).tolist()):
            return
        log.info(f"Computing the starting model's log-probabilities for {len(missing):,} sequences.")
        with self._start.in_engine():
            self._compute(samples, missing, lambda: self._write(file, table) if self._is_training else None)

    def _compute(self, samples: PairSamples, numbers: list[int], save: Callable[[], None]) -> None:
        engine, supervisor, table = self._engine, self._launch.supervisor, samples.reference
        assert table is not None
        size, stop_poll = engine.target.batch.global_batch_size, StopPoll(self._world, supervisor)
        saved_at = time.monotonic()
        for first in range(0, len(numbers), size):
            some = numbers[first : first + size]
            with supervisor.busy("compiling") if first == 0 else nullcontext():
                # On one program, so that a row's values do not depend on which others were missing.
                trimmer = engine.trimmer(training=False)
                arrangement = trimmer.arrange(samples.lengths([*some, *[None] * (size - len(some))]), 0)
                own = [None if place is None else some[place] for place in arrangement.places]
                batch = TrimmedBatch(as_tensors(samples.arrays_of(own), engine.inputs), arrangement)
                found = engine.measure(batch).sums["logprobs"]
                table[some] = found[: len(some)].cpu().numpy()
            if not np.isfinite(table[some]).all():
                fix = WAY_OUT if engine.dtype == torch.float16 else "Check its weights."
                raise InputError(f"The starting model's log-probabilities are not finite. {fix}")
            stop_poll.beat()
            if stop_poll.signal is not None:
                save()
                raise Stopped(stop_poll.signal)
            if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save()
                saved_at = time.monotonic()
        save()

    def _read(self, file: Place, num_rows: int) -> np.ndarray:
        """The first rank reads, so that all agree on what is missing."""
        table = np.zeros((num_rows, max_pairs(self._launch.job.recipe.train.seq_len), 2))
        if self._world.rank == 0:
            table[:] = np.nan
            try:
                with file.open("rb") as stream, np.load(stream) as stored:
                    table[:] = stored["logprobs"]
            except FileNotFoundError:
                pass
            except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
                log.info(f"{file} is damaged, so its values are computed again.")
        self._world.add_up(torch.from_numpy(table))
        return table

    def _write(self, file: Path, table: np.ndarray) -> None:
        if self._world.rank == 0:
            with writing(file):
                file.parent.mkdir(exist_ok=True)
                with replacing(file) as draft, draft.open("wb") as stream:
                    np.savez(stream, logprobs=table)
