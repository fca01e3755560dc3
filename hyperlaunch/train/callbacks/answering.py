"""Answer `eval.prompts` at the steps of evaluations, also in a run that has no held-out data."""

from collections.abc import Callable
from typing import Any

from hyperlaunch.config.schema.training import EvalConfig
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.report.metrics_log import MetricsLog
from hyperlaunch.run_folder.folder import RunFolder
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback


class Answering(Callback):
    def __init__(
        self,
        config: EvalConfig,
        folder: RunFolder,
        answer: Callable[[int], list[dict[str, Any]]],
        metrics: Metrics,
        log: MetricsLog,
    ) -> None:
        self.config, self.folder, self.answer, self.metrics, self.log = config, folder, answer, metrics, log

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.answer_if_due(number)

    def answer_if_due(self, number: int) -> None:
        if are_answers_due(number, self.config, self.folder):
            with self.metrics.paused():
                self.log.record_answers(number, self.answer(number))


def are_answers_due(step: int, config: EvalConfig, folder: RunFolder) -> bool:
    """Collective."""
    length = folder.start.length
    if not config.prompts or not length.is_due(step, config.every, config.per_epoch):
        return False
    return step > length.steps_done or not folder.has_answers(step)
