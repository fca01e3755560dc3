"""The part of each parameter and buffer that a rank holds."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir.step import StateSpec, StepGraph

# fill(name, offsets, out) writes into `out` the box of the named tensor that starts at `offsets`.
Fill = Callable[[str, tuple[int, ...], Tensor], None]


@dataclass(frozen=True)
class LocalShard:
    """The box of a tensor of `shape` that starts at `offsets`. `tensor` holds it, padded with zeros."""

    name: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    tensor: Tensor
    trainable: bool
    persistent: bool
    owner: bool  # of all the ranks that hold this box, exactly one is

    def box(self, tensor: Tensor) -> Tensor:
        """`tensor`, which is shaped like this shard's, without the padding."""
        return tensor[tuple(slice(size) for size in self.sizes)]


def allocate(step: StepGraph, rank: int, fill: Fill) -> dict[str, LocalShard]:
    mesh, shards = step.target.mesh, {}
    stage = mesh.index(rank, ["pp"])
    for name, spec in step.state.items():
        if stage not in spec.stages and spec.is_parameter:
            continue
        owner = stage == spec.stages[0] and not mesh.index(rank, mesh.replicated_axes(spec.split_axes))
        tensor = torch.zeros(spec.local_shape(mesh), dtype=spec.dtype, device=step.target.device)
        shard = LocalShard(
            name, spec.shape, *_box(spec, mesh, rank), tensor, spec.trainable, spec.persistent, owner
        )
        if all(shard.sizes):
            fill(name, shard.offsets, shard.box(tensor))
        tensor.requires_grad_(spec.trainable)
        shards[name] = shard
    return shards


def _box(spec: StateSpec, mesh: Mesh, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    starts, stops, padded = [0] * len(spec.shape), list(spec.shape), list(spec.shape)
    for dim, axes in spec.splits:
        padded[dim] = -(-padded[dim] // mesh.size(axes))
        starts[dim] = min(starts[dim] + mesh.index(rank, axes) * padded[dim], stops[dim])
        stops[dim] = min(starts[dim] + padded[dim], stops[dim])
    return tuple(starts), tuple(stop - start for start, stop in zip(starts, stops, strict=True))
