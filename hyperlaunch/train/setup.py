"""The steps from a job to its engine that training, evaluation and `verify` share. Each is collective."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.stored import load_run
from hyperlaunch.data.load import Data
from hyperlaunch.data.pictures.reader import PictureReader
from hyperlaunch.data.pictures.workers import num_workers
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.distributed.device import device_name
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.batches import check_inputs
from hyperlaunch.engine.build import build_engine
from hyperlaunch.engine.compiling import with_compiling_settled
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.graph.engine import GraphEngine
from hyperlaunch.engine.hardware import stated_hardware
from hyperlaunch.engine.toolchain import check_toolchain
from hyperlaunch.errors import InputError
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.multimodal import carried_factors
from hyperlaunch.plan.estimate import make_plan
from hyperlaunch.plan.machine import Machine, machine_of_ranks, runtime_bytes
from hyperlaunch.plan.text import kept_lines
from hyperlaunch.report.summary import summary
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.initial_weights import InitialWeights
from hyperlaunch.tasks.build import model_of
from hyperlaunch.tasks.task import BaseTask
from hyperlaunch.train.agreement import check_same_data
from hyperlaunch.train.trained_tokens import as_it_starts, describe_trained_tokens, with_new_tokens

log = logging.getLogger(__name__)


def load_model_and_data(
    job: Job, task: BaseTask, world: World, training: bool = True
) -> tuple[BuiltModel, Data]:
    """The model has no memory yet."""
    model = model_of(job, task=task)
    task.check_model(job, model)
    data = task.load_data(job.data, model.pretrained_dir, model.vocab_size, training=training)
    check_same_data(data, world)
    model = model.with_trees(data.has_trees)
    if model.tower and data.gallery is not None:  # The workers are forked before any weight takes memory.
        reader = PictureReader(data.gallery, num_workers(world.local_size))
        model.tower.read_from(reader, int(job.recipe.data.feature_cache_gib * 2**30))
    inputs = model.objective.inputs(job.recipe.batch_shape(data.packed))
    unused = check_inputs(data.train, inputs, model.objective.is_custom)
    opening = summary(job, task.description, model, data, world.size, _device_name(world)) if training else []
    for line in (*opening, *model.notes, *data.notes, *unused):
        log.info(line)
    return model, data


def initial_weights(
    job: Job, model: BuiltModel, data: Data, saved: Reader | None, resumes: bool, world: World
) -> InitialWeights:
    """For training. A resume trains the rows of tokens that its checkpoint does, unless it adds tokens."""
    run, model = job.recipe, as_it_starts(model, saved)
    if model.tower and saved and carried_factors(model.module):
        raise InputError(
            f"{saved.folder} trained on text, and only carries its adapter's factors for the tower. Export "
            "it with --adapter, and name that in lora.init_from."
        )
    if not (saved and resumes) or load_run(saved.folder).data.add_tokens != run.data.add_tokens:
        model = with_new_tokens(model, saved, data, world)
    if model.trained_tokens:
        log.info(describe_trained_tokens(model, data))
    return InitialWeights(
        run.model, model, saved, run.checkpoint.allow_changes, world, is_new_run=not resumes
    )


def settle_compiling(
    job: Job, task: BaseTask, model: BuiltModel, data: Data, num_steps: int, world: World
) -> Job:
    if job.engine.is_eager:
        return job
    batch, device = job.recipe.batch_shape(data.packed), world.device.type
    length, real_share = RunLength(job.recipe.train, len(data.train)), 1.0
    # `plan` knows no padding, and counts on fused kernels for a job of many steps. Short rows need none.
    if length.by_epoch or batch.varies or data.train.longest(batch.seq_len) <= batch.seq_len // 2:
        num_real = sum(share * sum(lengths) for share, lengths in task.typical_steps(job, data))
        real_share = num_real / (batch.global_batch_size * batch.seq_len)
    settled = with_compiling_settled(job, model, batch, num_steps * real_share, device, world.size)
    if settled is not job:
        log.info("This job is too short to gain by compiling. inductor.mode=regional compiles it anyway.")
    check_toolchain(settled.engine.passes, device)
    return settled


def start_engine(
    job: Job,
    task: BaseTask,
    model: BuiltModel,
    data: Data,
    world: World,
    training: bool = True,
    dump_dir: Path | None = None,
    after_capture: Callable[[], None] = lambda: None,
) -> Engine:
    started, batch, config = time.perf_counter(), job.recipe.batch_shape(data.packed), job.engine.passes
    budgets = agreed_budgets(job, model, batch, world) if training else ()
    engine = build_engine(
        job.engine,
        model,
        batch,
        world,
        training=training,
        budgets=budgets,
        longest=task.longest_rows(job, data),
        dump_dir=dump_dir,
        after_capture=after_capture,
    )
    for line in kept_lines(engine.graph.kept, config) if isinstance(engine, GraphEngine) else ():
        log.info(line)
    types = str(engine.dtype).removeprefix("torch.") + (" and Float8" if config.precision == "fp8" else "")
    axes = f" ({engine.mesh.describe()})" if world.size > 1 else ""
    log.info(
        f"{engine.num_parameters:,} parameters in {types} on {world.size} x {_device_name(world)}{axes}, "
        f"ready in {time.perf_counter() - started:.1f} s."
    )
    return engine


def agreed_budgets(job: Job, model: BuiltModel, batch: BatchShape, world: World) -> tuple[float, ...]:
    """What a choice by memory may keep. All plan for the rank that has the least free, and take one plan."""
    if not job.engine.passes.chosen_by_memory or job.engine.is_eager:
        return ()
    named = stated_hardware(job.engine.hardware, world)
    machine = machine_of_ranks(world.device, world.local_size, world.size, named)
    machine = replace(machine, memory_bytes=min(world.gather(_bytes_left(machine, world.device))))
    return tuple(world.gather(make_plan(job, model, batch, machine).target.budgets)[0])


def _bytes_left(machine: Machine, device: torch.device) -> int:
    """The memory that other programs leave to this rank. On CPUs, the machine's figure is that already."""
    if device.type != "cuda":
        return machine.memory_bytes
    # A plan counts all that this process holds, so what it has taken by now is still its own.
    own = torch.cuda.memory_reserved(device) + runtime_bytes(machine.hardware, num_communicators=0)
    return min(machine.memory_bytes, torch.cuda.mem_get_info(device)[0] + own)


def _device_name(world: World) -> str:
    return world.gather(device_name(world.device))[0]
