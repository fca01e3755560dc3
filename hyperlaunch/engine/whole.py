"""Whole tensors from an engine's shards, on the device of every rank, and without a detour over the host."""

import torch
from torch import Tensor

from hyperlaunch.config.collectives import AllGather, AllReduce
from hyperlaunch.distributed.device import synchronize
from hyperlaunch.engine.engine import Engine
from hyperlaunch.engine.exchanges import Exchanges
from hyperlaunch.engine.shards import pieces_of
from hyperlaunch.graph.ir.step import StateSpec
from hyperlaunch.nn.quantized import table_of
from hyperlaunch.nn.slices import slices


class WholeTensors:
    """Making one is collective, and so is `get`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state, self._device = engine, engine.layout.state, engine.world.device
        if engine.world.size > 1:
            self._exchanges = Exchanges(engine.layout, engine.world)
            self._over_stages = AllReduce(self._exchanges.wide(["pp"]))
            self._exchanges.connect(
                *dict.fromkeys(map(self._gather, self._state.values())), self._over_stages
            )

    def is_local(self, name: str) -> bool:
        """Whether every rank holds all of it."""
        spec = self._state[name]
        return self._is_on_every_stage(spec) and self._engine.mesh.size(spec.split_axes) == 1

    def may_change(self, name: str) -> bool:
        """Steps also write buffers, such as a router's bias."""
        return self._state[name].trainable or not self._state[name].is_parameter

    def get(self, name: str, dtype: torch.dtype) -> Tensor:
        """A parameter in `dtype`, or a buffer in its own type. It is the shard itself, if that can be."""
        spec = self._state[name]
        dtype = dtype if spec.is_parameter else spec.dtype
        if self.is_local(name):
            return self._own(name, dtype)
        if self._is_on_every_stage(spec):
            return self._joined(spec, self._own(name, dtype))
        # One stage gives the values and the others zeros, so that their sum is exact.
        whole = torch.zeros(spec.shape, dtype=dtype, device=self._device)
        if self._engine.mesh.index(self._engine.world.rank, ["pp"]) == spec.stages[0]:
            whole.copy_(self._joined(spec, self._own(name, dtype)))
        return self._exchanges.run(self._over_stages, [whole])[0]

    def _own(self, name: str, dtype: torch.dtype) -> Tensor:
        shard = self._engine.shards[name]
        if shard.tensor.device != self._device:
            synchronize(self._device)  # An update may still be on its way to the host.
        if shard.packing:
            table = table_of(shard.packing.kind, torch.empty(0, device=self._device))
            return shard.packing.expand_in_parts(shard.tensor, table, dtype)
        return shard.tensor.detach().to(self._device).to(dtype)

    def _joined(self, spec: StateSpec, own: Tensor) -> Tensor:
        mesh, gather = self._engine.mesh, self._gather(spec)
        if not gather.axes:
            return own
        (shards,) = self._exchanges.run(gather, [own[None]], donated=False)  # [members, *shard]
        if [(split.dim, split.sections, split.num_parts) for split in spec.splits] == [(0, (), None)]:
            return shards.flatten(0, 1)[: spec.shape[0]]
        whole = own.new_empty(spec.shape)
        for member, shard in zip(gather.members(mesh, self._engine.world.rank), shards, strict=True):
            for piece in pieces_of(spec, mesh, member):
                box = shard[piece.index]
                whole[slices(piece.offsets, box.shape)] = box
        return whole

    def _gather(self, spec: StateSpec) -> AllGather:
        return AllGather(self._exchanges.wide(spec.split_axes))

    def _is_on_every_stage(self, spec: StateSpec) -> bool:
        """Every stage has each buffer, but only those that read one keep it up to date."""
        is_constant = not spec.is_parameter and not spec.persistent
        return is_constant or len(spec.stages) == self._engine.mesh.pp
