"""A run with some keys changed, for the search and the advice to try."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.optim.footprint import bytes_for_a_weight
from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.estimate import FILLED_SHARE, keeps_copy
from hyperlaunch.plan.machine import Machine, runtime_bytes
from hyperlaunch.plan.sketch import Sketch

Changes = Mapping[str, Any]  # new values, by key
USUAL_COMMUNICATORS = 3  # for gathers, for reductions, and for the step's totals
_LEANEST: Changes = {"recompute.policy": "full", "fsdp.reshard_after_forward": True}


def read_key(job: Job, name: str) -> Any:
    run, section = job.recipe, name.partition(".")[0]
    return reduce(getattr, name.split("."), run if hasattr(run, section) else run.pass_config)


def with_changes(job: Job, changes: Changes, known: dict[str, Any] | None = None) -> Job:
    """A section's keys change together, since each section checks their combination.

    Calls for one job may share the sections that are `known`, and spare those checks.
    """
    by_section: dict[str, dict[str, Any]] = {}
    for name, value in changes.items():
        section, _, attribute = name.replace("checkpoint.async", "checkpoint.background").partition(".")
        by_section.setdefault(section, {})[attribute] = value
    sections, known = {}, {} if known is None else known
    for name, keys in by_section.items():
        if (text := f"{name} {keys}") not in known:
            known[text] = replace(read_key(job, name), **keys)
        sections[name] = known[text]
    of_run = {name: section for name, section in sections.items() if hasattr(job.recipe, name)}
    of_passes = {name: section for name, section in sections.items() if name not in of_run}
    return job.with_sections(**of_run, pass_config=replace(job.recipe.pass_config, **of_passes))


def leanest(job: Job) -> Job:
    """With the least that a choice by memory may keep. That choice fits if this does."""
    return with_changes(job, {key: lean for key, lean in _LEANEST.items() if read_key(job, key) == "auto"})


def as_overrides(changes: Changes) -> list[str]:
    return [
        f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in changes.items()
    ]


def sketch_of(job: Job, captures: Captures, packed: bool, machine: Machine) -> Sketch:
    plain = PassConfig(precision=job.recipe.pass_config.precision)
    one = replace(job.recipe.batch_shape(packed), micro_batch_size=1)
    target = CompileSpec.of(plain, one, 1, machine.hardware, torch.device("cpu"))
    step, _ = captures.of(target)
    moment_bytes = bytes_for_a_weight(job.optimizer)
    room = FILLED_SHARE * machine.memory_bytes - runtime_bytes(machine.hardware, USUAL_COMMUNICATORS)
    return Sketch(step, moment_bytes, keeps_copy(job, machine.hardware), room)
