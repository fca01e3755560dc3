"""Refuse a run that would not fit, before it allocates. Only one that might go either way is planned."""

import itertools
import math
from collections.abc import Iterator, Mapping

from torch import nn

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import check_shape
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.schedules import actions_of, most_in_flight
from hyperlaunch.graph.ir.step import CompileSpec
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.optim.footprint import bytes_for_a_weight
from hyperlaunch.plan.advice import SMALL_STATE, advise, built_with, ways_to_tune
from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.changes import Changes, as_overrides, leanest, with_changes
from hyperlaunch.plan.estimate import keeps_copy, make_plan, target_of
from hyperlaunch.plan.machine import Machine, runtime_bytes, this_machine
from hyperlaunch.plan.sampling import plan_sampling
from hyperlaunch.plan.text import size_text

_MOST_COMMUNICATORS = 16


def refuse_if_too_large(
    job: Job, model: BuiltModel, batch: BatchShape, world_size: int, hardware: Hardware | None
) -> None:
    machine = this_machine(job, world_size, hardware)
    target = target_of(job, batch, machine)
    least, state = least_bytes(job, model, target), _state_bytes(job, model, target)
    _refuse_too_much_pinned(
        sum(state[kind] for kind in _offloaded(job)) * machine.hardware.devices_per_node, machine
    )
    if sum(least.values()) > machine.usable_bytes:
        raise _refusal(machine, least, "at least", _ways_to_hold_the_state(job, model, target, machine))
    most = most_bytes(job, model, target) + runtime_bytes(machine.hardware, _MOST_COMMUNICATORS)
    if sampling := plan_sampling(job, model, target, machine):
        most += sampling.weight_bytes + sampling.cache_bytes + sampling.reward_model_bytes
    has_a_bound = model.objective.takes_tokens and not job.recipe.pass_config.offload.is_on
    if most > machine.usable_bytes or not has_a_bound:
        captures = Captures(model)
        plan = make_plan(leanest(job), captures, batch, machine)
        _refuse_too_much_pinned(plan.host_needs, machine)
        if not plan.fits:
            raise _refusal(machine, plan.fullest.needs, "about", advise(plan, captures))


def known_at_once(job: Job, model: BuiltModel, batch: BatchShape, machine: Machine) -> str:
    """What the parameters alone tell, before a step is captured."""
    least = sum(least_bytes(job, model, target_of(job, batch, machine)).values())
    verdict = "It cannot fit" if least > machine.usable_bytes else "Activations come on top"
    return (
        f"{sum(x.numel() for x in model.module.parameters()):,} parameters on {machine.world_size} x "
        f"{machine.hardware.name}. Weights, gradients and optimizer take {size_text(least)} or more of the "
        f"{size_text(machine.usable_bytes)} that a rank can use. {verdict}."
    )


def least_bytes(job: Job, model: BuiltModel, target: CompileSpec) -> dict[str, float]:
    """What the fullest rank holds in the update, if every axis that can share the state shares it evenly."""
    sizes = _state_bytes(job, model, target)
    offloaded = _offloaded(job) if target.hardware.device == "cuda" else ()
    if job.recipe.model.quantize and target.hardware.device == "cuda":  # Embeddings may stay on the host.
        tables = {x.weight for x in model.module.modules() if isinstance(x, nn.Embedding)}
        sizes["weights"] -= sum(x.numel() for x in tables) * target.dtype.itemsize / _num_shards(target)
    return {kind: size for kind, size in sizes.items() if kind not in offloaded}


def _state_bytes(job: Job, model: BuiltModel, target: CompileSpec) -> dict[str, float]:
    num_shards, (trainable, _) = _num_shards(target), _count(model)
    sizes = {None: target.dtype.itemsize, "nf4": 0.5, "int8": 1}
    frozen = sum(
        x.numel() * sizes[getattr(x, "quantize", None)] for x in _parameters(model) if not x.requires_grad
    )
    moments = bytes_for_a_weight(job.optimizer) * trainable
    whole = {"weights": 4 * trainable + frozen, "optimizer": moments, "gradients": 4 * trainable}
    return {kind: size / num_shards for kind, size in whole.items()}


def _offloaded(job: Job) -> list[str]:
    return [kind for kind in ("weights", "optimizer") if getattr(job.recipe.pass_config.offload, kind)]


def _refuse_too_much_pinned(num_bytes: float, machine: Machine) -> None:
    if machine.host_bytes is not None and num_bytes > machine.host_bytes:
        raise InputError(
            f"What the keys of offload would pin, with a checkpoint's copy, takes {size_text(num_bytes)} "
            f"or more of a node's memory, and it has {size_text(machine.host_bytes)}. Offload less, use "
            "lora.rank=16, or add nodes."
        )


def most_bytes(job: Job, model: BuiltModel, target: CompileSpec) -> float:
    """A generous bound: nothing sharded or recomputed, and three copies of all that meets a matrix."""
    batch, (trainable, frozen) = target.batch, _count(model)
    moments = max(bytes_for_a_weight(job.optimizer), 8 * (job.recipe.optimizer.kind != "sgd"))
    state = trainable * (16 + moments) + 8 * frozen
    if keeps_copy(job, target.hardware):
        state += trainable * (4 + moments) + 4 * frozen
    matrices = [parameter for parameter in _parameters(model) if parameter.dim() > 1]
    widths = sum(len(matrix) + matrix[0].numel() for matrix in matrices if len(matrix))
    # A band of attention has a row for each token. Scores that stay written out have one for each head.
    per_token = 3 * widths + batch.seq_len * (widths // 64 if model.shape is None else 4)
    num_tokens = batch.micro_batch_size * batch.seq_len * max(map(most_in_flight, actions_of(target)))
    return state + 4 * per_token * num_tokens + 24 * batch.global_batch_size * batch.seq_len


def _parameters(model: BuiltModel) -> Iterator[nn.Parameter]:
    """With a teacher's."""
    return model.objective.beside(model.module).parameters()


def _count(model: BuiltModel) -> tuple[int, int]:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in _parameters(model)]
    return sum(size for size, trains in sizes if trains), sum(size for size, trains in sizes if not trains)


def _ways_to_hold_the_state(job: Job, model: BuiltModel, target: CompileSpec, machine: Machine) -> str:
    """Bounds alone, so that a model that is far too large is refused at once."""
    total = sum(least_bytes(job, model, target).values()) * _num_shards(target)
    num_ranks = math.ceil(total / machine.usable_bytes)
    ways = (
        [] if num_ranks <= machine.world_size else [f"{num_ranks} or more ranks of this size (launch.nnodes)"]
    )
    if not target.config.fsdp.enabled:
        ways.append("fsdp.enabled=true")
    elif target.mesh.replica > 1:
        ways.append("fsdp.replicas=1")
    advice = f"That state alone needs {' and '.join(ways)}"

    def fits(changes: Changes, changed: BuiltModel | None = model) -> bool:
        try:
            changed_job = with_changes(job, changes)
            check_shape(changed_job.recipe)
        except InputError:
            return False
        return (
            changed is not None
            and sum(least_bytes(changed_job, changed, target).values()) <= machine.usable_bytes
        )

    exact: list[Changes] = [
        {"offload.optimizer": True},
        {"offload.optimizer": True, "offload.weights": True},
        {"offload.weights": True},
    ]
    for changes in itertools.islice(filter(fits, exact), 1):
        advice += f", or {' '.join(as_overrides(changes))}"
    if fits(SMALL_STATE):
        advice += ", or optimizer.state_dtype=int8, which rounds"
    for changes in ways_to_tune(job):
        if fits(changes, built_with(job, changes)):
            return f"{advice}, or {' '.join(as_overrides(changes))} to fine-tune."
    return f"{advice}."


def _num_shards(target: CompileSpec) -> int:
    mesh = target.mesh
    return mesh.pp * mesh.tp * (mesh.size(mesh.shard_axes) if target.config.fsdp.enabled else mesh.ep)


def _refusal(machine: Machine, needs: Mapping[str, float], how: str, advice: str) -> InputError:
    parts = ", ".join(f"{kind} {size_text(size)}" for kind, size in needs.items() if size)
    ranks = f"each of its {machine.world_size} ranks" if machine.world_size > 1 else "its one rank"
    return InputError(
        f"This run needs {how} {size_text(sum(needs.values()))} of memory on {ranks} ({parts}), and a rank "
        f"can use {size_text(machine.usable_bytes)} here. {advice} "
        "`hyperlaunch plan` with hardware=h100 or --search shows what would fit. train.check_memory=false "
        "starts it anyway."
    )
