"""Save a checkpoint when one is due."""

from dataclasses import replace

from hyperlaunch.checkpoint.health import Health
from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.checkpoint.state import collect
from hyperlaunch.config.schema.run import Run
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.runtime.step import Step, StepResult
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback, is_due
from hyperlaunch.train.start import Start


class Checkpointing(Callback):
    def __init__(
        self,
        run: Run,
        step: Step,
        optimizer: Optimizer,
        saver: Saver,
        recorder: Metrics,
        supervisor: Supervisor,
        start: Start,
        health: Health,
    ) -> None:
        self.run, self.step, self.optimizer, self.saver = run, step, optimizer, saver
        self.recorder, self.supervisor, self.health = recorder, supervisor, health
        self.start, self.current_step = start.progress, start.progress.step
        self.saved_step = start.progress.step if start.resumes else None

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.current_step = number
        self.saver.check()
        if is_due(number, self.run.checkpoint.every, self.run.train.steps):
            # Nothing follows the last step that would be worth a second copy of the state.
            self.save(background=self.run.checkpoint.background and number < self.run.train.steps)
        else:
            self.saver.prune_in_background()

    def save(self, background: bool) -> None:
        """Save the current step, unless that has been done."""
        with self.recorder.paused(), self.supervisor.busy("saving"):
            if self.saved_step != self.current_step:
                boxes, num_updates = collect(self.step, self.optimizer)
                consumed = (self.current_step - self.start.step) * self.run.train.global_batch_size
                progress = replace(
                    self.start,
                    step=self.current_step,
                    num_samples=self.start.num_samples + consumed,
                    num_updates=num_updates,
                    precision="bf16" if self.step.dtype.itemsize == 2 else "fp32",
                )
                self.saver.save(boxes, progress, background)
                self.saved_step = self.current_step
                self.health.add_checkpoint(self.current_step)
            if not background:
                self.saver.wait()
