"""Evaluate on held-out data when that is due."""

from collections.abc import Callable

from hyperlaunch.config.schema.run import Run
from hyperlaunch.runtime.step import StepResult
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback, is_due


class Evaluation(Callback):
    """It follows `Checkpointing`, so that a failure here cannot cost the steps before it."""

    def __init__(self, run: Run, recorder: Metrics, evaluate: Callable[[int], None]) -> None:
        self.run, self.recorder, self.evaluate = run, recorder, evaluate

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.evaluate_if_due(number)

    def evaluate_if_due(self, number: int) -> None:
        if is_due(number, self.run.eval.every, self.run.train.steps):
            with self.recorder.paused():
                self.evaluate(number)
