"""A tower's whole weights on each rank, from the shards and back.

A frozen tower is whole everywhere. Of one that trains, a rank keeps FSDP's shard in fp32 and its moments. The
weights are gathered once before a step, and the gradients reduced once after it. A rank without a picture
takes part in both.
"""

import hashlib
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.collectives import AllGather, AllReduce, ReduceScatter
from hyperlaunch.config.schema.pass_config import AXES
from hyperlaunch.distributed.device import sum_of_squares, synchronize
from hyperlaunch.distributed.world import World
from hyperlaunch.engine.exchanges import Exchanges
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.graph.ir.step import ModelLayout


class TowerWeights:
    def __init__(self, layout: ModelLayout, shards: Mapping[str, LocalShard], world: World) -> None:
        """`shards` are the tower's."""
        self._target, self._shards, self._world = layout.target, shards, world
        self._exchanges = exchanges = Exchanges(layout, world)
        self.trained = [name for name, shard in shards.items() if shard.trainable]
        self._is_split = {name: bool(layout.state[name].splits) for name in shards}
        self.tensors: dict[str, Tensor] = {}
        """Whole, on the device, and in the type of compute. Those that can be are the shards themselves."""
        for name, shard in shards.items():
            x = shard.tensor.detach()
            if layout.state[name].is_parameter:
                is_alike = (x.shape, x.dtype, x.device) == (shard.shape, layout.target.dtype, world.device)
                whole = (
                    x
                    if is_alike
                    else x.new_empty(shard.shape, dtype=layout.target.dtype, device=world.device)
                )
                x = nn.Parameter(whole, shard.trainable)
            self.tensors[name] = x
        mesh = layout.target.mesh
        shard_axes = exchanges.wide(mesh.shard_axes if layout.target.config.fsdp.enabled else ())
        self._num_shards = mesh.size(shard_axes)
        self._gather = AllGather(shard_axes, layout.target.dtype, of_state=True)
        self._scatter = ReduceScatter(shard_axes, of_state=True)
        self._over_copies = AllReduce(exchanges.wide([x for x in AXES if x not in shard_axes]), of_state=True)
        self._over_all = AllReduce(exchanges.wide(AXES))
        if self.trained:
            exchanges.connect(self._gather, self._scatter, self._over_copies, self._over_all)
        self.refresh(list(shards))

    @torch.no_grad()
    def refresh(self, names: Sequence[str]) -> None:
        """Bring the whole weights up to date with these shards. Collective."""
        if self._target.config.offload.weights:
            synchronize(self._world.device)  # An update may still be on its way to the host.
        own = {name: self._shards[name].tensor.detach().to(self._world.device) for name in names}
        split = [name for name in names if self._is_split[name]]
        own |= zip(
            split, self._exchanges.run(self._gather, [own[x] for x in split], donated=False), strict=True
        )
        for name, x in own.items():
            if x.data_ptr() != (whole := self.tensors[name]).data_ptr():
                whole.copy_(x[: len(whole)] if x.dim() else x)

    def reduced(self, sums: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """From this rank's whole gradients in fp32: those of its shards, and the squared norm of all.

        A weight that no rank has used gets none, as in plain PyTorch. Collective.
        """
        device, run = self._world.device, self._exchanges.run
        is_used = torch.tensor([name in sums for name in self.trained], dtype=torch.int32)
        self._world.add_up(is_used)
        names = [name for name, count in zip(self.trained, is_used.tolist(), strict=True) if count]
        wholes = {
            x: sums.pop(x) if x in sums else torch.zeros(self._shards[x].shape, device=device) for x in names
        }
        split, unsplit = ([x for x in names if self._is_split[x] is kind] for kind in (True, False))
        scattered = run(self._scatter, [self._padded(wholes.pop(name)) for name in split])
        gradients = dict(zip(split, run(self._over_copies, scattered), strict=True))
        gradients |= zip(unsplit, run(self._over_all, [wholes.pop(name) for name in unsplit]), strict=True)
        squares = sum_of_squares([x for name, x in gradients.items() if self._shards[name].owner], device)
        return gradients, run(self._over_all, [squares[None]])[0][0]

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name, x in self.tensors.items():
            digest.update(name.encode())
            digest.update(x.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)
        return digest.hexdigest()

    def _padded(self, x: Tensor) -> Tensor:
        padding = -len(x) % self._num_shards
        return F.pad(x, [0, 0] * (x.dim() - 1) + [0, padding]) if padding else x
