"""What each rank of `hyperlaunch eval` does."""

import logging
import math
from contextlib import closing
from pathlib import Path

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.data.samples import num_evaluated
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.loss_scale import WAY_OUT
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.machine.scratch import new_scratch_folder
from hyperlaunch.report.answers import of_eval_prompts
from hyperlaunch.report.display import Display, describe_evaluation
from hyperlaunch.run_folder.changes import model_changes
from hyperlaunch.run_folder.checkpoint.find import open_together
from hyperlaunch.run_folder.checkpoint.locate import run_folder_of
from hyperlaunch.run_folder.initial_weights import InitialWeights
from hyperlaunch.run_folder.pretrained import check_pretrained, pretrained_checksums
from hyperlaunch.run_folder.provenance import code_changes
from hyperlaunch.tasks.build import build_task
from hyperlaunch.tasks.task import Launch
from hyperlaunch.train.agreement import check_same_setup
from hyperlaunch.train.eval_prompts import EvalPrompts
from hyperlaunch.train.preflight import check_eval_data
from hyperlaunch.train.setup import load_model_and_data, settle_compiling, start_engine
from hyperlaunch.train.trained_tokens import as_it_starts

log = logging.getLogger(__name__)


def evaluate_run(job: Job, world: World, supervisor: Supervisor) -> None:
    """`hyperlaunch eval`, on every rank. It writes nothing: the run may still be training."""
    run, busy = job.recipe, supervisor.busy
    check_eval_data(run.data)
    check_same_setup(job, world)
    with Display(supervisor.console) as display:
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
            num_steps = num_batches // 3  # There is no backward.
            job = settle_compiling(job, task, weights.model, data, num_steps, world)
            engine = start_engine(job, task, weights.model, data, world, training=False)
        home = run_folder_of(saved.folder)
        folder = home if isinstance(home, Path) else new_scratch_folder()
        launch = Launch(job, engine, data, weights, folder, home, saved.folder, None, supervisor)
        with closing(task):
            task.prepare(launch)
            engine.restore_state(saved)
            row = task.evaluate(launch, saved.step)
            if run.eval.prompts:
                with closing(EvalPrompts(launch, task)) as prompts:
                    display.show_answers(of_eval_prompts(saved.step, prompts.answer(saved.step)))
        if engine.dtype == torch.float16 and not math.isfinite(row["eval_loss"]):
            raise InputError(f"The evaluation's loss is {row['eval_loss']}. {WAY_OUT}")
        log.info(describe_evaluation(saved.step, row))
