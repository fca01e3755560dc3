"""Where a run ends, in steps or in epochs, and how far through the data each step is."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.data.order import Batching
from hyperlaunch.errors import InputError


@dataclass(frozen=True)
class RunLength:
    """A launch begins after `steps_done` steps, which have read `samples_done` samples.

    Epochs are counted from there, in samples, because earlier launches may have had another batch size.
    """

    train: TrainConfig
    epoch_size: int
    steps_done: int = 0
    samples_done: int = 0

    @property
    def by_epoch(self) -> bool:
        return self.train.epochs is not None

    @cached_property
    def last_step(self) -> int:
        if not self.by_epoch:
            assert self.train.steps is not None
            return self.train.steps
        end_of_epochs = self.steps_done + self._steps_until(self._samples_in_epochs())
        return end_of_epochs if self.train.steps is None else min(self.train.steps, end_of_epochs)

    @property
    def steps_left(self) -> range:
        return range(self.steps_done + 1, self.last_step + 1)

    @property
    def samples_left(self) -> range:
        return range(self.samples_done, self.samples_after(max(self.last_step, self.steps_done)))

    @property
    def limit(self) -> str:
        """The key that ends the run, with its value."""
        if self.last_step == self.train.steps:
            return f"train.steps={self.train.steps}"
        return f"train.epochs={self.train.epochs:g}"

    def samples_after(self, step: int) -> int:
        """Padding is not counted."""
        return self._batching.position_after(self.samples_done, step - self.steps_done)

    def epoch_after(self, step: int) -> float:
        return self.samples_after(step) / self.epoch_size

    def is_due(self, step: int, every: int, per_epoch: int) -> bool:
        """At the last step, every `every` steps, and at the end of each of `per_epoch` parts of an epoch."""
        if step == self.last_step:
            return True
        if step == 0:
            return False
        return (every > 0 and step % every == 0) or self._ends_part_of_epoch(step, per_epoch)

    def check_not_past_the_end(self) -> None:
        if self.train.epochs is None:
            return
        # After a change of batch size, the last batch may reach beyond a fraction of an epoch.
        with_last_batch = self._samples_in_epochs() + self.train.global_batch_size - 1
        if self.samples_done > min(with_last_batch, math.ceil(self.train.epochs) * self.epoch_size):
            raise InputError(
                f"train.epochs={self.train.epochs:g}, and the run has done "
                f"{self.epoch_after(self.steps_done):.4g} epochs by step {self.steps_done}. Use more, go "
                "back with checkpoint.resume_from=STEP, or choose another run.dir for a new run."
            )

    @property
    def _batching(self) -> Batching:
        return Batching(self.train.global_batch_size, self.epoch_size if self.by_epoch else None)

    def _samples_in_epochs(self) -> int:
        """A fraction of an epoch is that fraction of its steps, rounded up."""
        whole, fraction = divmod(Fraction(str(self.train.epochs)), 1)
        num_steps = math.ceil(fraction * self._batching.steps_left_in_epoch(0))
        return self._batching.position_after(whole * self.epoch_size, num_steps)

    def _steps_until(self, end: int) -> int:
        batch_size = self.train.global_batch_size
        next_epoch = (self.samples_done // self.epoch_size + 1) * self.epoch_size
        if end <= next_epoch:
            return max(0, math.ceil((end - self.samples_done) / batch_size))
        whole_epochs, samples = divmod(end - next_epoch, self.epoch_size)
        return (
            self._batching.steps_left_in_epoch(self.samples_done)
            + whole_epochs * self._batching.steps_left_in_epoch(0)
            + math.ceil(samples / batch_size)
        )

    def _ends_part_of_epoch(self, step: int, num_parts: int) -> bool:
        samples = self.samples_after(step)
        if not (self.by_epoch and num_parts and samples):
            return False
        after = samples % self.epoch_size
        if after == 0:
            return True
        before = max(after - self.train.global_batch_size, 0)
        return before * num_parts // self.epoch_size < after * num_parts // self.epoch_size
