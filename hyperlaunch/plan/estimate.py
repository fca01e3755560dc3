"""A run's plan: its real graph after the real passes, and what each distinct rank would need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.checks import check_layout
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import BatchShape
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.cost import peak_flops, uncosted_ops
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.garbage_collection import without_collection
from hyperlaunch.graph.ir.program import num_communicators, turns
from hyperlaunch.graph.ir.schedules import shortened
from hyperlaunch.graph.ir.step import CompileSpec, ExpertLayers, SavedActivations, StepGraph, When, label
from hyperlaunch.graph.lowering.recurrent.costs import describe_scans
from hyperlaunch.models.build import BuiltModel
from hyperlaunch.optim.footprint import footprint
from hyperlaunch.passes.base import PassReport
from hyperlaunch.passes.joint.recompute import Recompute
from hyperlaunch.passes.order import PassPipeline
from hyperlaunch.passes.rank.audit import Audit
from hyperlaunch.plan.captures import Captures
from hyperlaunch.plan.kernels import Kernels
from hyperlaunch.plan.machine import Machine, runtime_bytes
from hyperlaunch.plan.memory import KINDS, memory_over_step, shard_bytes
from hyperlaunch.plan.sampling import SamplingPlan, plan_sampling
from hyperlaunch.plan.timing import RankTimes, time_step
from hyperlaunch.plan.tower import TowerPlan, plan_tower

# A choice by memory aims for this share of it, and accepts a little more. The rest is for what a plan
# leaves out, such as evaluation.
FILLED_SHARE, _SLACK = 0.9, 0.02
_MOST_TRIES = 3
_SPREAD = 0.2  # of the speed on GPUs; benchmarks/planning/published.py checks it


@dataclass(frozen=True)
class RankPlan:
    """The first rank of a stage, which stands for all of that stage."""

    rank: int
    memory: np.ndarray  # bytes of each of KINDS, at each of `clock.starts`
    clock: RankTimes
    bubble: float  # the share of the step in which it waits for other stages
    reserved_bytes: int | None = None  # on a GPU: the tensors, and the allocator's gaps between them
    runtime_bytes: int = 0  # on a GPU: the CUDA context, and the communicators' buffers
    host_bytes: int = 0  # what the keys of `offload` pin. On CPUs that is the same memory.
    saved_bytes: int = 0  # the trained state in fp32, of which a save from a GPU makes a copy on the host
    sampling_bytes: int = 0  # what the sampler and the starting model need beyond the step's own memory

    @property
    def at_peak(self) -> dict[str, int]:
        return dict(zip(KINDS, self.memory[self.memory.sum(1).argmax()].tolist(), strict=True))

    @property
    def peak_bytes(self) -> int:
        return sum(self.at_peak.values())

    @property
    def needed_bytes(self) -> int:
        of_step = self.reserved_bytes or self.peak_bytes + self.host_bytes
        return of_step + self.sampling_bytes + self.runtime_bytes

    @property
    def needs(self) -> dict[str, int]:
        """The parts of `needed_bytes`."""
        needs = self.at_peak | ({"sampling": self.sampling_bytes} if self.sampling_bytes else {})
        if self.reserved_bytes is None:
            return {**needs, "offloaded": self.host_bytes}
        gaps = self.needed_bytes - self.runtime_bytes - sum(needs.values())
        return {**needs, "allocator": gaps, "CUDA and NCCL": self.runtime_bytes}

    def to_json(self) -> dict[str, Any]:
        fields = {
            "rank": self.rank,
            "peak_bytes": self.peak_bytes,
            "exposed_comm_s": self.clock.exposed_s,
            "bubble": self.bubble,
            "collectives": [
                {"kind": kind, "axis": axis, "count": count, "bytes": size}
                for (kind, axis), (count, size) in self.clock.traffic.items()
            ],
        }
        if self.reserved_bytes is not None:
            fields |= {"reserved_bytes": self.reserved_bytes, "needed_bytes": self.needed_bytes}
        return fields | {"host_bytes": self.host_bytes}


@dataclass(frozen=True)
class Plan:
    job: Job
    machine: Machine
    target: CompileSpec
    num_parameters: int
    flops: float
    step_s: float
    passes: Sequence[PassReport]
    ranks: Sequence[RankPlan]
    uncosted_ops: Sequence[str] = ()
    parallel_plan: Mapping[str, str] = field(default_factory=dict)
    cp_modes: str = ""
    expert_layers: Mapping[ExpertLayers, int] = field(default_factory=dict)
    kept: Sequence[SavedActivations] = ()
    scans: str = ""  # which kernels the recurrent layers get
    tower: TowerPlan | None = None
    sampling: SamplingPlan | None = None

    @property
    def fullest(self) -> RankPlan:
        return max(self.ranks, key=lambda rank: rank.needed_bytes)

    @property
    def kinds(self) -> list[str]:
        """The kinds of memory to show. Most plans have no copy of a checkpoint."""
        return [kind for kind in KINDS if kind != "checkpoint" or self.ranks[0].at_peak[kind]]

    @property
    def fits(self) -> bool:
        return self.fullest.needed_bytes <= self.machine.usable_bytes and self.fits_the_host

    @property
    def host_bytes(self) -> int:
        """What the ranks of a node pin, at most."""
        return max(rank.host_bytes for rank in self.ranks) * self.machine.hardware.devices_per_node

    @property
    def host_needs(self) -> int:
        """That, and the copy that a save puts beside it. A run that offloads nothing is not counted."""
        hardware = self.machine.hardware
        copies = max(rank.saved_bytes for rank in self.ranks) * hardware.devices_per_node
        return self.host_bytes + (copies if self.host_bytes and hardware.device == "cuda" else 0)

    @property
    def fits_the_host(self) -> bool:
        return self.machine.host_bytes is None or self.host_needs <= self.machine.host_bytes

    @property
    def step_range(self) -> tuple[float, float]:
        return self.step_s / (1 + _SPREAD), self.step_s / (1 - _SPREAD)

    @property
    def tokens_per_s(self) -> float:
        return self.target.batch.global_batch_size * self.target.batch.seq_len / self.step_s

    @property
    def mfu(self) -> float:
        peak = self.machine.world_size * peak_flops(self.machine.hardware, self.target.dtype)
        return self.flops * self.machine.slowdown / (self.step_s * peak)

    def to_json(self) -> dict[str, Any]:
        return {
            "world_size": self.machine.world_size,
            "mesh": {
                axis: size for axis, size in asdict(self.target.mesh).items() if (axis, size) != ("ep", 1)
            },
            "parameters": self.num_parameters,
            "fits": self.fits,
            "step_s": self.step_s,
            "passes": [{"name": report.name, "seconds": report.seconds} for report in self.passes],
            "ranks": [rank.to_json() for rank in self.ranks],
            "uncosted_ops": list(self.uncosted_ops),
            "parallel_plan": dict(self.parallel_plan),
            "experts": [{"layers": count, **each._asdict()} for each, count in self.expert_layers.items()],
            **({"tower": asdict(self.tower)} if self.tower else {}),
            **({"sampling": asdict(self.sampling)} if self.sampling else {}),
            "recompute": [kept.choices for kept in self.kept],
            **({"step_range_s": self.step_range} if self.machine.hardware.device == "cuda" else {}),
        }


def make_plan(
    job: Job,
    model: BuiltModel | Captures,
    batch: BatchShape,
    machine: Machine,
    dump_dir: Path | None = None,
    on_pass: Callable[[PassReport], None] | None = None,
) -> Plan:
    captures = Captures.around(model)
    built, target = captures.model, target_of(job, batch, machine)
    pipeline = PassPipeline.from_config(
        target.config, built.parallel_plan, search_path=job.recipe.search_path
    )
    names = [each.name for each in pipeline.passes]
    # The passes before `recompute` do not read the budgets, so `auto` runs them once for all its tries.
    end = names.index(Audit.name) if Audit.name in names else len(names)
    middle = names.index(Recompute.name) if target.config.chosen_by_memory else end
    with without_collection():
        step, captured = captures.of(target)
        reports = [captured, *pipeline.run(step, on_pass, dump_dir, slice(middle))]

        def attempt(step: StepGraph, budgets: tuple[float, ...]) -> _Try:
            step.target = replace(target, budgets=budgets)
            later = pipeline.run(step, on_pass, dump_dir, slice(middle, end))
            return _Try(step, job, built, machine, [*reports, *later])

        if not target.config.chosen_by_memory:
            chosen = attempt(step, ())
        else:
            chosen = _spend_spare_memory(lambda budgets: attempt(step.copy(), budgets))
            chosen = attempt(step, chosen.step.target.budgets) if dump_dir else chosen
        audits = pipeline.run(chosen.step, on_pass, dump_dir, slice(end, None))
        return replace(chosen.timed, passes=[*chosen.sized.passes, *audits])


class _Try:
    """A step that has been through the passes. Its time is worked out only if its memory is acceptable."""

    def __init__(
        self, step: StepGraph, job: Job, model: BuiltModel, machine: Machine, reports: list[PassReport]
    ) -> None:
        self.step, self._kernels, stages = step, Kernels(step.target), range(step.target.mesh.pp)
        self._updates = [footprint(step, stage, job.optimizer) for stage in stages]
        self._programs = [list(turns(step, stage, shortened(step.target))) for stage in stages]
        runtimes = [runtime_bytes(machine.hardware, count) for count in num_communicators(step)]
        ranks = [self._rank(stage, keeps_copy(job, machine.hardware), runtimes[stage]) for stage in stages]
        if tower := plan_tower(job, model, step, machine.slowdown):
            ranks = [_with_tower(rank, tower) for rank in ranks]
        if sampling := plan_sampling(job, model, step.target, machine):
            ranks = [_with_sampling(rank, sampling, job, step, stage) for stage, rank in enumerate(ranks)]
        findings = uncosted_ops(step), step.parallel_plan, step.cp_modes, step.expert_layers, step.kept
        plan = Plan(job, machine, step.target, step.num_parameters, step.flops, 0, reports, ranks, *findings)
        self.sized = replace(plan, scans=describe_scans(step), tower=tower, sampling=sampling)

    def _rank(self, stage: int, has_copy: bool, runtime: int) -> RankPlan:
        step, program, update = self.step, self._programs[stage], self._updates[stage]
        memory, reserved, host = memory_over_step(step, stage, program, self._kernels, update, has_copy)
        sizes = reserved, runtime, host, _trained_bytes(step, stage) + update.saved
        return RankPlan(stage * step.target.mesh.stride("pp"), memory, RankTimes(), 0.0, *sizes)

    def least_seconds(self) -> float:
        """The busiest stage's compute, which takes no replay."""
        target, seconds = self.step.target, [0.0] * self.step.target.mesh.pp
        for node in self.step.nodes():
            if effect(node) is Effect.PURE and label(node).when is When.EVERY:
                seconds[label(node).virtual_stage % target.mesh.pp] += self._kernels.work(node).seconds
        return max(seconds) * target.num_micro_batches * self.sized.machine.slowdown

    @cached_property
    def timed(self) -> Plan:
        step, plan, count = self.step, self.sized, shortened(self.step.target)
        replay = partial(time_step, step, kernels=self._kernels, updates=self._updates)
        clocks = replay(self._programs, slowdown=plan.machine.slowdown)
        if num_left := step.target.num_micro_batches - count:
            fewer = [list(turns(step, stage, count - count // 3)) for stage in range(len(clocks))]
            for clock, shorter in zip(clocks, replay(fewer, slowdown=plan.machine.slowdown), strict=True):
                clock.extend(shorter, num_left, count // 3)
        graph_s, tower_s = max(clock.now for clock in clocks), plan.tower.step_s if plan.tower else 0.0
        step_s, ranks = graph_s + tower_s, []
        for rank, clock in zip(plan.ranks, clocks, strict=True):
            idle = max(0.0, round((clock.now - clock.compute_s - clock.exposed_s) / graph_s, 9))
            clock.compute_s += tower_s
            ranks.append(replace(rank, clock=clock, bubble=idle * (graph_s / step_s)))
        return replace(plan, step_s=step_s, ranks=ranks)


def _with_tower(rank: RankPlan, tower: TowerPlan) -> RankPlan:
    """It runs ahead of the step's first instruction, and its backward ahead of the update."""
    memory, column = rank.memory.copy(), KINDS.index
    memory[:, column("gathered")] += tower.weight_bytes
    memory[-1 if tower.trains else 0, column("activations")] += tower.activation_bytes
    memory[-1, column("gradients")] += tower.gradient_bytes
    added = int(memory.sum(1).max()) - rank.peak_bytes
    reserved = rank.reserved_bytes and rank.reserved_bytes + added
    return replace(rank, memory=memory, reserved_bytes=reserved)


def _with_sampling(rank: RankPlan, sampling: SamplingPlan, job: Job, step: StepGraph, stage: int) -> RankPlan:
    """The starting model of a KL term is a copy on the host, which on CPUs is the same memory."""
    on_gpu = rank.reserved_bytes is not None
    resting = sum(rank.memory[0, KINDS.index(kind)] for kind in ("weights", "optimizer", "checkpoint"))
    added = sampling.beyond_the_step(rank.reserved_bytes or rank.peak_bytes, int(resting), on_gpu)
    if job.recipe.objective.kl_weight and not on_gpu:
        added += _trained_bytes(step, stage)
    return replace(rank, sampling_bytes=added)


def _trained_bytes(step: StepGraph, stage: int) -> int:
    return sum(shard_bytes(step, x) for x in step.state.values() if x.trainable and stage in x.stages)


def _spend_spare_memory(attempt: Callable[[tuple[float, ...]], _Try]) -> _Try:
    """Begin with the least that can be kept. Each stage then gets its spare memory, less any overshoot."""
    leanest = attempt(())
    lean = leanest.sized
    room = FILLED_SHARE * lean.machine.memory_bytes
    spare = [room - rank.needed_bytes for rank in lean.ranks]
    if not lean.fits or max(spare) <= 0:
        return leanest
    budgets = [kept.num_bytes + max(size, 0) for kept, size in zip(lean.kept, spare, strict=True)]
    for _ in range(_MOST_TRIES):
        latest = attempt(tuple(budgets))
        plan = latest.sized
        pairs = zip(plan.ranks, lean.ranks, strict=True)
        excess = [rank.needed_bytes - max(room + _SLACK * room, least.needed_bytes) for rank, least in pairs]
        if max(excess) <= 0 and plan.fits:
            step_s = latest.timed.step_s
            return latest if step_s <= leanest.least_seconds() or step_s <= leanest.timed.step_s else leanest
        for stage, (size, kept) in enumerate(zip(excess, plan.kept, strict=True)):
            if not plan.fits_the_host:
                budgets[stage] = kept.num_bytes / 2
            elif size > 0:
                budgets[stage] = kept.num_bytes - size - _SLACK * room
    return leanest


def target_of(job: Job, batch: BatchShape, machine: Machine) -> CompileSpec:
    """Tensors claim to be on the CPU, since fake CUDA ones need a CUDA build. `hardware` picks kernels."""
    check_layout(job.recipe, machine.world_size)
    config, hardware = job.recipe.pass_config, machine.hardware
    if config.inductor.cuda_graphs and hardware.device != "cuda":
        raise InputError("inductor.cuda_graphs=true needs GPUs, and this plan is for CPUs. Use false.")
    return CompileSpec.of(config, batch, machine.world_size, hardware, torch.device("cpu"))


def keeps_copy(job: Job, hardware: Hardware) -> bool:
    """A save in the background leaves a copy of the state in host memory. The last step's is not one."""
    saves_early = job.recipe.checkpoint.saves_before_the_end(job.recipe.train)
    return saves_early and job.recipe.checkpoint.background and hardware.device == "cpu"
