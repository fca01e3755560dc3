"""Loss and perplexity on held-out data, during training and of a checkpoint."""

import math
from contextlib import nullcontext
from pathlib import Path

import torch

from hyperlaunch.checkpoint.changes import model_changes
from hyperlaunch.checkpoint.find import open_together
from hyperlaunch.checkpoint.provenance import code_changes
from hyperlaunch.config.schema.run import Run
from hyperlaunch.data.samples import Samples
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.report.display import Display, describe_evaluation
from hyperlaunch.report.step_log import Row
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train.agreement import check_same_setup
from hyperlaunch.train.assemble import Assembly
from hyperlaunch.train.callbacks.stop_poll import StopPoll
from hyperlaunch.train.feed import evaluation_batches
from hyperlaunch.train.preflight import check_eval_path


def evaluate(step: Step, samples: Samples, run: Run, world: World, supervisor: Supervisor) -> Row:
    """The mean over all counted tokens, each once. Raises `Stopped` on all ranks if a signal comes first."""
    count = min(len(samples), run.eval.max_samples or len(samples))
    pulse = StopPoll(world, supervisor)
    pulse.poll()
    totals = torch.zeros(2, dtype=torch.float64, device=world.device)
    for index, batch in enumerate(evaluation_batches(samples, step.rows, run.train.global_batch_size, count)):
        if pulse.signal is not None:
            raise Stopped(pulse.signal)
        with supervisor.busy("compiling") if index == 0 else nullcontext():
            totals += torch.stack([value.double() for value in step.evaluate(*batch)])
        pulse.beat()
    loss_sum, num_tokens = totals.tolist()
    if not num_tokens:
        raise InputError(
            "data.eval_path gives no counted token. Name other files, or raise eval.max_samples."
        )
    loss = loss_sum / num_tokens
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return {"eval_loss": loss, "eval_perplexity": perplexity, "eval_tokens": int(num_tokens)}


def evaluate_run(run: Run, world: World, supervisor: Supervisor) -> None:
    """`hyperlaunch eval`, on every rank. It writes nothing: the run may still be training."""
    check_eval_path(run)
    check_same_setup(run, world)
    display = Display(supervisor.console)
    assembly = Assembly(run, world, supervisor, display.say, training=False)
    assert assembly.data.eval is not None
    with supervisor.busy("checking a checkpoint"):
        saved = open_together(Path(run.run.dir), world)
    # The run folder's config may be that of a later launch that saved nothing.
    for change in model_changes(run, saved.folder):
        display.say(f"Changed since the checkpoint: {change}.")
    for line in code_changes(run, saved.folder):
        display.say(line)
    step = assembly.build(saved)
    display.say(describe_evaluation(saved.step, evaluate(step, assembly.data.eval, run, world, supervisor)))
