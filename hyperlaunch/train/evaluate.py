"""Loss and perplexity on held-out data, during training and of a checkpoint."""

import json
import math
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from hyperlaunch.checkpoint.changes import model_changes
from hyperlaunch.checkpoint.find import open_together
from hyperlaunch.checkpoint.manifest import Progress
from hyperlaunch.checkpoint.pretrained import check_pretrained, pretrained_checksums
from hyperlaunch.checkpoint.provenance import code_changes
from hyperlaunch.checkpoint.store import run_folder_of
from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.training import EvalConfig
from hyperlaunch.data.load import Data
from hyperlaunch.data.samples import Samples
from hyperlaunch.errors import InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.report.display import Display, describe_evaluation
from hyperlaunch.report.step_log import Row
from hyperlaunch.runtime.loss_scale import WAY_OUT
from hyperlaunch.runtime.step import Step
from hyperlaunch.runtime.world import World
from hyperlaunch.train.agreement import check_same_setup
from hyperlaunch.train.assemble import Assembly
from hyperlaunch.train.callbacks.stop_poll import StopPoll
from hyperlaunch.train.feed import evaluation_batches, num_evaluated
from hyperlaunch.train.preflight import check_eval_data
from hyperlaunch.train.reference import ReferenceLogprobs


def evaluate(
    step: Step, samples: Samples, config: EvalConfig, batch_size: int, world: World, supervisor: Supervisor
) -> Row:
    """Each term over all samples, each once. Raises `Stopped` on all ranks if a signal comes first."""
    count = num_evaluated(samples, config)
    stop_poll = StopPoll(world, supervisor)
    stop_poll.poll()
    totals: Any = None
    for batch in evaluation_batches(samples, step.inputs, step.rows, batch_size, count):
        if stop_poll.signal is not None:
            raise Stopped(stop_poll.signal)
        with supervisor.busy("compiling") if totals is None else nullcontext():
            totals = step.measure(batch) if totals is None else totals + step.measure(batch)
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
    if "tokens" in step.inputs and "labels" in step.inputs:
        row["eval_tokens"] = int(num_tokens)
    return row | {f"eval_{name}": figure for name, figure in found.items()}


def eval_data_id(data: Data, run: Run, progress: Progress) -> int | None:
    """A number that stands for the sequences which an evaluation reads, and for the loss that it takes."""
    if data.eval is None:
        return None
    text = f"{data.eval_fingerprint} {num_evaluated(data.eval, run.eval)}"
    teacher = (progress.pretrained_sha256 or {}).get("objective.teacher")
    keys = written_tree(run)["objective"] | {"teacher": teacher, "teacher_revision": None}
    defaults = plain(ObjectiveConfig())
    if objective := {name: value for name, value in keys.items() if value != defaults[name]}:
        text += json.dumps(objective, sort_keys=True)
    return zlib.crc32(text.encode())


def evaluate_run(run: Run, world: World, supervisor: Supervisor) -> None:
    """`hyperlaunch eval`, on every rank. It writes nothing: the run may still be training."""
    check_eval_data(run.data)
    check_same_setup(run, world)
    display = Display(supervisor.console)
    assembly = Assembly(run, world, supervisor, display.say, training=False)
    assert assembly.data.eval is not None
    with supervisor.busy("checking a checkpoint"):
        saved = open_together(Path(run.run.dir), world)
        pretrained = pretrained_checksums(run, assembly.model.pretrained_dir, world)
    # The run folder's config may be that of a later launch that saved nothing.
    for change in model_changes(run, saved.folder):
        display.say(f"Changed since the checkpoint: {change}.")
    for line in (*check_pretrained(run, saved, pretrained), *code_changes(run, saved.folder)):
        display.say(line)
    step = assembly.build(saved)
    if run.objective.has_reference:
        ReferenceLogprobs(assembly, step, run_folder_of(saved.folder), saved.folder).supply_held_out(
            saves=False
        )
    row = evaluate(step, assembly.data.eval, run.eval, run.train.global_batch_size, world, supervisor)
    if step.dtype == torch.float16 and not math.isfinite(row["eval_loss"]):
        raise InputError(f"The evaluation's loss is {row['eval_loss']}. {WAY_OUT}")
    display.say(describe_evaluation(saved.step, row))
