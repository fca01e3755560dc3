"""What the starting model gives each answer of `objective=dpo`. It is computed once, and kept with the run.

RUN_DIR/reference/KEY.npz    for one model and one set of sequences: [rows, pairs, 2], and NaN where unknown
RUN_DIR/reference/start-ID   the starting weights, if they came from a checkpoint or an adapter, which may go
reference.json               in each checkpoint: where the starting weights came from, and their checksum

A launch computes what its own steps will read and no earlier launch has. It uses the engine's own shards, so
a resume loads the starting weights into them for that time, and no second model takes memory.
"""

import json
import logging
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.schema.layout import max_pairs
from hyperlaunch.config.stored import CONFIG_FILE, to_plain
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.pairs import PairSamples
from hyperlaunch.data.samples import Samples, num_evaluated
from hyperlaunch.engine.batches import as_tensors
from hyperlaunch.engine.engine import Engine, TrimmedBatch
from hyperlaunch.engine.loss_scale import WAY_OUT
from hyperlaunch.engine.shards import LocalShard, WeightSource
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.machine.folders import replacing
from hyperlaunch.run_folder.checkpoint.find import open_together
from hyperlaunch.run_folder.checkpoint.manifest import Progress
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.run_folder.disk import writing
from hyperlaunch.tasks.task import Launch

log = logging.getLogger(__name__)

FORMAT = 1
_RECORD = "reference.json"
_SECONDS_BETWEEN_SAVES = 60


class ReferenceLogprobs:
    """Its methods are collective."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._engine, self._folder = launch, launch.engine, launch.folder / "reference"
        self._world, self._is_training, self._is_at_start = (
            launch.engine.world,
            launch.samples is not None,
            False,
        )
        run, resumed = launch.job.recipe, launch.resumed
        if resumed is not None and (resumed / _RECORD).exists():
            self._record = json.loads((resumed / _RECORD).read_bytes())
            if self._record["format"] > FORMAT:
                raise InputError(f"A later hyperlaunch wrote {resumed / _RECORD}. Upgrade to go on from it.")
            return
        source: Path | str | None
        if resumed is None:
            source, self._is_at_start = launch.weights.checkpoint, True
        elif self._is_training:  # The run has had another objective until now.
            source, self._is_at_start = CheckpointStore(launch.job.folder).folder / resumed.name, True
            log.info(f"The reference of objective=dpo is the model of {resumed.name}.")
        else:
            source = run.checkpoint.init_from
        self._record = {"format": FORMAT, "init_from": source and str(source), "weights": None}
        with self._starting_weights() as fill:
            self._record["weights"] = _checksum(self._engine, fill)
            self._keep_starting_weights()
        settings = written_tree(run)["model"], plain(run.lora), str(self._engine.dtype)
        self._record["settings"] = digest_of(*settings)

    def save_state(self, snapshot: Snapshot) -> None:
        snapshot.files[_RECORD] = json.dumps(self._record) + "\n"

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
        key = digest_of(FORMAT, self._record["weights"], self._record["settings"], fingerprint)
        file = self._folder / f"{key}.npz"
        table = samples.reference = self._read(file, len(samples))
        if not np.isnan(table).any():
            return
        is_missing = np.zeros(len(table), bool)
        is_missing[samples.rows_among(indices)] = True
        if not (missing := np.flatnonzero(is_missing & np.isnan(table[:, 0, 0])).tolist()):
            return
        log.info(f"Computing the starting model's log-probabilities for {len(missing):,} sequences.")
        with self._starting_weights():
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

    @contextmanager
    def _starting_weights(self) -> Iterator[WeightSource]:
        """The engine has them meanwhile. Gives what they were read from."""
        if self._is_at_start:
            yield self._launch.weights.model.fill
            return
        with self._launch.supervisor.busy("loading the starting model"):
            if self._has_copy():
                fill = self._launch.weights.read_anew(open_together(self._copy.run_dir, self._world))
                self._engine.load_weights(fill)
            else:
                fill = self._load_from_source()
                self._keep_starting_weights()
        yield fill
        with self._launch.supervisor.busy("loading a checkpoint"):
            self._engine.load_weights(self._launch.weights.model.fill)

    def _load_from_source(self) -> WeightSource:
        source, run = self._record["init_from"], self._launch.job.recipe
        needs = "The reference of objective=dpo is the model that this run started from"
        try:
            fill = self._launch.weights.read_anew(source and open_together(Path(source), self._world))
            self._engine.load_weights(fill)
        except InputError as error:
            raise InputError(f"{needs}, which cannot be read: {error}") from None
        if self._record["weights"] and self._record["weights"] != _checksum(self._engine, fill):
            raise InputError(
                f"{needs}, and the weights of {source or run.model.pretrained or 'the model'} are no "
                "longer those. Restore them, or start a new run from this one with checkpoint.init_from."
            )
        return fill

    @property
    def _copy(self) -> CheckpointStore:
        return CheckpointStore(self._folder / f"start-{self._record['weights']}")

    def _has_copy(self) -> bool:
        return self._world.gather(bool(self._copy.steps()))[0]

    def _keep_starting_weights(self) -> None:
        """The engine must have them. A run prunes its checkpoints, and an adapter is soon replaced."""
        run = self._launch.job.recipe
        may_go = self._record["init_from"] or run.lora.init_from
        if not self._is_training or not may_go or self._has_copy():
            return
        with self._launch.supervisor.busy("saving"):
            if self._world.rank == 0:
                self._copy.clear_partials()
            self._world.gather(None)
            saver = Saver(self._copy, 0, self._world, base=self._launch.weights.base)
            snapshot = saver.snapshot(Progress(0, 0, "", {}))
            snapshot.files[CONFIG_FILE] = dump_yaml(to_plain(run))
            self._engine.save_weights(snapshot)
            saver.save(snapshot, background=False)

    def _read(self, file: Path, num_rows: int) -> np.ndarray:
        """The first rank reads, so that all agree on what is missing."""
        table = np.zeros((num_rows, max_pairs(self._launch.job.recipe.train.seq_len), 2))
        if self._world.rank == 0:
            table[:] = np.nan
            try:
                with np.load(file) as stored:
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


def _checksum(engine: Engine, fill: WeightSource) -> str:
    """Of the weights, on any layout and in any precision."""

    def unrounded(shard: LocalShard) -> list[tuple[tuple[int, ...], torch.Tensor]]:
        """What fp16 or narrow scales have rounded would give other values of bf16, so it is read again."""
        if shard.packing and shard.packing.scale_bits == 16:
            packing = shard.packing._replace(scale_bits=32)
            shape = (*shard.tensor.shape[:-1], packing.num_words)
            shard, wide = (
                replace(shard, packing=packing),
                torch.empty(shape, dtype=torch.int32, device=shard.device),
            )
        elif shard.tensor.dtype == torch.float16:
            wide = torch.empty(shard.tensor.shape)
        else:
            return shard.boxes(shard.tensor)
        shard.fill(fill, shard.name, wide)
        return shard.boxes(wide)

    own = {
        name: sum(int(box.bfloat16().view(torch.int16).sum()) for _, box in unrounded(shard))
        for name, shard in engine.shards.items()
        if shard.persistent and shard.owner
    }
    sums: dict[str, Any] = {}
    for part in engine.world.gather(own):
        sums |= {name: sums.get(name, 0) + number for name, number in part.items()}
    return digest_of(sorted(sums.items()))
