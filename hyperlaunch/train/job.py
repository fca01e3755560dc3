"""What each rank of `hyperlaunch train` does: find where the run stands, compile, and run the loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hyperlaunch.checkpoint.health import Diverged
from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.checkpoint.store import CheckpointStore
from hyperlaunch.checkpoint.trained import restore_optimizer
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import CONFIG_FILE, save_run
from hyperlaunch.data.order import Batching
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.held_folder import hold_folder
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.optim.choose import AnyOptimizer, optimizer_of
from hyperlaunch.optim.groups import assign_groups, describe_groups
from hyperlaunch.optim.schedule import learning_rate
from hyperlaunch.report.display import Display
from hyperlaunch.report.metrics_log import MetricsLog
from hyperlaunch.report.step_log import Row
from hyperlaunch.report.trackers import open_trackers
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train import run_folder
from hyperlaunch.train.agreement import check_same_setup, check_shared_folder, check_writable
from hyperlaunch.train.assemble import Assembly
from hyperlaunch.train.callbacks.checkpointing import Checkpointing
from hyperlaunch.train.callbacks.evaluation import (
    EarlyStopping,
    Evaluation,
    OutOfPatience,
    is_evaluation_due,
    reason_to_stop,
)
from hyperlaunch.train.callbacks.heartbeat import Heartbeat
from hyperlaunch.train.callbacks.metrics import Metrics, ideal_step_s
from hyperlaunch.train.callbacks.profiling import Profiling
from hyperlaunch.train.callbacks.stop_poll import StopPoll
from hyperlaunch.train.evaluate import eval_data_id, evaluate
from hyperlaunch.train.feed import training_batches
from hyperlaunch.train.loop import Callback, fit
from hyperlaunch.train.reference import ReferenceLogprobs
from hyperlaunch.train.start import find_start


def train(run: Run, world: World, supervisor: Supervisor) -> None:
    with hold_folder(Path(run.run.dir)) as folder:
        display = Display(supervisor.console, run.log.every, folder.with_names)
        with supervisor.busy("comparing the nodes"):
            check_same_setup(run, world)
            check_writable(folder.path, world, folder.with_names)
            check_shared_folder(folder.path, world, with_names=folder.with_names)
        Trainer(Assembly(run, world, supervisor, display.say), folder.path, display).train()


class Trainer:
    """One launch of a run. It hands each part the section of the config that the part reads."""

    def __init__(self, assembly: Assembly, folder: Path, display: Display) -> None:
        run, world, data = assembly.run, assembly.world, assembly.data
        self.assembly, self.folder, self.display = assembly, folder, display
        self.run, self.world, self.data, self.supervisor = run, world, data, assembly.supervisor
        if run.optimizer.groups:
            groups = assign_groups(assembly.model.module, run.optimizer)
            display.say("\n".join(describe_groups(groups, run.optimizer.lr)))
        with self.supervisor.busy("checking a checkpoint"):
            self.start = find_start(run, folder, data, assembly.model.pretrained_dir, world, display.say)
            done = self.start.progress
            self.length = RunLength(run.train, len(data.train), done.step, done.num_samples)
            self.length.check_not_past_the_end()
            self.health = run_folder.read_health(folder, done.step, world)
            self.history = run_folder.read_eval_history(
                folder, done.step, eval_data_id(data, run, done), world
            )

    def train(self) -> None:
        run, say = self.run, self.display.say
        if (run.checkpoint.keep_best or run.eval.patience) and self.history.has_other_data:
            say(
                "Earlier evaluations may have been on other data or of another loss, so later ones are not "
                "compared with them."
            )
        if why := self._why_finished():
            say(why)
            return
        dump_dir = self.folder / "graphs" if run.pass_config.passes.dump else None
        step = self.assembly.build(self.start.weights, dump_dir)
        self.reference = self._supply_reference(step) if run.objective.has_reference else None
        optimizer = optimizer_of(step, run, assign_groups(self.assembly.model.module, run.optimizer))
        if self.start.resumes and self.start.weights is not None:
            with self.supervisor.busy("loading a checkpoint"):
                restore_optimizer(step, optimizer, self.start.weights)
        # Only now is the launch accepted. One that was refused has left the folder as it was.
        with self._open_log() as log:
            try:
                self._run_steps(step, optimizer, log)
            except Diverged as error:
                raise Diverged(f"{error}{self.health.way_back()}") from None
        if best := self.history.best():
            say(f"The lowest evaluation loss is {best.loss:.6f}, at step {best.step}.")
            if not run.checkpoint.keep_best and best.step not in CheckpointStore(self.folder).steps():
                say("That step has no checkpoint. checkpoint.keep_best=true keeps one.")
        say(f"Done. The run is in {self.folder}.")

    def _supply_reference(self, step: Step) -> ReferenceLogprobs:
        data, length, weights = self.data, self.length, self.start.weights
        resumed = weights.folder if weights and self.start.resumes else None
        reference = ReferenceLogprobs(self.assembly, step, self.folder, resumed)
        batching = Batching(self.run.train.global_batch_size, len(data.train) if length.by_epoch else None)
        end = batching.position_after(length.samples_done, len(length.steps_left))
        reference.supply(data.train, data.fingerprint, range(length.samples_done, end))
        reference.supply_held_out()
        return reference

    def _why_finished(self) -> str | None:
        """A sentence, if this launch has nothing to do."""
        done, config = self.length.steps_done, self.run.eval
        if not self.start.resumes or self.start.goes_back:
            return None
        if self.data.eval is not None and is_evaluation_due(done, config, self.length, self.history):
            return None
        if not self.length.steps_left:
            return f"The run has reached {self.length.limit}. Raise that key to go on."
        if reason := reason_to_stop(config, self.history):
            return f"The run has stopped early at step {done}: {reason}. Raise that key to go on."
        return None

    @contextmanager
    def _open_log(self) -> Iterator[MetricsLog]:
        folder, done, say = self.folder, self.length.steps_done, self.display.say
        with self.supervisor.busy("opening the logs"):
            if self.world.rank == 0:
                if self.start.goes_back:
                    run_folder.abandon_after(done, folder, say)
                run_folder.record_launch(self.run, self.assembly.provenance, folder)
                log = MetricsLog(
                    self.length, self.display, folder, open_trackers(self.run, done, say, folder)
                )
            else:
                log = MetricsLog(self.length, self.display, folder=None, trackers=())
            self.world.gather(None)  # No rank saves a step whose earlier checkpoint is still being moved.
        failed = True
        try:
            yield log
            failed = False
        finally:
            with self.supervisor.busy("closing the logs"):
                log.close(failed)

    def _run_steps(self, step: Step, optimizer: AnyOptimizer, log: MetricsLog) -> None:
        run, world, supervisor, length = self.run, self.world, self.supervisor, self.length
        batch_size, numbers = run.train.global_batch_size, length.steps_left
        batches = training_batches(
            self.data.train, step.inputs, step.rows, batch_size, numbers, length.samples_done, length.by_epoch
        )
        schedule = partial(
            learning_rate, peak=run.optimizer.lr, schedule=run.lr_schedule, num_steps=length.last_step
        )

        stop_poll, saver = StopPoll(world, supervisor), self._saver(log)
        metrics = Metrics(
            world.device,
            batch_size * (run.train.seq_len if self.assembly.model.objective.has_sequences else 1),
            ideal_step_s(step, self.assembly.hardware, world.size),
            stop_poll.highest_memory_bytes,
            partial(self._record_step, log),
        )
        checkpointing = Checkpointing(
            run.checkpoint, self.start, length, step, optimizer, saver, self.health, metrics, supervisor
        )
        profiling = Profiling(run.profile.steps, self.folder / "traces", world, supervisor, metrics)
        callbacks: list[Callback] = [Heartbeat(stop_poll, numbers.start), metrics, checkpointing, profiling]
        evaluation = None
        if self.data.eval is not None:
            measure = partial(evaluate, step, self.data.eval, run.eval, batch_size, world, supervisor)
            on_best = checkpointing.on_best_evaluation
            evaluation = Evaluation(run.eval, length, self.history, measure, metrics, log, on_best)
            callbacks = [EarlyStopping(run.eval, self.history, numbers.start), *callbacks, evaluation]

        with self._ending_safely(checkpointing, profiling):
            with metrics.paused():
                stop_poll.poll()
                if not numbers:
                    checkpointing.save(background=False)
                # The last launch may have ended between a checkpoint and the evaluation of the same step.
                if evaluation is not None:
                    evaluation.evaluate_if_due(length.steps_done)
            fit(step, optimizer, batches, schedule, callbacks)

    @contextmanager
    def _ending_safely(self, checkpointing: Checkpointing, profiling: Profiling) -> Iterator[None]:
        """However the loop ends, save what is worth saving."""
        try:
            yield
        except OutOfPatience as reason:
            self.display.say(f"Stopping early after step {checkpointing.current_step}: {reason}.")
        except Stopped:
            if checkpointing.current_step > self.length.steps_done:
                self.display.say(f"Stopping after step {checkpointing.current_step}.")
                checkpointing.save(background=False)
            profiling.close()
            raise
        except HyperlaunchError:
            with self.supervisor.busy("saving"):
                checkpointing.saver.wait()  # It holds an earlier step, which was good.
            raise
        checkpointing.finish()
        profiling.close()

    def _record_step(self, log: MetricsLog, row: Row) -> None:
        log.record_step(row)
        number, loss, grad_norm, health = int(row["step"]), row["loss"], row["grad_norm"], self.health
        if health.record(number, loss, grad_norm) and health.is_warning_due():
            self.display.say(
                f"The checkpoint of step {number - 1} may have diverged: the next step has loss {loss:.4g} "
                f"and gradient norm {grad_norm:.3g}, and the loss had been {health.level:.4g} or less."
                f"{health.way_back()}"
            )

    def _saver(self, log: MetricsLog) -> Saver:
        config = self.run.checkpoint

        def before_commit(checkpoint: Path) -> None:
            save_run(self.run, checkpoint / CONFIG_FILE)
            self.assembly.provenance.write(checkpoint)
            if self.reference is not None:
                self.reference.write_record(checkpoint)
            log.sync()

        def after_commit(checkpoint: Path) -> None:
            self.display.say(f"Saved {checkpoint.parent.name}/{checkpoint.name}.")

        def protected(steps: Sequence[int]) -> set[int]:
            best = self.history.protected(steps) if config.keep_best else set()
            return self.health.protected(steps) | best

        store = CheckpointStore(self.folder)
        return Saver(
            store, config.keep, self.world, before_commit, after_commit, protected, self.assembly.base
        )
