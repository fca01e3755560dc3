"""What each rank of `hyperlaunch train` does."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from hyperlaunch.checkpoint.disk import writing
from hyperlaunch.checkpoint.health import Diverged, Health
from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.checkpoint.state import restore_optimizer
from hyperlaunch.checkpoint.store import CheckpointStore
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import CONFIG_FILE, save_run
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.held_folder import hold_folder
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.optim.optimizer import Optimizer
from hyperlaunch.optim.schedule import learning_rate
from hyperlaunch.report.display import Display
from hyperlaunch.report.metrics_log import MetricsLog
from hyperlaunch.report.step_log import Row
from hyperlaunch.runtime.device import peak_memory_bytes
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train.agreement import check_same_setup, check_shared_folder, check_writable
from hyperlaunch.train.assemble import Assembly
from hyperlaunch.train.callbacks.checkpointing import Checkpointing
from hyperlaunch.train.callbacks.evaluation import Evaluation
from hyperlaunch.train.callbacks.heartbeat import Heartbeat
from hyperlaunch.train.callbacks.metrics import Metrics
from hyperlaunch.train.callbacks.profiling import Profiling
from hyperlaunch.train.callbacks.stop_poll import StopPoll
from hyperlaunch.train.evaluate import evaluate
from hyperlaunch.train.feed import training_batches
from hyperlaunch.train.loop import Callback, fit
from hyperlaunch.train.start import Start, find_start


def train(run: Run, world: World, supervisor: Supervisor) -> None:
    with hold_folder(Path(run.run.dir)) as folder:
        display = Display(supervisor.console, run.train.steps, run.log.every, folder.with_names)
        with supervisor.busy("comparing the nodes"):
            check_same_setup(run, world)
            check_writable(folder.path, world, folder.with_names)
            check_shared_folder(folder.path, world, with_names=folder.with_names)
        _train_in(folder.path, Assembly(run, world, supervisor, display.say), display)


def _train_in(folder: Path, assembly: Assembly, display: Display) -> None:
    run, world, supervisor = assembly.run, assembly.world, assembly.supervisor
    with supervisor.busy("checking a checkpoint"):
        start = find_start(run, folder, assembly.data, world, display.say)
    is_finished = start.resumes and start.progress.step == run.train.steps and not start.goes_back
    if is_finished and assembly.data.eval is None:
        display.say(f"The run has reached train.steps={run.train.steps}. Raise that key to go on.")
        return
    step = assembly.build(start.weights, folder / "graphs" if run.pass_config.passes.dump else None)
    # Only now is the launch accepted. One that was refused has left the folder as it was.
    with supervisor.busy("opening the logs"):
        if world.rank == 0:
            if start.goes_back:
                _abandon_after(start.progress.step, folder, display)
            # A later launch from this file must not go back again.
            stored = replace(run, checkpoint=replace(run.checkpoint, resume_from=None))
            with writing(folder / CONFIG_FILE):
                save_run(stored, folder / CONFIG_FILE)
            with writing(folder):
                assembly.provenance.keep_in(folder)
        logbook = MetricsLog(run, folder, start.progress.step, display, writes=world.rank == 0)
        health = _health_so_far(folder, logbook, world)
    failed = True
    try:
        _run_steps(assembly, step, start, folder, logbook, health)
        failed = False
    except Diverged as error:
        raise Diverged(f"{error}{health.way_back()}") from None
    finally:
        with supervisor.busy("closing the logs"):
            logbook.close(failed)
    display.say(f"Done. The run is in {folder}.")


def _abandon_after(step: int, folder: Path, display: Display) -> None:
    shelf = CheckpointStore(folder)
    with writing(shelf.folder):
        files = [file for name in ("metrics.jsonl", "eval.jsonl") if (file := folder / name).exists()]
        kept = shelf.abandon_after(step, files)
    display.say(f"The checkpoints and metrics after step {step} are kept in {kept}.")


def _health_so_far(folder: Path, logbook: MetricsLog, world: World) -> Health:
    """The same on every rank, so that all give the same advice."""
    health = Health(CheckpointStore(folder).steps() if world.rank == 0 else ())
    logbook.replay(health)
    return Health.from_plain(world.gather(health.to_plain())[0])


def _run_steps(
    assembly: Assembly, step: Step, start: Start, folder: Path, logbook: MetricsLog, health: Health
) -> None:
    run, world, supervisor, data = assembly.run, assembly.world, assembly.supervisor, assembly.data
    numbers = range(start.progress.step + 1, run.train.steps + 1)
    optimizer = Optimizer(step, run.optimizer, run.train.max_grad_norm)
    if start.resumes and start.weights is not None:
        with supervisor.busy("loading a checkpoint"):
            restore_optimizer(step, optimizer, start.weights)

    pulse = StopPoll(world, supervisor)
    recorder = Metrics(
        world.device,
        run.train.global_batch_size * run.train.seq_len,
        _ideal_step_s(step, assembly.hardware, world.size),
        lambda: max(pulse.peak_memory_bytes, peak_memory_bytes(world.device)),
        partial(_record_step, logbook, health),
    )
    saver = _saver(assembly, folder, logbook, health)
    checkpointing = Checkpointing(run, step, optimizer, saver, recorder, supervisor, start, health)
    profiling = Profiling(run.profile.steps, folder / "traces", world, supervisor, recorder)
    callbacks: list[Callback] = [Heartbeat(pulse, numbers.start), recorder, checkpointing, profiling]
    evaluation = None
    if data.eval is not None:
        measure = partial(evaluate, step, data.eval, run, world, supervisor)
        evaluation = Evaluation(run, recorder, lambda number: logbook.record_evaluation(number, measure()))
        callbacks.append(evaluation)

    batch_size, first_sample = run.train.global_batch_size, start.progress.num_samples
    batches = training_batches(data.train, step.rows, batch_size, numbers, first_sample)
    schedule = partial(
        learning_rate, peak=run.optimizer.lr, schedule=run.lr_schedule, num_steps=run.train.steps
    )
    try:
        with recorder.paused():
            pulse.poll()
            if not numbers:
                checkpointing.save(background=False)
            # The last launch may have ended between a checkpoint and the evaluation of the same step.
            if evaluation and world.gather(logbook.last_evaluated_step)[0] != start.progress.step:
                evaluation.evaluate_if_due(start.progress.step)
        fit(step, optimizer, batches, schedule, callbacks)
    except Stopped:
        if checkpointing.current_step > start.progress.step:
            logbook.display.say(f"Stopping after step {checkpointing.current_step}.")
            checkpointing.save(background=False)
        profiling.close()
        raise
    except HyperlaunchError:
        with supervisor.busy("saving"):
            saver.wait()  # It holds an earlier step, which was good.
        raise


def _record_step(logbook: MetricsLog, health: Health, row: Row) -> None:
    logbook.record_step(row)
    number, loss, grad_norm = int(row["step"]), row["loss"], row["grad_norm"]
    if health.record(number, loss, grad_norm) and health.is_warning_due():
        logbook.display.say(
            f"The checkpoint of step {number - 1} may have diverged: the next step has loss {loss:.4g} and "
            f"gradient norm {grad_norm:.3g}, and the loss had been {health.level:.4g} or less."
            f"{health.way_back()}"
        )


def _saver(assembly: Assembly, folder: Path, logbook: MetricsLog, health: Health) -> Saver:
    run, world = assembly.run, assembly.world

    def before_commit(checkpoint: Path) -> None:
        save_run(run, checkpoint / CONFIG_FILE)
        assembly.provenance.write(checkpoint)
        logbook.sync()

    def after_commit(checkpoint: Path) -> None:
        logbook.display.say(f"Saved {checkpoint.parent.name}/{checkpoint.name}.")

    return Saver(
        CheckpointStore(folder), run.checkpoint.keep, world, before_commit, after_commit, health.protected
    )


def _ideal_step_s(step: Step, hardware: Hardware | None, world_size: int) -> float | None:
    """The step time at which MFU would be 1."""
    if hardware is None:
        return None
    tflops = hardware.bf16_tflops if step.dtype == torch.bfloat16 else hardware.fp32_tflops
    return step.flops / (tflops * 1e12 * world_size)
