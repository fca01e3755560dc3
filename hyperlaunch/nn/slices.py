"""A box is the part of a tensor that starts at `offsets` and has `sizes`: a shard, a tile or a chunk."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Slices = tuple[slice, ...]


def slices(offsets: Sequence[int], sizes: Sequence[int]) -> Slices:
    """The index of a box in its whole tensor."""
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def overlap(one: Slices, other: Slices) -> tuple[Slices, Slices] | None:
    """The index, in each of two boxes, of the elements that they share. None if they share none."""
    shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)]
    if any(low >= high for low, high in shared):
        return None

    def within(box: Slices) -> Slices:
        return tuple(slice(a - at.start, b - at.start) for (a, b), at in zip(shared, box, strict=True))

    return within(one), within(other)


def copy_slice(whole: "Tensor", offsets: Sequence[int], out: "Tensor") -> None:
    """Write into `out` the box of `whole` that starts at `offsets` and has the shape of `out`."""
    out.detach().copy_(whole.detach()[slices(offsets, out.shape)])
