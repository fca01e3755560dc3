"""The callbacks that keep a run alive, save it and evaluate it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from hyperlaunch.checkpoint.health import Health
from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.config.run import Run
from hyperlaunch.graph.garbage import freeze_survivors
from hyperlaunch.launch.supervisor import Stopped, Supervisor
from hyperlaunch.runtime.step import Step, StepResult
from hyperlaunch.train.loop import Callback
from hyperlaunch.train.metrics import Recorder
from hyperlaunch.train.optimizer import Optimizer
from hyperlaunch.train.pulse import Pulse
from hyperlaunch.train.start import Start
from hyperlaunch.train.state import collect


def _is_due(number: int, every: int, last: int) -> bool:
    return number == last or (every > 0 and number > 0 and number % every == 0)


class Heartbeat(Callback):
    """Reports progress, and ends the loop at a boundary that all ranks agree on."""

    def __init__(self, pulse: Pulse, first: int) -> None:
        self.pulse, self.first = pulse, first
        self.warming_up = ExitStack()

    def before_step(self, number: int) -> None:
        if self.pulse.signal is not None:
            raise Stopped(self.pulse.signal)
        if number == self.first:  # It loads kernels and opens connections.
            self.warming_up.enter_context(self.pulse.supervisor.busy("running the first step"))

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        if number == self.first:
            freeze_survivors()
        self.pulse.beat()
        self.warming_up.close()


class Checkpointing(Callback):
    def __init__(
        self,
        run: Run,
        step: Step,
        optimizer: Optimizer,
        saver: Saver,
        recorder: Recorder,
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
        if _is_due(number, self.run.checkpoint.every, self.run.train.steps):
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


class Evaluation(Callback):
    """It follows `Checkpointing`, so that a failure here cannot cost the steps before it."""

    def __init__(self, run: Run, recorder: Recorder, evaluate: Callable[[int], None]) -> None:
        self.run, self.recorder, self.evaluate = run, recorder, evaluate

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.evaluate_if_due(number)

    def evaluate_if_due(self, number: int) -> None:
        if _is_due(number, self.run.eval.every, self.run.train.steps):
            with self.recorder.paused():
                self.evaluate(number)
