"""Saving and loading for the step that `parallelize` gives to the user's own loop."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hyperlaunch.checkpoint.disk import writing
from hyperlaunch.checkpoint.find import open_together
from hyperlaunch.checkpoint.health import WINDOW, Diverged, Health
from hyperlaunch.checkpoint.manifest import MANIFEST, OPTIMIZERS, Progress
from hyperlaunch.checkpoint.read import Reader
from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.checkpoint.state import weight_boxes
from hyperlaunch.checkpoint.store import CheckpointStore
from hyperlaunch.checkpoint.torch_optimizer import Records, collect_state, load_state, state_to_load
from hyperlaunch.config.stored import CONFIG_FILE
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.folders import refuse_url
from hyperlaunch.graph.ir.step import PRECISIONS
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.runtime.step import Step, StepResult


class SavableStep(Step):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._health = Health()
        # The first steps since the last checkpoint. Reading them before the next save would stall a GPU.
        # Their figures are copied, since results that stayed alive would shift the later steps' memory.
        self._unread: list[int] = []
        self._figures = torch.zeros(WINDOW, 2, device=self.world.device)

    def __call__(
        self,
        tokens: Tensor | Batch,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        index: int | None = None,
    ) -> StepResult:
        result = super().__call__(tokens, labels, positions, index)
        if len(self._unread) < WINDOW:
            torch.stack([result.loss, result.grad_norm], out=self._figures[len(self._unread)])
            self._unread.append(self.index)
        return result

    def save(self, folder: str | Path, *optimizers: Optimizer, keep: int = 0) -> Path:
        """Write the weights and the optimizers' state to `folder`/checkpoints/step-N. Collective.

        N counts the calls of the step. The newest `keep` checkpoints stay, and the last from which a healthy
        step was taken. 0 keeps them all.
        """
        refuse_url("folder=", folder)
        store = CheckpointStore(Path(folder))
        boxes = weight_boxes(self)
        own: Records = {}
        with self._failing_together():
            if keep < 0:
                raise InputError(f"keep={keep} is too small. Use 0 to keep every checkpoint.")
            for optimizer in optimizers:
                state, described = collect_state(optimizer, self.shards)
                boxes, own = boxes | state, own | described
            if self.world.rank == 0:
                self._make_room(store)
        scale = self.loss_scale.to_plain() if self.loss_scale else None
        progress = Progress(self.index, 0, "", {}, PRECISIONS[self.dtype], loss_scale=scale)
        health = self._read_health()
        saver = Saver(store, keep, self.world, protected=health.protected, group=self._saving_group)
        try:
            saver.save(boxes, progress, background=False, records=own)
        except Diverged as error:
            if health.last_healthy not in store.steps():
                raise
            good = store.steps()[health.last_healthy]
            raise Diverged(
                f"{error} The last checkpoint from which a healthy step was taken is {good}."
            ) from None
        health.add_checkpoint(self.index)
        return store.final(self.index)

    def load(self, source: str | Path, *optimizers: Optimizer, missing_ok: bool = False) -> int:
        """Load a checkpoint, or the newest one that `save` put in a folder, from any layout. Collective.

        Returns the number of its step. With `missing_ok`, a folder that has none yet gives 0.
        """
        refuse_url("source=", source)
        source = Path(source)
        if missing_ok and self.world.gather(_is_empty(source))[0]:
            return 0
        saved = open_together(source, self.world)
        self._check_model(saved)
        if saved.base is not None:
            saved.open_base([saved.base], self.world)
        with self._failing_together():  # before anything is overwritten
            file = saved.folder / OPTIMIZERS
            records = json.loads(file.read_bytes()) if file.exists() else {}
            states = [state_to_load(optimizer, self.shards, saved, records) for optimizer in optimizers]
        for optimizer, state in zip(optimizers, states, strict=True):
            load_state(optimizer, state)
        for name, shard in self.shards.items():
            if shard.persistent:
                shard.fill(saved.fill, name, shard.tensor)
        if self.loss_scale is not None:
            self.loss_scale.restore(saved.progress.loss_scale)
        self.index = saved.step
        self._health, self._unread = Health([saved.step]), []
        return saved.step

    def _read_health(self) -> Health:
        for number, (loss, grad_norm) in zip(self._unread, self._figures.tolist(), strict=False):
            if math.isfinite(loss + grad_norm):
                self._health.record(number, loss, grad_norm)
        self._unread = []
        return self._health

    @cached_property
    def _saving_group(self) -> dist.ProcessGroup | None:
        return self.world.side_group()

    def _make_room(self, store: CheckpointStore) -> None:
        """After going back to an earlier step, the later checkpoints must not pass for the newest."""
        if any(store.folder.glob(f"step-*/{CONFIG_FILE}")):
            raise InputError(f"{store.run_dir} holds a run of `hyperlaunch train`. Save to another folder.")
        with writing(store.folder):
            store.clear_partials()
            if max(store.steps(), default=-1) >= self.index:
                store.abandon_after(self.index - 1, ())

    def _check_model(self, saved: Reader) -> None:
        shapes = {name: spec.shape for name, spec in self.graph.state.items() if spec.persistent}
        if different := shapes.items() ^ saved.shapes.items():
            name = min(different)[0]
            here, there = (list(each[name]) if name in each else "absent" for each in (shapes, saved.shapes))
            raise InputError(
                f"{name} is {here} in this model and {there} in {saved.folder}. Use the model that the "
                "checkpoint was saved from."
            )

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """What one rank refuses, all must refuse, or the others would wait for it."""
        message = ""
        try:
            yield
        except HyperlaunchError as error:
            message = str(error)
        for each in self.world.gather(message):
            if each:
                raise InputError(each)


def _is_empty(folder: Path) -> bool:
    store = CheckpointStore(folder)
    store.check_readable()
    return not store.steps() and not (folder / MANIFEST).exists()
