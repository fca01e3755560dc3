"""The step that `parallelize` gives to the user's own loop, with saving and loading."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hyperlaunch.config.stored import CONFIG_FILE
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.engine.graph.engine import GraphEngine
from hyperlaunch.engine.overflow_guard import OverflowGuard
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.folders import refuse_url
from hyperlaunch.objectives.terms import Batch
from hyperlaunch.optim.torch_state import load_state, save_optimizer, state_to_load
from hyperlaunch.run_folder.checkpoint.find import open_together
from hyperlaunch.run_folder.checkpoint.manifest import MANIFEST, Progress
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.run_folder.disk import writing
from hyperlaunch.run_folder.health import WINDOW, Diverged, Health


class Step(GraphEngine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.check: Callable[[], None] = lambda: None  # runs ahead of each call
        self._overflow_guard: OverflowGuard | None = None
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
        """Run forward and backward on this rank's `rows` of the batch, and set each parameter's `.grad`.

        `tokens` may be the whole batch, as tensors by name.
        Labels below 0 are not counted. Dropout draws by `index`, which counts the calls unless it is given.
        """
        self.check()
        result = self.step(_by_name(tokens, labels, positions), self.index + 1 if index is None else index)
        if self._overflow_guard is not None and result.loss_scale is not None:
            figures = torch.stack([result.loss, result.grad_norm, result.loss_scale])
            self._overflow_guard.after_step(self.index, figures, self._held_gradients().values())
        if len(self._unread) < WINDOW:
            torch.stack([result.loss, result.grad_norm], out=self._figures[len(self._unread)])
            self._unread.append(self.index)
        return result

    def parameters(self) -> list[Tensor]:
        """Those of `named_parameters`."""
        return [tensor for _, tensor in self.named_parameters()]

    def evaluate(
        self, tokens: Tensor | Batch, labels: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """In eval mode, the loss summed over all ranks' counted tokens, and their number."""
        totals = self.measure(_by_name(tokens, labels, positions))
        total = totals.loss() * totals.num_tokens if totals.terms else totals.sums[""]
        return total, totals.num_tokens.long()

    def guard_against_overflow(self) -> None:
        """For a loop that updates the weights without asking whether the step was finite."""
        if self.loss_scale is not None:
            trainable = [shard.tensor for shard in self.shards.values() if shard.trainable]
            self._overflow_guard = OverflowGuard(trainable, self.world.device)

    def close(self) -> None:
        """Leave the other ranks. Collective."""
        self.world.gather(None)
        self.world.close()

    def save(self, folder: str | Path, *optimizers: Optimizer, keep: int = 0) -> Path:
        """Write the weights and the optimizers' state to `folder`/checkpoints/step-N. Collective.

        N counts the calls of the step. The newest `keep` checkpoints stay, and the last from which a healthy
        step was taken. 0 keeps them all.
        """
        refuse_url("folder=", folder)
        store = CheckpointStore(Path(folder))
        snapshot = Snapshot(Progress(self.index, 0, "", {}))
        self.save_state(snapshot)
        with self._failing_together():
            if keep < 0:
                raise InputError(f"keep={keep} is too small. Use 0 to keep every checkpoint.")
            for optimizer in optimizers:
                save_optimizer(optimizer, self.shards, snapshot)
            if self.world.rank == 0:
                self._make_room(store)
        health = self._read_health()
        saver = Saver(store, keep, self.world, protected=health.protected, group=self._saving_group)
        try:
            saver.save(snapshot, background=False)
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
            records = saved.optimizer_records()
            states = [state_to_load(optimizer, self.shards, saved, records) for optimizer in optimizers]
        for optimizer, state in zip(optimizers, states, strict=True):
            load_state(optimizer, state)
        self.load_weights(saved.fill)
        self.restore_state(saved)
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


def _by_name(tokens: Tensor | Batch, labels: Tensor | None, positions: Tensor | None) -> Batch:
    if isinstance(tokens, Tensor):
        given = {"tokens": tokens, "labels": labels, "positions": positions}
        return {name: x for name, x in given.items() if x is not None}
    if labels is not None or positions is not None:
        raise InputError("A batch of named tensors comes alone. Give the step's number as index=N.")
    return tokens
