"""The model that a run started from, for a loss that compares with it.

RUN_DIR/reference/start-ID   its weights, if they came from a checkpoint or an adapter, which may go
reference.json               in each checkpoint: where they came from, and their checksum
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.stored import CONFIG_FILE, to_plain
from hyperlaunch.config.yaml_file import dump_yaml
from hyperlaunch.data.cache import digest_of
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.shards import LocalShard, WeightSource
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place, place_of
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at
from hyperlaunch.run_folder.checkpoint.find import open_together
from hyperlaunch.run_folder.checkpoint.manifest import Progress
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.run_folder.checkpoint.store import Store
from hyperlaunch.tasks.task import Launch

log = logging.getLogger(__name__)

FORMAT = 1
_RECORD = "reference.json"


class StartingWeights:
    """Its methods are collective."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._engine, self._folder = launch, launch.engine, launch.home / "reference"
        self._world, self._is_training = launch.engine.world, launch.samples is not None
        self._is_at_start = False
        run, resumed = launch.job.recipe, launch.resumed
        if resumed is not None and (resumed / _RECORD).exists():
            self._record = json.loads((resumed / _RECORD).read_bytes())
            if self._record["format"] > FORMAT:
                raise InputError(f"A later hyperlaunch wrote {resumed / _RECORD}. Upgrade to go on from it.")
            return
        source: Place | str | None
        if resumed is None:
            source, self._is_at_start = launch.weights.checkpoint, True
        elif self._is_training:  # The run has had another objective until now.
            source, self._is_at_start = store_at(launch.job.folder).folder / resumed.name, True
            log.info(f"The reference of objective={run.objective.kind} is the model of {resumed.name}.")
        else:
            source = run.checkpoint.init_from
        self._record = {"format": FORMAT, "init_from": source and str(source), "weights": None}
        with self.in_engine() as fill:
            self._record["weights"] = _checksum(self._engine, fill)
            self._keep_starting_weights()
        settings = written_tree(run)["model"], plain(run.lora), str(self._engine.dtype)
        self._record["settings"] = digest_of(*settings)

    def save_state(self, snapshot: Snapshot) -> None:
        snapshot.files[_RECORD] = json.dumps(self._record) + "\n"

    @property
    def identity(self) -> tuple[str, str]:
        """Digests of the weights, and of the settings under which they run."""
        return self._record["weights"], self._record["settings"]

    @contextmanager
    def in_engine(self) -> Iterator[WeightSource]:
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
        needs = f"The reference of objective={run.objective.kind} is the model that this run started from"
        try:
            fill = self._launch.weights.read_anew(source and open_together(place_of(source), self._world))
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
    def _copy(self) -> Store:
        return store_at(self._folder / f"start-{self._record['weights']}")

    def _has_copy(self) -> bool:
        return self._world.gather(self._world.rank == 0 and bool(self._copy.steps()))[0]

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
