"""From a plain model to a step that runs on this rank."""

import hashlib
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hyperlaunch.boxes import copy_box
from hyperlaunch.card import abilities
from hyperlaunch.checkpoint.own_loop import SavableStep
from hyperlaunch.config.schema.hardware import FEATURES, Hardware, assumed_hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.findings import generator_draws
from hyperlaunch.graph.capture.forward import capture, capture_with_findings, runs_users_code
from hyperlaunch.graph.ir.garbage_collection import without_collection
from hyperlaunch.graph.ir.step import StepGraph, Target
from hyperlaunch.launch.machine import has_gpu_driver, why_no_gpu
from hyperlaunch.launch.schedulers import refuse_lone_process
from hyperlaunch.objectives.choose import own_objective
from hyperlaunch.objectives.next_token import NEXT_TOKEN
from hyperlaunch.objectives.terms import Objective
from hyperlaunch.passes.base import PassReport
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.runtime.device import device_name
from hyperlaunch.runtime.state import Fill
from hyperlaunch.runtime.toolchain import check_toolchain
from hyperlaunch.runtime.world import World
from hyperlaunch.train.unseen_changes import check_for


def parallelize(
    model: nn.Module,
    config: PassConfig | None = None,
    *,
    global_batch_size: int,
    micro_batch_size: int,
    seq_len: int | None = None,
    objective: Callable[..., Any] | None = None,
    parallel_plan: Mapping[str, str] | None = None,
    packed: bool = False,
    device: str = "auto",
    seed: int = 0,
    fill: Fill | None = None,
    timeout_s: float = 600.0,
) -> SavableStep:
    """A compiled, sharded training step for `model`, on the ranks that torchrun has started.

    The step copies its shards from the model, which must be the same on every rank and is left unchanged.
    For a model on the meta device, `fill(name, offsets, out)` gives each shard its values instead.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device={device} is not one of auto, cpu, cuda.")
    chosen = NEXT_TOKEN if objective is None else own_objective(objective, {}, "objective=")
    if (seq_len is None) == chosen.has_sequences:
        fix = "needs seq_len. Give it" if seq_len is None else "has no size seq_len. Leave that out"
        raise InputError(f"The objective's batch {fix}.")
    if packed and not chosen.takes_tokens:
        raise InputError("An objective that declares its batch takes no packed one. Use packed=False.")
    seq_len = 1 if seq_len is None else seq_len
    if min(global_batch_size, micro_batch_size, seq_len) < 1:
        raise InputError("global_batch_size, micro_batch_size and seq_len must each be 1 or more.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and has_gpu_driver():
            warnings.warn(
                f'Using the CPU: {why_no_gpu()}. device="cpu" accepts that, and device="cuda" refuses it.',
                stacklevel=2,
            )
    elif device == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but torch sees no GPU. `hyperlaunch doctor` says why. Or use cpu.")
    config = config or PassConfig()
    if config.passes.dump:
        raise InputError("passes.dump writes into a run folder, and parallelize has none. Remove it.")
    if config.offload.optimizer or config.offload.weights:
        raise InputError(
            "offload.optimizer and offload.weights need the optimizers of `hyperlaunch train`, and "
            "parallelize leaves the update to yours. Remove them; offload.activations works here."
        )
    if settings := config.chosen_by_memory:
        raise InputError(
            f"{settings[0]} needs to know all that a run holds, and parallelize does not see your optimizer "
            "or your loop. Use recompute.budget_mb, and true or false for fsdp.reshard_after_forward."
        )
    check_toolchain(config, device)
    if not torch.distributed.is_initialized():
        refuse_lone_process()
    world = World.join(device, timeout_s)
    batch = BatchShape(global_batch_size, micro_batch_size, seq_len, packed)
    fill = fill or _copying_from(model, world)
    plan = parallel_plan or getattr(model, "parallel_plan", None)
    step = build_step(model, config, batch, world, fill=fill, objective=chosen, parallel_plan=plan, seed=seed)
    step.check = check_for(model, step.shards)
    step.guard_against_overflow()
    return step


def hardware_of(world: World, named: Hardware | None = None) -> Hardware:
    """What all ranks build for, since they must build the same graph even where their GPUs differ."""
    kind = world.device.type
    name, local_size = world.gather([device_name(world.device), world.local_size])[0]
    hardware = replace(named or assumed_hardware(kind, name), device=kind, devices_per_node=local_size)
    if kind != "cuda":
        return hardware
    cards = world.gather(abilities(world.device))
    features = tuple(name for name in FEATURES if all(name in card["features"] for card in cards))
    least_kib = min(card["shared_memory_kib"] for card in cards)
    return replace(hardware, features=features, shared_memory_kib=least_kib)


def build_step(
    model: nn.Module,
    config: PassConfig,
    batch: BatchShape,
    world: World,
    *,
    fill: Fill,
    objective: Objective = NEXT_TOKEN,
    parallel_plan: Mapping[str, str] | None = None,
    hardware: Hardware | None = None,
    seed: int = 0,
    on_pass: Callable[[PassReport], None] | None = None,
    warn: Callable[[str], None] = warnings.warn,
    dump_dir: Path | None = None,
    search_path: Sequence[str | Path] = (),
    without: Collection[str] = (),
    training: bool = True,
    will_evaluate: bool = False,
    budgets: tuple[float, ...] = (),
) -> SavableStep:
    """`hardware` gives the rates that bucketing and overlap work from; by default, those of this device.

    `without` names passes to leave out, also ones that `passes.disable` does not take. A step that is
    not for `training` only evaluates. `warn` is told what the model does that the step does not honour.
    `budgets` are those of a choice by memory, which keeps the least without them.
    """
    kind = world.device.type
    if config.inductor.cuda_graphs and kind != "cuda":
        raise InputError("inductor.cuda_graphs=true needs GPUs, and this run is on CPUs. Use false.")
    target = Target.of(config, batch, world.size, hardware_of(world, hardware), world.device)
    target = replace(target, budgets=budgets)
    report = on_pass or (lambda _: None)

    @without_collection()
    def lower(target: Target, report: Callable[[PassReport], None], dump_dir: Path | None) -> StepGraph:
        pipeline = PassPipeline.from_config(target.config, parallel_plan, search_path=search_path, fill=fill)
        pipeline.passes = [graph_pass for graph_pass in pipeline.passes if graph_pass.name not in without]
        started = time.perf_counter()
        graph, findings = capture_with_findings(model, target, objective)
        effect = f"{len(graph.blocks)} repeated blocks"
        report(PassReport("capture", time.perf_counter() - started, effect, len(graph.graph.nodes)))
        graph.gather, graph.rank = world.gather, world.rank
        pipeline.run(graph, report, dump_dir)
        if target.training == training:
            for message in (*findings.ignored, *findings.layout_dependent, *generator_draws(graph)):
                warn(message)
        return graph

    def for_evaluation() -> StepGraph:
        return lower(replace(target, cuts=graph.cuts, training=False), lambda _: None, None)

    if training and will_evaluate and runs_users_code(model, objective):
        capture(model, replace(target, training=False), objective)  # Its refusal must come before any work.
    graph = lower(replace(target, training=training), report, dump_dir if world.rank == 0 else None)
    step = SavableStep(graph, for_evaluation, world, fill, seed)
    if (runner := step.runner).num_regions:
        effect = (
            f"{runner.num_regions} regions: {runner.num_compiled} compiled here, "
            f"{runner.num_regions - runner.num_compiled} reused"
        )
        report(PassReport("compile", runner.compile_s, effect))
    return step


def _copying_from(model: nn.Module, world: World) -> Fill:
    tensors = {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}
    digest = hashlib.blake2b()
    for name, x in tensors.items():
        if x.is_meta:
            raise InputError(
                f"{name} is on the meta device and has no values. Build the model on CPU, or pass fill=."
            )
        digest.update(x.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    if len(set(world.gather(digest.hexdigest()))) > 1:
        raise InputError(
            "The model's weights differ between ranks. Call torch.manual_seed before you build it."
        )
    return lambda name, offsets, out: copy_box(tensors[name], offsets, out)
