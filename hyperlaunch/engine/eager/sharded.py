"""Shard a model with FSDP2, so that ranks which take different branches still call the same collectives.

FSDP2 gathers when a module is called, and reduces the gradients that backward has reached. Under a branch
both differ from rank to rank, and the run hangs. So it does not wrap the blocks themselves. It wraps a
`_Unit` for each, which maps one scalar, the link, to the next:

    link -> unit 0 -> link -> unit 1 -> link -> ... + loss

Every rank builds the same chain, and backward walks it in reverse. Autograd runs later ops first, so the
work of a block happens between its two links. A parameter that got no gradient on a rank gets zeros there.

| `fsdp.reshard_after_forward` | the chain |
|---|---|
| false | All units come ahead of the model, which then runs as it likes. |
| true | Each call of a block is a unit. The ranks agree on the next, and one that skips it only links it. |
"""

from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from hyperlaunch.distributed.world import World
from hyperlaunch.engine.eager.calls import Call, around_call
from hyperlaunch.engine.eager.weights import LocalWeights
from hyperlaunch.engine.shards import LocalShard, WeightSource, allocate
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.step import ModelLayout, Split
from hyperlaunch.objectives.terms import ModelWithLoss

Inside = Callable[[Tensor], Tensor]  # runs while a unit's weights are gathered, and passes the link on


class _Unit(nn.Module):
    def __init__(
        self, modules: Iterable[nn.Module], names: list[str], on_gathered: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.parts, self.names, self._on_gathered = nn.ModuleList(modules), names, on_gathered

    def forward(self, link: Tensor, inside: Inside = lambda link: link) -> Tensor:
        link = link.clone()
        before_reduction = self._on_gathered(self.names)
        if link.requires_grad:
            link.register_hook(lambda _: before_reduction())
        return inside(link).clone()


class ShardedWeights(LocalWeights):
    """Scalars, quantized weights and those that stay in fp32 are whole on every rank, outside of FSDP2."""

    def __init__(
        self, model: ModelWithLoss, layout: ModelLayout, world: World, fill: WeightSource, may_write: bool
    ) -> None:
        self._reshards = bool(layout.target.config.fsdp.reshard_after_forward)
        self._link: Tensor | None = None  # the chain's end, while the model runs outside of a block
        self._gathered: dict[str, Tensor] = {}  # FSDP2 keeps each of these, and only frees its memory
        self._used: set[str] = set()
        self._is_written: dict[str, Tensor] = {}
        super().__init__(model, layout, world, fill, may_write)

    def _allocate(self, fill: WeightSource) -> dict[str, LocalShard]:
        layout, state = self._layout, self._layout.state
        matrices = (name for name, x in state.items() if x.is_parameter and x.shape and all(x.shape))
        self._sharded = dict.fromkeys(x for x in matrices if not state[x].quantize and x not in self._in_fp32)
        self._mesh, self._units, left = _device_mesh(layout, self._world), list[Any](), set(self._sharded)
        for block in map(self._model.module_at, layout.blocks):
            modules = set(block.modules())
            own = [x for x in self._sharded if x in left and all(m in modules for m, _ in self._places[x])]
            if own and self._reshards:
                around_call(block, partial(self._call_block, len(self._units)))
            if own:
                self._units.append(self._shard([block], own))
            left -= set(own)
        self._root = self._shard([self._model, *self._units], [x for x in self._sharded if x in left])
        memory = {}
        for name in self._sharded:
            state[name].splits = (Split(0, ("fsdp",)),)
            self.parameters[name] = getattr(*self._places[name][0])
            if state[name].shape[0] % layout.target.mesh.fsdp == 0:
                memory[name] = self._local(name)
        # Our shards of the others are padded and FSDP2's are not, so those are copied before each use.
        self._padded = [name for name in self._sharded if name not in memory]
        return allocate(layout, self._world.rank, fill, {name: x.zero_() for name, x in memory.items()})

    def _shard(self, modules: list[nn.Module], names: list[str]) -> Any:
        """Only one unit's whole weights are in memory at a time, and they hold no values yet."""
        target = self._layout.target
        for name in names:
            spec = self._layout.state[name]
            whole = torch.empty(spec.shape, dtype=spec.dtype, device=target.device)
            self._put(name, nn.Parameter(whole, spec.trainable))
        unit: Any = _Unit(modules, names, self._on_gathered)
        others = set(unit.parameters()) - {self.parameters.pop(name) for name in names}
        reduce_dtype = torch.bfloat16 if target.config.fsdp.reduce_dtype == "bf16" else torch.float32
        fully_shard(
            unit,
            mesh=self._mesh,
            reshard_after_forward=self._reshards and modules[0] is not self._model,
            mp_policy=MixedPrecisionPolicy(target.dtype, reduce_dtype, cast_forward_inputs=False),
            ignored_params=others,
        )
        unit.set_gradient_divide_factor(1.0)  # The loss is divided by the counts of the global batch.
        unit.set_force_sum_reduction_for_comms(True)
        return unit

    def begin(self) -> None:
        for name in self._padded:
            self._local(name).copy_(self.shards[name].tensor.detach()[: len(self._local(name))])
        self._whole = {
            name: x.detach().clone() for name, x in self.parameters.items() if name not in self._sharded
        }

    def forward(self, compute: Callable[[], Tensor], is_last: bool) -> Tensor:
        self._root.set_requires_gradient_sync(is_last or not self._layout.target.config.fsdp.reduces_once)
        self._root.set_reshard_after_backward(is_last or self._reshards)

        def inside(link: Tensor) -> Tensor:
            for unit in () if self._reshards else self._units:
                link = unit(link)
            self._link = link
            try:
                loss = compute()
                if self._reshards:
                    self._follow_the_others(until=len(self._units))
                return self._link + loss
            finally:
                self._link = None

        return self._root(torch.zeros((), device=self._world.device, requires_grad=True), inside)

    def end_evaluation(self) -> None:
        """Gathered weights would go stale with the next update."""
        for unit in (self._root, *self._units):
            unit.reshard()

    def end_step(self) -> dict[str, Tensor]:
        for name, before in self._whole.items():
            self._refuse_replaced(name, self.parameters[name])
            self._note_writes(name, self.parameters[name].detach(), before)
        flags = torch.stack(list(self._is_written.values())).tolist() if self._is_written else []
        reports = self._world.gather([sorted(self._used), list(compress(self._is_written, flags))])
        self._used, self._is_written = set(), {}
        if written := [name for _, names in reports for name in names]:
            raise InputError(
                f"The model changes its parameter {written[0]} by itself, which works on one rank only. Make "
                "it a buffer, or leave the change to an optimizer or a callback."
            )
        used = {name for names, _ in reports for name in names}
        gradients = self._summed([name for name in self._whole if name in used])
        for name in self._sharded:
            sharded: Any = self.parameters[name]
            gradient, sharded.grad = sharded.grad, None
            if name in used:
                local, shard = gradient.to_local(), self.shards[name].tensor
                padding = (*[0] * (2 * shard.dim() - 1), len(shard) - len(local))
                gradients[name] = F.pad(local, padding) if len(local) < len(shard) else local
        return gradients

    def _summed(self, names: list[str]) -> dict[str, Tensor]:
        """The gradients of parameters that are whole on every rank. They are few, so the host adds them."""
        own = self._whole_gradients(names)
        parts = [own.get(name, torch.zeros_like(self.shards[name].tensor)) for name in names]
        if not parts:
            return {}
        total = torch.cat([part.flatten() for part in parts]).cpu()
        self._world.add_up(total)
        sums = total.to(self._world.device).split([part.numel() for part in parts])
        return {name: x.view_as(part).clone() for name, x, part in zip(names, sums, parts, strict=True)}

    def settle_buffers(self) -> None:
        """All ranks go on with the first one's, as under DistributedDataParallel."""
        super().settle_buffers()
        buffers = [self.shards[name].tensor for name in self.saved_buffers]
        if not buffers:
            return
        parts = [buffer.reshape(-1).view(torch.uint8) for buffer in buffers]
        values = torch.cat(parts).cpu() * (self._world.rank == 0)
        self._world.add_up(values)
        for part, first in zip(parts, values.split([len(part) for part in parts]), strict=True):
            part.copy_(first)

    def _call_block(self, number: int, call: Call) -> Any:
        if self._link is None:  # Backward is recomputing it, or another block is calling it.
            return call()
        results, needs_gradient = [], torch.is_grad_enabled()

        def inside(link: Tensor) -> Tensor:
            self._link = None
            with torch.set_grad_enabled(needs_gradient):
                results.append(call())
            if link.requires_grad:
                self._look_for_writes(self._units[number].names)
            return link

        with torch.set_grad_enabled(self._link.requires_grad):
            self._follow_the_others(until=number)
            self._link = self._units[number](self._link, inside)
        return results[0]

    def _follow_the_others(self, until: int) -> None:
        """Link the units that other ranks want first. The number after the last stands for the end."""
        while (number := self._world.least(until)) != until:
            self._link = self._units[number](self._link)

    def _on_gathered(self, names: Collection[str]) -> Callable[[], None]:
        """Returns what to do when backward has passed the unit."""
        for name in (name for name in names if name not in self._gathered):
            self._gathered[name] = getattr(*self._places[name][0])
            self._watch(name, self._gathered[name])

        def before_reduction() -> None:
            self._look_for_writes(names)
            for parameter in map(self._gathered.__getitem__, names):
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

        return before_reduction

    def _watch(self, name: str, parameter: Tensor) -> None:
        super()._watch(name, parameter)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _: self._used.add(name))

    def _look_for_writes(self, names: Collection[str]) -> None:
        """What the model writes into a gathered weight would be lost. Each rank looks at its own rows."""
        for name in names if self._may_write else ():
            self._refuse_replaced(name, self._gathered[name])
            gathered = self._gathered[name].detach()
            for (first, *_), own in self.shards[name].boxes(self.shards[name].tensor):
                self._note_writes(name, gathered[first : first + len(own)], own.to(gathered.dtype))

    def _note_writes(self, name: str, found: Tensor, expected: Tensor) -> None:
        """The host reads the notes when the step ends."""
        is_written = ((found != expected) & (expected == expected)).any()  # NaN equals nothing
        self._is_written[name] = is_written | self._is_written.get(name, False)

    def _local(self, name: str) -> Tensor:
        sharded: Any = self.parameters[name]
        return sharded.detach().to_local()


def _device_mesh(layout: ModelLayout, world: World) -> DeviceMesh:
    """The default group is gloo's on any device, so the axes get groups of their own."""
    mesh, kind = layout.target.mesh, world.device.type
    ranks = torch.arange(world.size).view(mesh.replica, mesh.fsdp)

    def group_of(rows: Tensor) -> Any:
        timeout, backend = timedelta(seconds=world.timeout_s), "nccl" if kind == "cuda" else "gloo"
        return dist.new_subgroups_by_enumeration(rows.tolist(), timeout, backend)[0]

    if mesh.replica == 1:
        return DeviceMesh.from_group(group_of(ranks), kind)
    groups = [group_of(ranks.T), group_of(ranks)]
    return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replica", "fsdp"))
