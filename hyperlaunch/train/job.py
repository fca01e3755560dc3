"""What each rank of `hyperlaunch train` does."""

from functools import partial
from pathlib import Path

import torch

from hyperlaunch.checkpoint.saver import Saver
from hyperlaunch.checkpoint.shelf import Shelf
from hyperlaunch.config.hardware import Hardware
from hyperlaunch.config.run import Run
from hyperlaunch.config.stored import CONFIG_FILE, save_run
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.supervisor import Stopped, Supervisor
from hyperlaunch.runtime.device import peak_memory_bytes
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train.agreement import check_same_setup, check_shared_folder
from hyperlaunch.train.assemble import Assembly
from hyperlaunch.train.disk import writing
from hyperlaunch.train.display import Display
from hyperlaunch.train.evaluate import evaluate
from hyperlaunch.train.feed import training_batches
from hyperlaunch.train.logbook import Logbook
from hyperlaunch.train.loop import Callback, fit
from hyperlaunch.train.metrics import Recorder
from hyperlaunch.train.optimizer import Optimizer
from hyperlaunch.train.profiling import Profiling
from hyperlaunch.train.pulse import Pulse
from hyperlaunch.train.schedule import learning_rate
from hyperlaunch.train.side_jobs import Checkpointing, Evaluation, Heartbeat
from hyperlaunch.train.start import Start, find_start
from hyperlaunch.train.state import restore_optimizer


def train(run: Run, world: World, supervisor: Supervisor) -> None:
    folder, leads = Path(run.run.dir), world.rank == 0
    display = Display(supervisor.console, run.train.steps, run.log.every)
    with supervisor.busy("comparing the nodes"):
        check_same_setup(run, world)
        check_shared_folder(folder, world)
    assembly = Assembly(run, world, supervisor, display.say)
    with supervisor.busy("checking a checkpoint"):
        start = find_start(run, assembly.data.fingerprint, world, display.say)
    if start.resumes and start.progress.step == run.train.steps and assembly.data.eval is None:
        display.say(f"The run has reached train.steps={run.train.steps}. Raise that key to go on.")
        return
    step = assembly.build(start.weights, folder / "graphs" if run.pass_config.passes.dump else None)
    # Only now is the launch accepted. One that was refused has left the folder as it was.
    with supervisor.busy("opening the logs"):
        if leads:
            with writing(folder / CONFIG_FILE):
                save_run(run, folder / CONFIG_FILE)
        logbook = Logbook(run, start.progress.step, display, writes=leads)
    failed = True
    try:
        _run_steps(assembly, step, start, logbook)
        failed = False
    finally:
        with supervisor.busy("closing the logs"):
            logbook.close(failed)
    display.say(f"Done. The run is in {folder}.")


def _run_steps(assembly: Assembly, step: Step, start: Start, logbook: Logbook) -> None:
    run, world, supervisor, data = assembly.run, assembly.world, assembly.supervisor, assembly.data
    numbers = range(start.progress.step + 1, run.train.steps + 1)
    optimizer = Optimizer(step, run.optimizer, run.train.max_grad_norm)
    if start.resumes and start.weights is not None:
        with supervisor.busy("loading a checkpoint"):
            restore_optimizer(step, optimizer, start.weights)

    pulse = Pulse(world, supervisor)
    recorder = Recorder(
        world.device,
        run.train.global_batch_size * run.train.seq_len,
        _ideal_step_s(step, assembly.hardware, world.size),
        lambda: max(pulse.peak_memory_bytes, peak_memory_bytes(world.device)),
        logbook.record_step,
    )
    saver = _saver(run, world, logbook)
    checkpointing = Checkpointing(run, step, optimizer, saver, recorder, supervisor, start)
    profiling = Profiling(run.profile.steps, Path(run.run.dir) / "traces", world, supervisor, recorder)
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


def _saver(run: Run, world: World, logbook: Logbook) -> Saver:
    def before_commit(checkpoint: Path) -> None:
        save_run(run, checkpoint / CONFIG_FILE)
        logbook.sync()

    def after_commit(checkpoint: Path) -> None:
        logbook.display.say(f"Saved {checkpoint.parent.name}/{checkpoint.name}.")

    return Saver(Shelf(Path(run.run.dir)), run.checkpoint.keep, world, before_commit, after_commit)


def _ideal_step_s(step: Step, hardware: Hardware | None, world_size: int) -> float | None:
    """The step time at which MFU would be 1."""
    if hardware is None:
        return None
    tflops = hardware.bf16_tflops if step.dtype == torch.bfloat16 else hardware.fp32_tflops
    return step.flops / (tflops * 1e12 * world_size)
