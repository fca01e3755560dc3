"""All that a run does between its steps, in order, and however the loop ends."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from hyperlaunch.config.schema.hardware import known_hardware
from hyperlaunch.distributed.device import device_name
from hyperlaunch.engine.hardware import stated_hardware
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.machine.cache import trim_in_background
from hyperlaunch.optim.average import WeightAverage
from hyperlaunch.report.display import Display
from hyperlaunch.report.metrics_log import MetricsLog
from hyperlaunch.report.trackers import open_trackers
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import HasState
from hyperlaunch.run_folder.folder import RunFolder
from hyperlaunch.run_folder.health import Diverged
from hyperlaunch.run_folder.step_log import Row
from hyperlaunch.tasks.task import BaseTask, Launch
from hyperlaunch.train.callbacks.answering import Answering
from hyperlaunch.train.callbacks.checkpointing import Checkpointing
from hyperlaunch.train.callbacks.custom import CustomCallbacks
from hyperlaunch.train.callbacks.evaluation import Averaging, EarlyStopping, Evaluation
from hyperlaunch.train.callbacks.heartbeat import Heartbeat
from hyperlaunch.train.callbacks.metrics import Metrics, ideal_step_s
from hyperlaunch.train.callbacks.profiling import Profiling
from hyperlaunch.train.loop import Callback, StopTraining

log = logging.getLogger(__name__)


class StandardCallbacks:
    """`parts` are the others whose state a checkpoint holds."""

    def __init__(
        self, launch: Launch, task: BaseTask, folder: RunFolder, display: Display, parts: Sequence[HasState]
    ) -> None:
        self._launch, self._folder, self._display, self._run = launch, folder, display, launch.job.recipe
        self._world, self._supervisor, self._length = (
            launch.engine.world,
            launch.supervisor,
            folder.start.length,
        )
        self._task, self._prompts = task, None
        if self._run.eval.prompts:
            from hyperlaunch.train.eval_prompts import EvalPrompts

            self._prompts = EvalPrompts(launch, task)
        decay = self._run.train.ema_decay
        self._average = None if decay is None else WeightAverage(launch.engine, decay)
        self._custom = CustomCallbacks(launch, self._length.last_step)
        self._own: list[CustomCallbacks | WeightAverage] = [self._custom, *filter(None, [self._average])]
        self._parts = [*parts, *self._own, folder]
        folder.provenance.note_imports()

    def restore_state(self, saved: Reader) -> None:
        for part in self._own:
            part.restore_state(saved)
        if self._custom.callbacks and (row := self._folder.evaluation_of(saved.step)):
            measured = {name: x for name, x in row.items() if name.startswith("eval_")}
            self._custom.after_evaluation(saved.step, measured)  # It may have followed the checkpoint.

    @contextmanager
    def running(self) -> Iterator[list[Callback]]:
        """Opens the logs, and gives the callbacks for the loop."""
        try:
            with self._open_logs() as logs, self._in_order(logs) as callbacks:
                yield callbacks
        except Diverged as error:
            raise Diverged(f"{error}{self._folder.health.way_back()}") from None
        finally:
            if self._prompts is not None:
                self._prompts.close()

    @contextmanager
    def _open_logs(self) -> Iterator[MetricsLog]:
        folder, length, is_first = self._folder, self._length, self._world.rank == 0
        with self._supervisor.busy("opening the logs"):
            if is_first:
                folder.begin()
            if self._world.local_rank == 0:
                trim_in_background()  # Only now does the run hold its data and its programs.
            job, goes_back = self._launch.job, folder.start.goes_back
            trackers = open_trackers(job, length.steps_done, folder.path, goes_back) if is_first else ()
            path, answers_every = folder.path if is_first else None, self._run.log.answers_every
            logs = MetricsLog(length, self._display, path, trackers, answers_every)
            self._world.gather(None)  # No rank saves a step whose earlier checkpoint is still being moved.
        failed = True
        try:
            yield logs
            failed = False
        finally:
            with self._supervisor.busy("closing the logs"):
                logs.close(failed)

    @contextmanager
    def _in_order(self, logs: MetricsLog) -> Iterator[list[Callback]]:
        run, folder, length, supervisor = self._run, self._folder, self._length, self._supervisor
        stop_poll, first = StopPoll(self._world, supervisor), length.steps_left.start
        metrics = self._metrics(stop_poll, logs)
        saver = folder.saver(self._launch.weights.base, before_commit=logs.sync)
        checkpointing = Checkpointing(run.checkpoint, folder, self._parts, saver, metrics, supervisor)
        profiling = Profiling(run.profile.steps, folder.path / "traces", self._world, supervisor, metrics)
        callbacks: list[Callback] = [Heartbeat(stop_poll, first)]
        if self._average is not None:
            callbacks.append(Averaging(self._average))
        callbacks += [self._custom, metrics, checkpointing, profiling]
        evaluation = None
        if self._launch.data.eval is not None:
            on_best = checkpointing.on_best_evaluation
            evaluation = Evaluation(
                run.eval,
                length,
                folder.evaluations,
                self._evaluate,
                metrics,
                logs,
                on_best,
                self._custom.after_evaluation,
            )
            callbacks = [EarlyStopping(run.eval, folder.evaluations, first), *callbacks, evaluation]
        answering = Answering(run.eval, folder, self._answer, metrics, logs)
        callbacks.append(answering)

        with self._ending_safely(checkpointing, profiling):
            with metrics.paused():
                stop_poll.poll()
                if not length.steps_left:
                    checkpointing.save(background=False)
                # The last launch may have ended between a checkpoint and the evaluation of the same step.
                if evaluation is not None:
                    evaluation.evaluate_if_due(length.steps_done)
                answering.answer_if_due(length.steps_done)
            yield callbacks

    @contextmanager
    def _ending_safely(self, checkpointing: Checkpointing, profiling: Profiling) -> Iterator[None]:
        """However the loop ends, save what is worth saving."""
        try:
            yield
        except StopTraining as reason:
            log.info(f"Stopping early after step {checkpointing.current_step}: {reason}.")
        except Stopped:
            if checkpointing.current_step > self._length.steps_done:
                log.info(f"Stopping after step {checkpointing.current_step}.")
                checkpointing.save(background=False)
            profiling.close()
            raise
        except HyperlaunchError as error:
            if error.is_between_steps and checkpointing.current_step > self._length.steps_done:
                checkpointing.save(background=False)
            with self._supervisor.busy("saving"):
                checkpointing.saver.wait()  # It holds an earlier step, which was good.
            raise
        checkpointing.finish()
        profiling.close()

    def _metrics(self, stop_poll: StopPoll, logs: MetricsLog) -> Metrics:
        world, batch = self._world, self._launch.engine.target.batch
        has_sequences = self._launch.weights.model.objective.has_sequences
        name = world.gather(device_name(world.device))[0]
        hardware = stated_hardware(self._run.hardware, world) or known_hardware(name)
        return Metrics(
            world.device,
            batch.global_batch_size * (batch.seq_len if has_sequences else 1),
            ideal_step_s(self._launch.engine, hardware, world.size),
            stop_poll.highest_memory_bytes,
            partial(self._record_step, logs),
            batch.varies,
        )

    def _evaluate(self, number: int) -> Row:
        with self._average.in_place_of_weights() if self._average else nullcontext():
            return self._task.evaluate(self._launch, number)

    def _answer(self, number: int) -> list[dict[str, Any]]:
        assert self._prompts is not None
        with self._average.in_place_of_weights() if self._average else nullcontext():
            return self._prompts.answer(number)

    def _record_step(self, logs: MetricsLog, row: Row) -> None:
        number, loss, grad_norm, health = int(row["step"]), row["loss"], row["grad_norm"], self._folder.health
        logs.record_step(self._custom.with_logged_values(row))
        if health.record_row(row) and health.is_warning_due():
            log.info(
                f"The checkpoint of step {number - 1} may have diverged: the next step has loss {loss:.4g} "
                f"and gradient norm {grad_norm:.3g}, and the loss had been {health.level:.4g} or less."
                f"{health.way_back()}"
            )
