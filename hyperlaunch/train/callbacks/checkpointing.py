"""Save a checkpoint when one is due."""

from collections.abc import Sequence
from dataclasses import replace

from hyperlaunch.config.schema.training import CheckpointConfig
from hyperlaunch.engine.engine import StepResult
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.run_folder.checkpoint.saver import Saver
from hyperlaunch.run_folder.checkpoint.snapshot import HasState
from hyperlaunch.run_folder.folder import RunFolder
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.loop import Callback


class Checkpointing(Callback):
    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        parts: Sequence[HasState],
        saver: Saver,
        metrics: Metrics,
        supervisor: Supervisor,
    ) -> None:
        self.config, self.parts, self.saver = config, parts, saver
        self.start, self.length, self.health = folder.start.progress, folder.start.length, folder.health
        self.folder, self.metrics, self.supervisor = folder, metrics, supervisor
        self.current_step = self.start.step
        self.saved_step = self.start.step if folder.start.resumed else None

    def after_step(self, number: int, result: StepResult, lr: float) -> None:
        self.current_step = number
        self.saver.check()
        self.folder.check_held()
        if self.length.is_due(number, self.config.every, self.config.per_epoch):
            # Nothing follows the last step that would be worth a second copy of the state.
            self.save(self.config.background and number < self.length.last_step, waits_for_upload=False)
        else:
            self.saver.prune_in_background()

    def on_best_evaluation(self) -> None:
        if self.config.keep_best and self.saved_step != self.current_step:
            self.save(self.config.background, waits_for_upload=False)

    def finish(self) -> None:
        """Save where the run has ended. Its last evaluation may have freed an earlier best checkpoint."""
        self.save(background=False)
        with self.supervisor.busy("saving"):
            self.saver.prune_in_background()
            self.saver.wait()

    def save(self, background: bool, waits_for_upload: bool = True) -> None:
        """Save the current step, unless that has been done."""
        with self.metrics.paused(), self.supervisor.busy("saving"):
            if self.saved_step != self.current_step:
                num_samples = self.length.samples_after(self.current_step)
                progress = replace(
                    self.start, step=self.current_step, num_samples=num_samples, num_updates={}
                )
                snapshot = self.saver.snapshot(progress)
                for part in self.parts:
                    part.save_state(snapshot)
                self.saver.save(snapshot, background, waits_for_upload)
                self.saved_step = self.current_step
                self.health.add_checkpoint(self.current_step)
            if not background and waits_for_upload:
                self.saver.wait()
