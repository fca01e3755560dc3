"""Which rank orthogonalizes which of Muon's matrices, and when. `plan` reads this too.

The ranks that share a matrix's shards, or hold copies of them, each take other matrices. In a round every
rank gets at most as many elements as the largest matrix has, and the one with the least work takes the next.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from hyperlaunch.config.collectives import AllGather, AllToAll, Collective
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.config.schema.pass_config import AXES
from hyperlaunch.graph.ir.step import CompileSpec, ModelLayout, StateSpec

NUM_ITERATIONS = 5


def working_dtype(target: CompileSpec) -> torch.dtype:
    """The type of compute, unless that is fp16, in which a momentum would vanish."""
    return torch.float32 if target.dtype == torch.float16 else target.dtype


def takes_muon(layout: ModelLayout, name: str) -> bool:
    """The matrices inside the blocks, and the stacks of experts."""
    spec = layout.state[name]
    is_matrix = (
        len(spec.shape) == 2 + spec.of_experts and min(spec.shape[-2:]) > 1 and not name.endswith("bias")
    )
    return spec.trainable and is_matrix and name.startswith(tuple(f"{block}." for block in layout.blocks))


def as_worked_on(spec: StateSpec, mesh: Mesh) -> StateSpec:
    """What one rank orthogonalizes. Of a stack, that is its own experts, unless it has only their rows."""
    if not spec.of_experts:
        return spec
    if not any(split.dim for split in spec.splits):
        return replace(spec, shape=spec.local_shape(mesh), splits=())
    return replace(spec, shape=(spec.shape[0] // mesh.ep, *spec.shape[1:]), splits=spec.splits[1:])


def flops_of(spec: StateSpec) -> float:
    *stack, rows, columns = spec.shape
    dim, sizes = spec.sections or (-2, (rows,))
    sides = [sorted((size, columns if dim % len(spec.shape) == len(stack) else rows)) for size in sizes]
    return NUM_ITERATIONS * math.prod(stack) * sum(4.0 * a * a * b + 2.0 * a**3 for a, b in sides)


@dataclass(frozen=True)
class Round:
    shard_axes: tuple[str, ...]
    replica_axes: tuple[str, ...]
    slots: list[list[tuple[str, slice]]]  # for each rank, by replica and then by shard: its matrices' places
    size: int  # of a slot, in elements of shards

    def collectives(self, mesh: Mesh) -> list[Collective | None]:
        """The one that takes the shards out and back, and the one that tells the replicas."""
        both = AllToAll(self.shard_axes, of_state=True), AllGather(self.replica_axes, of_state=True)
        return [each if each.axes else None for each in both]


def rounds_of(layout: ModelLayout, stage: int) -> list[Round]:
    mesh = layout.target.mesh
    kin: dict[tuple[tuple[str, ...], ...], dict[str, StateSpec]] = defaultdict(dict)
    for name, spec in layout.state.items():
        if stage in spec.stages and takes_muon(layout, name):
            whole = as_worked_on(spec, mesh)
            both = whole.split_axes, mesh.replicated_axes(spec.split_axes)
            key = tuple(tuple(x for x in AXES if x in axes and mesh.size([x]) > 1) for axes in both)
            kin[key][name] = whole
    return [each for (shard, replica), specs in kin.items() for each in _deal(specs, shard, replica, mesh)]


def _deal(
    specs: dict[str, StateSpec], shard_axes: tuple[str, ...], replica_axes: tuple[str, ...], mesh: Mesh
) -> list[Round]:
    sizes = {name: math.prod(spec.local_shape(mesh)) for name, spec in specs.items()}
    waiting = sorted(specs, key=lambda name: flops_of(specs[name]))
    count, room, rounds = mesh.size([*shard_axes, *replica_axes]), max(sizes.values()), []
    while waiting:
        slots: list[list[tuple[str, slice]]] = [[] for _ in range(count)]
        loads = [(0.0, 0, slot) for slot in range(count)]  # work, elements, and whose they are
        while waiting and loads[0][1] + sizes[waiting[-1]] <= room:
            name, (work, used, slot) = waiting.pop(), loads[0]
            slots[slot].append((name, slice(used, used + sizes[name])))
            heapq.heapreplace(loads, (work + flops_of(specs[name]), used + sizes[name], slot))
        rounds.append(Round(shard_axes, replica_axes, slots, max(used for _, used, _ in loads)))
    return rounds
