"""What the model gives a step's answers before it is updated, and what the starting model gives them.

Both run on the engine's own shards. The host keeps the starting values of what trains, and they take the
weights' place for that time. So no second model takes the device's memory, and with LoRA the copy is small.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hyperlaunch.data.answers import OLD, REFERENCE, AnswerRows
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.distributed.device import synchronize
from hyperlaunch.engine.batches import answer_batch
from hyperlaunch.engine.trimming import TypicalSteps
from hyperlaunch.run_folder.checkpoint.snapshot import Snapshot
from hyperlaunch.tasks.starting_weights import StartingWeights
from hyperlaunch.tasks.task import Launch


class AnswerLogprobs:
    """Its methods are collective."""

    def __init__(self, launch: Launch, steps: TypicalSteps) -> None:
        engine = self._engine = launch.engine
        self._start = StartingWeights(launch) if REFERENCE in engine.inputs else None
        if self._start is not None:
            saved = (x for x in engine.shards.values() if x.persistent)
            # Buffers change too, as the biases that balance experts do.
            changing = (x for x in saved if x.trainable or not engine.layout.state[x.name].is_parameter)
            self._weights = [shard.tensor.detach() for shard in changing]
            with self._start.in_engine():
                self._kept = [weight.to("cpu", copy=True) for weight in self._weights]
        num_steps = RunLength(launch.job.recipe.train, len(launch.data.train)).last_step
        with launch.supervisor.busy("compiling"):
            self._trimmer = engine.trimmer(steps, num_steps, training=False)

    def add_to(self, rows: AnswerRows, step: int) -> None:
        if OLD in self._engine.inputs:
            rows.measured[OLD] = self._measure(rows, step)
        if self._start is not None:
            with self._starting_model():
                rows.measured[REFERENCE] = self._measure(rows, step)

    def save_state(self, snapshot: Snapshot) -> None:
        if self._start is not None:
            self._start.save_state(snapshot)

    def _measure(self, rows: AnswerRows, step: int) -> np.ndarray:
        """[rows, seq_len]. One call gives back as many rows as a usual step has."""
        shape, numbers = self._engine.target.batch, range(len(rows.lengths))
        table = np.zeros((len(numbers), shape.seq_len), np.float32)
        for first in numbers[:: shape.global_batch_size]:
            some = numbers[first : first + shape.global_batch_size]
            totals = self._engine.measure(answer_batch(rows, self._engine.inputs, self._trimmer, step, some))
            table[some] = totals.sums["logprobs"][: len(some)].cpu().numpy()
        return table

    @contextmanager
    def _starting_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """By value, since a compiled step reads the weights where they are."""
        synchronize(self._engine.world.device)  # It may still be reading or writing offloaded weights.
        for number, weight in enumerate(self._weights):
            values = weight.to("cpu", copy=True)
            weight.copy_(self._kept[number])
            self._kept[number] = values
