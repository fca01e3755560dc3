"""The training loop. Everything else that a run does hangs on it as a callback."""

from collections.abc import Callable, Sequence

from hyperlaunch.engine.engine import Engine, StepResult
from hyperlaunch.optim.build import AnyOptimizer
from hyperlaunch.tasks.batches import Batches


class StopTraining(Exception):
    """Raised on every rank, before the same step. The run saves, and ends as if it were done."""


class Callback:
    def before_step(self, number: int) -> None:
        """Steps count from 1. Raising here ends the loop between two steps."""

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        """The device may still be working on the step. Reading `result` here would wait for it."""


def fit(
    engine: Engine,
    optimizer: AnyOptimizer,
    batches: Batches,
    schedule: Callable[[int], float],
    callbacks: Sequence[Callback],
) -> None:
    for number in batches.steps:
        for callback in callbacks:
            callback.before_step(number)
        lr = schedule(number)
        for batch in batches.of_step(number):
            result = batches.checked(engine.step(batch, number))
            optimizer.update(result, lr)
        for callback in callbacks:
            callback.after_step(number, result, lr)
        del result  # With nothing left over, a GPU's allocator places every step's tensors alike.
