"""Loss and perplexity on held-out data, during training and of a checkpoint."""

import logging
import math
from contextlib import nullcontext
from typing import Any

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.training import EvalConfig
from hyperlaunch.data.samples import Samples, num_evaluated
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.batches import evaluation_batches
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.loss_scale import WAY_OUT
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.stop_poll import StopPoll
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.report.display import Display, describe_evaluation
from hyperlaunch.run_folder.changes import model_changes
from hyperlaunch.run_folder.checkpoint.find import open_together
from hyperlaunch.run_folder.checkpoint.store import run_folder_of
from hyperlaunch.run_folder.initial_weights import InitialWeights
from hyperlaunch.run_folder.pretrained import check_pretrained, pretrained_checksums
from hyperlaunch.run_folder.provenance import code_changes
from hyperlaunch.run_folder.step_log import Row
from hyperlaunch.tasks.build import build_task
from hyperlaunch.tasks.task import Launch
from hyperlaunch.train.agreement import check_same_setup
from hyperlaunch.train.preflight import check_eval_data
from hyperlaunch.train.setup import load_model_and_data, settle_compiling, start_engine
from hyperlaunch.train.trained_tokens import as_it_starts

log = logging.getLogger(__name__)


def evaluate(engine: Engine, samples: Samples, config: EvalConfig, supervisor: Supervisor) -> Row:
    """Each term over all samples, each once. Raises `Stopped` on all ranks if a signal comes first."""
    world, count = engine.world, num_evaluated(samples, config)
    stop_poll = StopPoll(world, supervisor)
    stop_poll.poll()
    totals: Any = None
    with supervisor.busy("compiling"):
        batches = evaluation_batches(samples, engine, count)
    for batch in batches:
        if stop_poll.signal is not None:
            raise Stopped(stop_poll.signal)
        with supervisor.busy("compiling") if totals is None else nullcontext():
            totals = engine.measure(batch) if totals is None else totals + engine.measure(batch)
        stop_poll.beat()
    figures = {**totals.means(), "loss": totals.loss(), "tokens": totals.num_tokens} if count else {}
    found = world.gather({name: x.item() for name, x in figures.items()})[0]  # The ranks must agree exactly.
    if not (num_tokens := found.pop("tokens", 0)):
        raise InputError(
            "The held-out data has no counted token. Name other files in data.eval_path, or raise "
            "data.eval_fraction or eval.max_samples."
        )
    row = {"eval_loss": found["loss"]}
    if (entropy := found.get("cross_entropy", None if totals.terms else found["loss"])) is not None:
        row["eval_perplexity"] = math.inf if entropy > 700 else math.exp(entropy)
    if "tokens" in engine.inputs and "labels" in engine.inputs:
        row["eval_tokens"] = int(num_tokens)
    return row | {f"eval_{name}": figure for name, figure in found.items()}


def evaluate_run(job: Job, world: World, supervisor: Supervisor) -> None:
    """`hyperlaunch eval`, on every rank. It writes nothing: the run may still be training."""
    run, busy = job.recipe, supervisor.busy
    check_eval_data(run.data)
    check_same_setup(job, world)
    with Display(supervisor.console):
        with busy("loading the model and the data"):
            task = build_task(job.task)
            model, data = load_model_and_data(job, task, world, training=False)
        with busy("checking a checkpoint"):
            saved = open_together(job.folder, world)
            checksums = pretrained_checksums(model.pretrained_dir, task.side_models(), world)
            # The run folder's config may be that of a later launch that saved nothing.
            changes = [
                f"Changed since the checkpoint: {change}." for change in model_changes(run, saved.folder)
            ]
            for line in (
                *changes,
                *check_pretrained(job, saved, checksums),
                *code_changes(job, saved.folder),
            ):
                log.info(line)
            if run.train.ema_decay is not None:
                saved.use_average()
                log.info("This is the average of the weights. train.ema_decay=null takes the last ones.")
            weights = InitialWeights(
                run.model, as_it_starts(model, saved), saved, run.checkpoint.allow_changes, world
            )
        assert data.eval is not None
        with busy("compiling"):
            num_batches = num_evaluated(data.eval, run.eval) // run.train.global_batch_size
            job = settle_compiling(job, weights.model, data, num_batches // 3, world)  # There is no backward.
            engine = start_engine(job, weights.model, data, world, training=False)
        task.prepare(
            Launch(job, engine, data, weights, run_folder_of(saved.folder), saved.folder, None, supervisor)
        )
        engine.restore_state(saved)
        row = evaluate(engine, data.eval, run.eval, supervisor)
        if engine.dtype == torch.float16 and not math.isfinite(row["eval_loss"]):
            raise InputError(f"The evaluation's loss is {row['eval_loss']}. {WAY_OUT}")
        log.info(describe_evaluation(saved.step, row))
