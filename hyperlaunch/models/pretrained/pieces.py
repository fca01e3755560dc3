"""A tensor of the model that the files hold in another way: joined with others, in parts, or transposed.

It is a list of pieces, each a part of one stored tensor. So a rank still reads only its own box, and an
export puts each piece back. Its name spells the pieces out, so a checkpoint can refer to it. No torch.

    qkv.weight[64:128:1, 0:32:1] dims 0, 1 at 0, 0
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hyperlaunch.nn.slices import Slices, overlap, slices

_PIECE = re.compile(r"(.+)\[(.+)\] dims (.+) at (.+)")


class Piece(NamedTuple):
    stored: str
    ranges: tuple[range, ...]  # for each dim of the stored tensor
    dims: tuple[int, ...]  # for each dim of the model's tensor, the stored one that it is
    offsets: tuple[int, ...]  # in the model's tensor

    @property
    def source(self) -> Slices:
        """Its index in the stored tensor."""
        return tuple(slice(each.start, each.stop, each.step) for each in self.ranges)

    @property
    def box(self) -> Slices:
        """Its index in the model's tensor."""
        return slices(self.offsets, [len(self.ranges[dim]) for dim in self.dims])

    def __str__(self) -> str:
        ranges = ", ".join(f"{each.start}:{each.stop}:{each.step}" for each in self.ranges)
        dims, offsets = (", ".join(map(str, numbers)) for numbers in (self.dims, self.offsets))
        return f"{self.stored}[{ranges}] dims {dims} at {offsets}"


Pieces = list[Piece]


def name_of(pieces: Pieces) -> str:
    return " + ".join(map(str, pieces))


def pieces_in(name: str) -> Pieces:
    """The reverse of `name_of`. A stored tensor's name has none."""
    pieces = []
    for found in filter(None, map(_PIECE.fullmatch, name.split(" + "))):
        ranges = (range(*map(int, each.split(":"))) for each in found[2].split(","))
        dims, offsets = (tuple(map(int, found[group].split(","))) for group in (3, 4))
        pieces.append(Piece(found[1], tuple(ranges), dims, offsets))
    return pieces


def all_of(stored: str, shape: Sequence[int]) -> Pieces:
    return [Piece(stored, tuple(map(range, shape)), tuple(range(len(shape))), (0,) * len(shape))]


def shape_of(pieces: Pieces) -> tuple[int, ...]:
    return tuple(max(each.stop for each in dim) for dim in zip(*(x.box for x in pieces), strict=True))


def within(pieces: Pieces, box: Slices) -> Pieces:
    """The pieces of a box of the tensor."""
    found = []
    for piece in pieces:
        if shared := overlap(piece.box, box):
            in_piece, in_box = shared
            ranges = (each[in_piece[piece.dims.index(dim)]] for dim, each in enumerate(piece.ranges))
            found.append(piece._replace(ranges=tuple(ranges), offsets=tuple(each.start for each in in_box)))
    return found


def joined(parts: Sequence[Pieces], dim: int) -> Pieces:
    """As `torch.cat`."""
    pieces, start = [], 0
    for part in parts:
        pieces += [x._replace(offsets=_with(x.offsets, dim, x.offsets[dim] + start)) for x in part]
        start += shape_of(part)[dim]
    return pieces


def split(pieces: Pieces, sizes: Sequence[int], dim: int) -> list[Pieces]:
    """As `torch.split`."""
    shape = shape_of(pieces)
    starts = [_with((0,) * len(shape), dim, sum(sizes[:index])) for index in range(len(sizes))]
    return [within(pieces, slices(at, _with(shape, dim, n))) for at, n in zip(starts, sizes, strict=True)]


def transposed(pieces: Pieces, one: int, other: int) -> Pieces:
    def swapped(values: tuple[int, ...]) -> tuple[int, ...]:
        return _with(_with(values, one, values[other]), other, values[one])

    return [piece._replace(dims=swapped(piece.dims), offsets=swapped(piece.offsets)) for piece in pieces]


def evens_then_odds(piece: Piece, dim: int) -> Pieces:
    own = piece.dims[dim]
    halves = (_with(piece.ranges, own, piece.ranges[own][first::2]) for first in (0, 1))
    return joined([[piece._replace(ranges=ranges)] for ranges in halves], dim)


def _with(values: tuple, index: int, value: object) -> tuple:
    changed = list(values)
    changed[index] = value
    return tuple(changed)
