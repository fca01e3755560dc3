"""Evaluate on held-out data when that is due, and end a run that no longer improves on it."""

from collections.abc import Callable

from hyperlaunch.config.schema.training import EvalConfig
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.optim.average import WeightAverage
from hyperlaunch.report.metrics_log import MetricsLog
from hyperlaunch.run_folder.evaluations import EvalHistory
from hyperlaunch.run_folder.step_log import Row
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback, StopTraining


class Evaluation(Callback):
    """It follows `Checkpointing`, so that a failure here cannot cost the steps before it."""

    def __init__(
        self,
        config: EvalConfig,
        length: RunLength,
        history: EvalHistory,
        evaluate: Callable[[int], Row],
        metrics: Metrics,
        log: MetricsLog,
        on_best: Callable[[], None],
        with_additions: Callable[[int, Row], Row],
    ) -> None:
        self.config, self.length, self.history = config, length, history
        self.evaluate, self.metrics, self.log, self.on_best = evaluate, metrics, log, on_best
        self.with_additions = with_additions

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.evaluate_if_due(number)

    def evaluate_if_due(self, number: int) -> None:
        if not is_evaluation_due(number, self.config, self.length, self.history):
            return
        with self.metrics.paused():
            row = self.with_additions(number, self.evaluate(number))
            self.log.record_evaluation(number, row, self.history.data_id)
            self.history.add(number, row["eval_loss"])
        if self.history.num_since_best() == 0:
            self.on_best()


class Averaging(Callback):
    def __init__(self, average: WeightAverage) -> None:
        self.average = average

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.average.update()


class EarlyStopping(Callback):
    def __init__(self, config: EvalConfig, history: EvalHistory, first: int) -> None:
        self.config, self.history, self.first = config, history, first

    def before_step(self, number: int) -> None:
        may_have_changed = number == self.first or number - 1 in self.history
        if may_have_changed and (reason := reason_to_stop(self.config, self.history)):
            raise StopTraining(reason)


def is_evaluation_due(step: int, config: EvalConfig, length: RunLength, history: EvalHistory) -> bool:
    return step not in history and length.is_due(step, config.every, config.per_epoch)


def reason_to_stop(config: EvalConfig, history: EvalHistory) -> str | None:
    count = history.num_since_best()
    if config.patience is None or count < config.patience:
        return None
    evaluations = f"{count} evaluation{'s' * (count != 1)}"
    stall = "the reward has not risen" if history.is_of_rewards else "the loss has not fallen"
    return f"{stall} in {evaluations}, and eval.patience={config.patience}"
