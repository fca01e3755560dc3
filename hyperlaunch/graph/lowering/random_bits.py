"""Random bits without generator state.

An element's bits are a hash of the seed, the step, the op and the element's place in the global batch. So
every layout, every recomputation and every resumed run draws the same numbers.

This is a counter-based generator (Salmon et al., 2011, doi:10.1145/2063384.2063405).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


@dataclass(frozen=True)
class RandomBits:
    """Those of one op, for some sequences of the global batch."""

    key: Tensor  # stands for the seed, the step and the op
    rows: Tensor  # [rows]: their places in the global batch
    batch_dim: int | None = 0  # None where the whole batch shares what is drawn
    uncut_shape: Sequence[int] | None = None  # what would be drawn if the rows had all their padding

    def __call__(self, shape: Sequence[int]) -> Tensor:
        """32 bits for each element, in int64."""
        places = self._places(tuple(shape))
        return _mix(_mix((places & _LOW_BITS) ^ self.key) ^ (places >> 32) ^ (self.key >> 7))

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """In fp32, and never 0 or 1."""
        return ((self(shape) >> 9).float() + 0.5) * 2.0**-23

    def _places(self, shape: tuple[int, ...]) -> Tensor:
        """A row's elements are numbered in one run, wherever the batch stands.

        It is a sum over the dims, which attention with dropout can evaluate for each score alone.
        """
        if not shape:
            return replace(self, uncut_shape=None)._places((1,)).reshape(())
        dim, num_rows, device = self.batch_dim, len(self.rows), self.key.device
        of_a_row = list(self.uncut_shape or shape)
        if dim is not None:
            of_a_row[dim] = math.ceil(of_a_row[dim] / num_rows)
        terms = []
        for index, size in enumerate(shape):
            count = math.ceil(size / num_rows) if index == dim else size
            along = torch.arange(count, device=device) * math.prod(of_a_row[index + 1 :])
            if index == dim:
                along = (self.rows[:, None] * math.prod(of_a_row) + along).flatten().narrow(0, 0, size)
            terms.append(along.reshape([size if each == index else 1 for each in range(len(shape))]))
        return sum(terms[1:], terms[0])


def _mix(bits: Tensor) -> Tensor:
    """Scramble 32 bits. The multipliers are below 2**31, so no product leaves int64."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & _LOW_BITS
    return bits ^ (bits >> 15)
