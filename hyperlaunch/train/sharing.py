"""Settle `data.share_prefixes`. By default, trees must leave the gradients as they are."""

from dataclasses import replace
from typing import TYPE_CHECKING

from hyperlaunch.config.job import Job, Sharing
from hyperlaunch.config.schema.run import Run
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.task import BaseTask

if TYPE_CHECKING:
    from hyperlaunch.graph.ir.step import StepGraph

_ANYWAY = "data.share_prefixes=true shares them all the same."
_DROPOUT = f"With dropout, samples would share their prefix's mask too. {_ANYWAY}"
_PER_TOKEN = "{} would count a shared token once. " + _ANYWAY


def as_it_began(job: Job, stored: Run) -> Job:
    """For a resume, whose samples must lie in the same sequences as before."""
    data = job.recipe.data
    if data.share_prefixes is not None or data.target is not None or not data.pack:
        return job
    return job.with_sections(data=replace(data, share_prefixes=stored.data.share_prefixes))


def without_trees(job: Job, reason: str | None) -> Job:
    """Unless there is no `reason`, or the recipe has decided. The data tells it, if it would have trees."""
    if reason is None or job.recipe.data.share_prefixes is not None:
        return job
    job = job.with_sections(data=replace(job.recipe.data, share_prefixes=False))
    return replace(job, sharing=Sharing(why_not=reason))


def for_task(job: Job, task: BaseTask) -> Job:
    if task.takes_trees:
        return job
    if job.recipe.data.share_prefixes:
        raise InputError(
            "data.share_prefixes=true does not work with objective._target_, whose loss may read any token "
            "of a sample. Remove it."
        )
    return without_trees(job, "An objective of your own gets each sample whole.")


def what_differs_by_recipe(run: Run) -> str | None:
    moe = run.pass_config.moe
    if run.lora.dropout and not run.objective.is_online:
        return _DROPOUT
    if moe.has_terms or moe.bias_rate:
        return _PER_TOKEN.format("Balancing the experts")
    if any(run.objective.aux_losses.values()):
        return _PER_TOKEN.format("objective.aux_losses")
    return None


def what_differs_in_step(step: "StepGraph", run: Run) -> str | None:
    from hyperlaunch.graph.ir.recurrent_ops import SCANS
    from hyperlaunch.graph.lowering.random_ops import is_key

    if any(is_key(node.meta["input"]) for node in step.nodes() if node.op == "placeholder"):
        return _DROPOUT
    if step.target.config.moe.has_terms:  # The model's own config has turned it on.
        return _PER_TOKEN.format("The router's loss")
    if run.pass_config.inductor.cuda_graphs and any(node.target in SCANS for node in step.nodes()):
        return "inductor.cuda_graphs=true cannot replay recurrent layers over trees."
    return None
