"""Save a checkpoint when one is due."""

from dataclasses import replace

from hyperlaunch.checkpoint.health import Health
from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.checkpoint.trained import collect
from hyperlaunch.config.schema.training import CheckpointConfig
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.graph.ir.step import PRECISIONS
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.optim.choose import AnyOptimizer
from hyperlaunch.runtime.step import Step, StepResult
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback
from hyperlaunch.train.start import Start


class Checkpointing(Callback):
    def __init__(
        self,
        config: CheckpointConfig,
        start: Start,
        length: RunLength,
        step: Step,
        optimizer: AnyOptimizer,
        saver: Saver,
        health: Health,
        metrics: Metrics,
        supervisor: Supervisor,
    ) -> None:
        self.config, self.start, self.length = config, start.progress, length
        self.step, self.optimizer, self.saver = step, optimizer, saver
        self.health, self.metrics, self.supervisor = health, metrics, supervisor
        self.current_step = start.progress.step
        self.saved_step = start.progress.step if start.resumes else None

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.current_step = number
        self.saver.check()
        if self.length.is_due(number, self.config.every, self.config.per_epoch):
            # Nothing follows the last step that would be worth a second copy of the state.
            self.save(background=self.config.background and number < self.length.last_step)
        else:
            self.saver.prune_in_background()

    def on_best_evaluation(self) -> None:
        if self.config.keep_best and self.saved_step != self.current_step:
            self.save(background=self.config.background)

    def finish(self) -> None:
        """Save where the run has ended. Its last evaluation may have freed an earlier best checkpoint."""
        self.save(background=False)
        with self.supervisor.busy("saving"):
            self.saver.prune_in_background()
            self.saver.wait()

    def save(self, background: bool) -> None:
        """Save the current step, unless that has been done."""
        with self.metrics.paused(), self.supervisor.busy("saving"):
            if self.saved_step != self.current_step:
                boxes, num_updates, records = collect(self.step, self.optimizer, self.saver.left_out)
                progress = replace(
                    self.start,
                    step=self.current_step,
                    num_samples=self.length.samples_after(self.current_step),
                    num_updates=num_updates,
                    precision=PRECISIONS[self.step.dtype],
                    loss_scale=self.step.loss_scale.to_plain() if self.step.loss_scale else None,
                )
                self.saver.save(boxes, progress, background, records)
                self.saved_step = self.current_step
                self.health.add_checkpoint(self.current_step)
            if not background:
                self.saver.wait()
