"""Run things on the stand-in, and plan the same."""

import math
import subprocess
import sys
from pathlib import Path

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import machine_for
from hyperlaunch.tasks.build import build_task, model_of
from tests.gpu import stand_in

ROOT = Path(__file__).parents[2]


def python(*arguments, status=0, variables=None, **settings):
    """What it printed. `settings` are the stand-in's."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=stand_in.environment(**settings) | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3000,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def call(function, *arguments, **options):
    """Call a test module's function in a process on the stand-in."""
    code = f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
    return python("-c", code, **options)


def plan_of(*overrides, card="h100"):
    job = Job(compose([*overrides, f"hardware={card}"]))
    batch = job.recipe.batch_shape(build_task(job.task).is_packed(job.data))
    return make_plan(job, model_of(job, weights=False), batch, machine_for(job))


def reads_on_host(plan):
    """How often a rank may read from its device in a step: for an own optimizer, or the experts' loads."""
    if not any(layers.kernel == "looped" or layers.mode == "all_to_all" for layers in plan.expert_layers):
        return int(plan.job.recipe.optimizer.target is not None)
    return math.ceil(plan.job.recipe.model.num_layers / plan.target.mesh.pp) * plan.target.num_micro_batches
