"""From the keys of `objective` to a task."""

from dataclasses import replace
from typing import TYPE_CHECKING

from hyperlaunch.config.job import Job, TaskSpec
from hyperlaunch.tasks.distill import Distill
from hyperlaunch.tasks.dpo import Dpo
from hyperlaunch.tasks.heads import Classify, Reward
from hyperlaunch.tasks.next_token import NextToken
from hyperlaunch.tasks.task import BaseTask
from hyperlaunch.user_code.targets import import_target

if TYPE_CHECKING:
    from hyperlaunch.models.built import BuiltModel

_BUILT_IN = {"next_token": NextToken, "dpo": Dpo, "reward": Reward, "classify": Classify, "distill": Distill}


def build_task(spec: TaskSpec) -> BaseTask:
    config = spec.config
    if config.on_policy:
        from hyperlaunch.tasks.distill_on_policy import DistillOnPolicy

        return DistillOnPolicy(config, spec.generation)
    if config.kind == "grpo":
        from hyperlaunch.tasks.grpo import Grpo

        return Grpo(config, spec.generation)
    if config.target is None:
        return _BUILT_IN[config.kind](config)
    from hyperlaunch.tasks.custom import CustomLoss, CustomTask, Task

    found = import_target("objective._target_", config.target, spec.search_path)
    is_task = isinstance(found, type) and issubclass(found, Task)
    return (CustomTask if is_task else CustomLoss)(config.target, found, config.args)


def model_of(job: Job, weights: bool = True, task: BaseTask | None = None) -> "BuiltModel":
    """The job's model, as its task trains it."""
    from hyperlaunch.models.build import build_model

    task = task or build_task(job.task)
    model = task.attach(build_model(job.model, weights), job.model, weights)
    model = replace(model, objective=replace(model.objective, tower=model.tower)) if model.tower else model
    model = model.with_trees(task.has_trees(job.recipe.data))
    if not model.objective.has_sequences:
        job.recipe.train.refuse_unused(["seq_len"], "an objective whose batch has no such size")
    return model
