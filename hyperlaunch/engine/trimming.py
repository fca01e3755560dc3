"""Run a step on its real tokens: as few micro-batches as hold them, on programs of fitting shapes.

    as read, on 2 ranks         as run
    #######.   ##......         rank 0:  #######.   ##..
    ........   ###.....         rank 1:  ######..   #...      and no third or fourth micro-batch
    #.......   ........
    ######..   ........

Rows are sorted by length and dealt to the ranks. Each keeps its place in the global batch, and with that its
random numbers. Every rank decides alike, from the lengths of all rows, which the data knows without reading.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from hyperlaunch.config.schema.layout import BatchShape, Mesh

_ALIGNMENT = 64  # tokens, for the tiles of kernels
_LENGTHS_IN_AN_OCTAVE = 4  # so that other data finds the same programs in the cache
_MOST_PROGRAMS = 5


class Longest(NamedTuple):
    """The most real tokens in any row of a run's data."""

    training: int
    evaluation: int


class Shape(NamedTuple):
    """That of a micro-batch."""

    num_rows: int
    length: int

    @property
    def num_tokens(self) -> int:
        return self.num_rows * self.length


class Part(NamedTuple):
    """Micro-batches that each rank runs on one program."""

    shape: Shape
    num_micro_batches: int

    @property
    def num_rows(self) -> int:
        return self.shape.num_rows * self.num_micro_batches


class Arrangement(NamedTuple):
    """How a rank runs its rows of a step."""

    parts: tuple[Part, ...]
    places: Sequence[int | None]  # of each row in the global batch, or None for mere padding
    lengths: Sequence[int]  # the real tokens of each row of the global batch


TypicalSteps = Sequence[tuple[float, Sequence[int]]]
"""Each with the share of all steps that it stands for, and the lengths of its rows."""


def rounded_length(length: int, batch: BatchShape, mesh: Mesh) -> int:
    """The shortest length of a program that holds so many tokens."""
    stride = 2 ** (max(length, 1).bit_length() - 1) // _LENGTHS_IN_AN_OCTAVE
    unit = math.lcm(max(stride, _ALIGNMENT), _ALIGNMENT // 2 * mesh.cp * mesh.tp)
    return min(max(math.ceil(length / unit), 1) * unit, batch.seq_len)


@dataclass(frozen=True)
class Trimmer:
    """What an engine can run. Costs are counted in tokens."""

    batch: BatchShape
    mesh: Mesh
    rank: int
    first: Shape  # It holds every row.
    others: Mapping[Shape, int] = field(default_factory=dict)  # each with the first step that uses it
    counts: range = range(1, 2**31)  # the numbers of micro-batches that the schedule takes
    overhead: int = 0  # of each micro-batch, and of each part
    most_in_a_later_part: float = 0  # tokens of a micro-batch, which shares memory with earlier gradients
    keeps_micro_batches: bool = False  # their rows stay together, and ranks get those of like lengths

    def arrange(self, lengths: Sequence[int], step: int) -> Arrangement:
        """`lengths` has the real tokens of each row of the global batch."""
        size = self.batch.micro_batch_size if self.keeps_micro_batches else 1
        if self.batch.varies:
            num_empty = max(self.batch.global_batch_size - len(lengths), -len(lengths) % size)
            lengths = [*lengths, *[0] * num_empty]
        groups = [range(first, first + size) for first in range(0, len(lengths), size)]
        groups.sort(key=lambda group: -max(lengths[group.start : group.stop]))
        num_ranks = self.mesh.num_data_ranks
        longest = [max(lengths[x.start : x.stop]) for x in groups[::num_ranks] for _ in x]
        shapes = [self.first, *(shape for shape, start in self.others.items() if start <= step)]
        _, parts = self._cheapest(longest, shapes)
        is_whole = parts == (Part(self.first, self.batch.num_micro_batches(self.mesh)),)
        is_uneven = self.keeps_micro_batches and not self.batch.packed and min(lengths) < max(lengths)
        if is_whole and not is_uneven:
            own = list(self.batch.rows(self.mesh, self.rank))  # The data has evened out attention's work.
        else:
            index = self.mesh.index(self.rank, self.mesh.batch_axes)
            own = [place for group in groups[index::num_ranks] for place in group]
        num_rows = sum(part.num_rows for part in parts)
        places = [place if lengths[place] else None for place in own[:num_rows]]
        return Arrangement(parts, places + [None] * (num_rows - len(places)), lengths)

    def worthwhile(
        self, steps: TypicalSteps, price: float, num_steps: int, any_rows: bool
    ) -> dict[Shape, int]:
        """Further shapes, each with the step by which doing without it has cost its `price`.

        That step does not depend on `num_steps`, so a run that is extended computes what one long run would.
        """
        typical: dict[tuple[int, ...], float] = defaultdict(float)
        for share, lengths in steps:
            longest = sorted(lengths, reverse=True)[:: self.mesh.num_data_ranks]
            typical[tuple(rounded_length(x, self.batch, self.mesh) for x in longest if x)] += share

        def cost(shapes: Sequence[Shape]) -> float:
            return sum(share * self._cheapest(x, [self.first, *shapes])[0] for x, share in typical.items())

        chosen: dict[Shape, int] = {}
        now, least = cost([]), sum(share * sum(x) for x, share in typical.items())
        candidates = list(self._shapes(sorted({length for x in typical for length in x}), any_rows))
        while candidates and (now - least) * num_steps >= price and len(chosen) + 1 < _MOST_PROGRAMS:
            then, shape = min((cost([*chosen, shape]), shape) for shape in candidates)
            if then >= now or (start := math.ceil(price / (now - then))) > num_steps:
                break
            chosen[shape], now = max([start, *chosen.values()]), then
        return chosen

    def batch_of(self, shape: Shape, training: bool = True) -> BatchShape:
        """What the program of this shape is built for."""
        batch = self.batch
        if shape == (batch.micro_batch_size, batch.seq_len):
            return batch
        size = batch.global_batch_size
        if training and batch.num_micro_batches(self.mesh) == 1:
            size = shape.num_rows * self.mesh.num_data_ranks  # Sums over micro-batches would take memory.
        return replace(
            batch,
            global_batch_size=size,
            micro_batch_size=shape.num_rows,
            seq_len=shape.length,
            cut_from=batch,
        )

    def _shapes(self, lengths: Sequence[int], any_rows: bool) -> Iterator[Shape]:
        """None has more tokens than the micro-batch that `plan` has counted."""
        batch, share = self.batch, self.batch.global_batch_size // self.mesh.num_data_ranks
        for length in lengths:
            most = batch.micro_batch_size * batch.seq_len // length
            sizes = range(1, min(most, share) + 1) if any_rows and not batch.varies else ()
            fitting = [x for x in sizes if share % x == 0 and share // x in self.counts]
            some = {x for x in fitting if x == fitting[-1] or x.bit_count() == 1}
            yield from (Shape(num_rows, length) for num_rows in sorted(some | {batch.micro_batch_size}))

    def _cheapest(self, longest: Sequence[int], shapes: Sequence[Shape]) -> tuple[float, tuple[Part, ...]]:
        """`longest` has in falling order the length of the longest first row of any rank, second row, ..."""
        num_real = max(sum(length > 0 for length in longest), 1)
        # A part is worth ending where a shorter program can take over, and at the last row.
        ends = {sum(length > shape.length for length in longest) for shape in shapes} | {num_real}

        @cache
        def from_row(row: int) -> tuple[float, tuple[Part, ...]]:
            if row >= num_real:
                return 0, ()
            options: list[tuple[float, tuple[Part, ...]]] = [(math.inf, ())]
            for shape in shapes:
                has_room = not row or (shape != self.first and shape.num_tokens <= self.most_in_a_later_part)
                if not has_room or shape.length < max(longest[row : row + 1], default=0):
                    continue
                usual = self.batch_of(shape).num_micro_batches(self.mesh)
                most = self.counts[-1] if self.batch.varies else usual
                for end in sorted(end for end in ends if end > row):
                    needed = math.ceil((end - row) / shape.num_rows)
                    count = max(needed + -needed % self.counts.step, self.counts.start)
                    part = Part(shape, min(count, most))
                    rest, later = from_row(row + part.num_rows)
                    own = part.num_micro_batches * (shape.num_tokens + self.overhead) + self.overhead
                    options.append((own + rest, (part, *later)))
            return min(options, key=lambda option: option[0])

        return from_row(0)
