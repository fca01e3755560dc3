"""Orthogonalize whole matrices whose momentum is sharded.

Muon is from Jordan et al. (2024), and the scale that lets it share AdamW's rate from Liu et al. (2025,
arXiv:2502.16982). Shards go to the rank that works on their matrix, and its result comes back the same way.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hyperlaunch.config.collectives import Collective
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.shards import pieces_of
from hyperlaunch.graph.ir.step import StateSpec
from hyperlaunch.nn.slices import slices
from hyperlaunch.optim.muon_rounds import NUM_ITERATIONS, Round, as_worked_on, rounds_of, working_dtype

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_EPS = 1e-7


def orthogonalize(whole: Tensor, spec: StateSpec) -> None:
    """In place. Each expert, and each section of a fused projection, is a matrix of its own."""
    dim, sizes = spec.sections or (-2, whole.shape[-2:-1])
    for section in whole.split(list(sizes), dim):
        wide = section.mT if section.shape[-2] > section.shape[-1] else section
        wide = wide if wide.dim() == 3 else wide[None]
        x, (a, b, c) = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=_EPS), _COEFFICIENTS
        for _ in range(NUM_ITERATIONS):  # Newton-Schulz
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        wide.copy_(x.mul_(0.2 * math.sqrt(x.shape[2])))


class Orthogonalizer:
    def __init__(self, engine: Engine) -> None:
        layout, mesh = engine.layout, engine.mesh
        self._engine, self._mesh, self._rank = engine, mesh, engine.world.rank
        self._dtype = working_dtype(layout.target)
        by_stage = [rounds_of(layout, stage) for stage in range(mesh.pp)]
        collectives = [x for rounds in by_stage for each in rounds for x in each.collectives(mesh) if x]
        engine.world.transport.connect(mesh, list(dict.fromkeys(collectives)), [])
        self._rounds = by_stage[mesh.index(self._rank, ["pp"])]

    def __call__(self, updates: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each shard of the orthogonalized `updates`, which lack what got no gradient. Collective."""
        for each in self._rounds:
            count, (exchange, tell) = self._mesh.size(each.shard_axes), each.collectives(self._mesh)
            first = count * self._mesh.index(self._rank, each.replica_axes)
            shards = torch.zeros((count, each.size), dtype=self._dtype, device=self._engine.world.device)
            for row, slot in zip(shards, each.slots[first : first + count], strict=True):
                for name, place in slot:
                    if name in updates:
                        row[place] = updates[name].view(-1)
            shards = self._run(exchange, shards)
            for name, place in each.slots[first + self._mesh.index(self._rank, each.shard_axes)]:
                self._work_on(each, name, shards[:, place])
            shards = self._run(tell, self._run(exchange, shards))
            for row, slot in zip(shards, each.slots, strict=True):
                yield from (
                    (name, row[place].view(updates[name].shape)) for name, place in slot if name in updates
                )

    def _work_on(self, each: Round, name: str, shards: Tensor) -> None:
        """`shards` has a row from each rank that shares the matrix, and gets their parts of the result."""
        spec = as_worked_on(self._engine.layout.state[name], self._mesh)
        whole, boxes = shards.new_empty(spec.shape), []
        for rank, row in zip(self._mesh.members(self._rank, each.shard_axes), shards, strict=True):
            for piece in pieces_of(spec, self._mesh, rank):
                box = row.view(spec.local_shape(self._mesh))[piece.index]
                boxes.append((box, whole[slices(piece.offsets, box.shape)].copy_(box)))
        orthogonalize(whole, spec)
        for box, result in boxes:
            box.copy_(result)

    def _run(self, collective: Collective | None, x: Tensor) -> Tensor:
        if collective is None:
            return x
        return self._engine.world.transport.collective(self._mesh, collective, [x], [False])([x])()[0]
