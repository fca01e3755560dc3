"""How a value of the plain model is spread over the ranks of one axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from hyperlaunch.graph.ir import ops


@dataclass(frozen=True)
class Shard:
    """The size of `dim` is outer x length x inner, and a rank holds `local` entries of the middle factor."""

    dim: int
    length: int
    local: int
    outer: int = 1
    sections: tuple[int, ...] = ()  # in place of `outer` equal ones: the sizes of parts that are each sharded

    @classmethod
    def in_sections(cls, dim: int, num_ranks: int, sections: Sequence[int]) -> "Shard":
        if len(set(sections)) > 1:
            return cls(dim, num_ranks, 1, sections=tuple(sections))
        return cls(dim, num_ranks, 1, outer=len(sections) or 1)

    def local_shape(self, shape: Sequence[int]) -> list[int]:
        return [size // self.length * self.local if d == self.dim else size for d, size in enumerate(shape)]

    def factored(self, shape: Sequence[int]) -> list[int]:
        """`shape`, whole or local, with the three factors of `dim` apart. The middle one is left open."""
        inner = shape[self.dim] // self.outer
        return [*shape[: self.dim], self.outer, -1, inner // self.length, *shape[self.dim + 1 :]]

    def reshaped(self, before: Sequence[int], after: Sequence[int]) -> "Shard | None":
        """The same elements under another shape, unless that would cut through the sharded factor."""
        ahead = math.prod(before[: self.dim]) * self.outer
        for dim, size in enumerate(after):
            outer, rest = divmod(ahead, math.prod(after[:dim]))
            if self.sections:
                if (outer, rest, size) == (1, 0, before[self.dim]):
                    return replace(self, dim=dim)
            elif outer and not rest and size % (outer * self.length) == 0:
                return replace(self, dim=dim, outer=outer)
        return None


@dataclass(eq=False)
class Placed:
    """A rank's part of a value: a shard, or with `shard=None` a term of a sum. A plain tensor is whole."""

    local: Tensor
    shape: tuple[int, ...]
    shard: Shard | None
    whole: Tensor | None = field(default=None, repr=False)  # kept once something has needed it


class NoRule(Exception):
    """The op cannot run on its operands as they are spread."""


def gather(x: Tensor, dim: int, axis: str, size: int) -> Tensor:
    """Every rank's `x`, joined on `dim`. Collectives work on dim 0."""
    return ops.all_gather(x.unsqueeze(0), axis, size).movedim(0, dim).flatten(dim, dim + 1)
