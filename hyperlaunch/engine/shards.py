"""The part of each parameter and buffer that a rank holds."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.distributed.host_link import pinned_zeros
from hyperlaunch.graph.ir.step import ModelLayout, StateSpec
from hyperlaunch.nn.quantized import ELEMENTS_AT_ONCE, Packing, quantize, rows_in_a_block_run, table_of
from hyperlaunch.nn.slices import Slices
from hyperlaunch.run_folder.checkpoint.read import Reader
from hyperlaunch.run_folder.checkpoint.snapshot import TensorSlice

# fill(name, offsets, out) writes into `out` the box of the named tensor that starts at `offsets`.
WeightSource = Callable[[str, tuple[int, ...], Tensor], None]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Piece:
    """A box of a whole tensor that starts at `offsets`, and its `index` in a rank's shard."""

    offsets: tuple[int, ...]
    index: Slices


@dataclass(frozen=True)
class LocalShard:
    """Boxes of a tensor of `shape`. `tensor` holds them, padded with zeros.

    There is one box, unless the shard is all padding or has a part of each section of a fused weight.
    """

    name: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    tensor: Tensor
    trainable: bool
    persistent: bool
    owner: bool  # of all the ranks that hold these boxes, exactly one is
    packing: Packing | None = None  # `tensor` is then quantized, and its boxes are copies
    device: torch.device = _CPU  # that of the step, even if `tensor` lies on the host

    def boxes(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """The offsets of each box, and a view of it in `tensor`, which is shaped like this shard's."""
        if self.packing:
            tensor = self.packing.expand_in_parts(
                tensor, table_of(self.packing.kind, torch.empty(0)), torch.float32
            )
        return [(piece.offsets, tensor.detach()[piece.index]) for piece in self.pieces]

    @property
    def is_saved(self) -> bool:
        """Whether this rank writes the shard. One that is all padding is left out."""
        return self.persistent and self.owner and bool(self.pieces)

    def slices(
        self, tensor: Tensor, must_be_finite: bool = False, is_copy: bool = False
    ) -> list[TensorSlice]:
        """For a checkpoint. `tensor` is shaped like this shard's."""
        return [TensorSlice(self.shape, at, x, must_be_finite, is_copy) for at, x in self.boxes(tensor)]

    def load(self, saved: Reader, key: str, tensor: Tensor) -> None:
        """Read state that is shaped like this shard. What the checkpoint lacks of it stays as it is."""
        for offsets, box in self.boxes(tensor) if key in saved else []:
            if saved.shapes[self.name] != self.shape:  # It has grown by rows for added tokens.
                box = box[: max(saved.shapes[self.name][0] - offsets[0], 0)]
            saved.fill(key, offsets, box)

    def fill(self, fill: WeightSource, name: str, tensor: Tensor) -> None:
        if self.packing:
            return self._fill_quantized(self.packing, partial(fill, name), tensor)
        for offsets, box in self.boxes(tensor):
            if box.numel():
                fill(name, offsets, box)

    def _fill_quantized(self, packing: Packing, fill: Callable[..., None], words: Tensor) -> None:
        """Each box is read with the rows and columns that its blocks reach into."""
        leading, (num_rows, num_columns) = words.shape[:-1], self.shape[-2:]
        codes = torch.zeros((*leading, packing.num_columns), dtype=torch.uint8, device=self.device)
        scales = torch.zeros((*leading, packing.num_scales), device=self.device)
        unit = rows_in_a_block_run(num_columns)
        layout = unit * max(ELEMENTS_AT_ONCE[self.device.type] // (unit * num_columns), 1)
        for piece in self.pieces:
            (*_, top, left), (*outer, height, width) = piece.offsets, codes[piece.index].shape
            first, last = top - top % unit, min(top + height + -(top + height) % unit, num_rows)
            values = torch.empty(*outer, last - first, num_columns)
            fill((*piece.offsets[:-2], first, 0), values)
            start = piece.index[-1].start // packing.run
            own_scales = scales[piece.index[:-1]][..., start : start + max(width // packing.run, 1)]
            for expert in itertools.product(*map(range, outer)):
                for row, rows in zip(range(first, last, layout), values[expert].split(layout), strict=True):
                    found = quantize(rows.to(self.device), packing.kind)
                    low, high = max(row, top), min(row + len(rows), top + height)
                    box = [x[low - row : high - row, left : left + width] for x in found]
                    codes[piece.index][expert][low - top : high - top] = box[0]
                    own_scales[expert][low - top : high - top] = box[1][:, :: packing.run]
        packing.pack(codes, scales, words)


def allocate(
    layout: ModelLayout, rank: int, fill: WeightSource, memory: Mapping[str, Tensor] | None = None
) -> dict[str, LocalShard]:
    """`memory` has the tensors of those shards that are allocated already."""
    mesh, shards = layout.target.mesh, {}
    stage = mesh.index(rank, ["pp"])
    neighbours = {name: names for names in layout.joined for name in names}
    memory = dict(memory or {})
    for name, spec in layout.state.items():
        if stage not in spec.stages and spec.is_parameter:
            continue
        owner = stage == spec.stages[0] and not mesh.index(rank, mesh.replicated_axes(spec.split_axes))
        if name not in memory:
            memory |= _zeros(layout, neighbours.get(name, (name,)))
        tensor, device = memory[name], layout.target.device
        roles = spec.trainable, spec.persistent, owner
        shard = LocalShard(
            name, spec.shape, pieces_of(spec, mesh, rank), tensor, *roles, spec.packing(mesh), device
        )
        shard.fill(fill, name, tensor)
        tensor.requires_grad_(spec.trainable)
        shards[name] = shard
    return shards


def _zeros(layout: ModelLayout, names: tuple[str, ...]) -> dict[str, Tensor]:
    """Several shards lie end to end, so that they can also be read as one tensor."""
    spec, device = layout.state[names[0]], layout.target.device
    shape, dtype = spec.stored(layout.target.mesh)
    shape = (sum(layout.rows_of(names)), *shape[1:]) if names[1:] else shape
    if spec.on_host:
        whole = torch.zeros(shape, dtype=dtype, device=_CPU)
    elif layout.target.config.offload.weights and spec.is_parameter:
        whole = pinned_zeros(shape, dtype, device)
    else:
        whole = torch.zeros(shape, dtype=dtype, device=device)
    parts = whole.split(layout.rows_of(names)) if names[1:] else [whole]
    return {name: part.detach() for name, part in zip(names, parts, strict=True)}


def pieces_of(spec: StateSpec, mesh: Mesh, rank: int) -> tuple[Piece, ...]:
    held, padded = [[range(size)] for size in spec.shape], list(spec.shape)  # for each dim, its stretches
    for split in spec.splits:
        dim, count, index, start, parts = split.dim, split.count(mesh), split.part_of(mesh, rank), 0, []
        for section in split.sections or [padded[dim]]:
            size = -(-section // count)
            parts += _between(held[dim], start + index * size, start + (index + 1) * size)
            start += section
        held[dim], padded[dim] = parts, -(-padded[dim] // count)
    by_dim = []
    for stretches in held:
        stops = itertools.accumulate(map(len, stretches))
        by_dim.append(
            [(x.start, slice(stop - len(x), stop)) for x, stop in zip(stretches, stops, strict=True)]
        )
    boxes = itertools.product(*by_dim)
    return tuple(Piece(tuple(start for start, _ in box), tuple(index for _, index in box)) for box in boxes)


def _between(stretches: list[range], start: int, stop: int) -> list[range]:
    """What lies from `start` to `stop` when the stretches are laid end to end. An empty dim stays one."""
    parts = []
    for stretch in stretches:
        parts.append(stretch[max(start, 0) : max(stop, 0)])
        start, stop = start - len(stretch), stop - len(stretch)
    return [part for part, stretch in zip(parts, stretches, strict=True) if part or not stretch]
