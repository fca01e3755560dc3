"""Random bits without generator state.

An element's bits are a hash of the seed, the step, the op and the element's place in the global batch. So
every layout, every recomputation and every resumed run draws the same numbers.

This is a counter-based generator (Salmon et al., 2011, doi:10.1145/2063384.2063405).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


@dataclass(frozen=True)
class RandomBits:
    """Those of one op, for the `num_rows` sequences of the global batch that begin at `first_row`."""

    key: Tensor  # stands for the seed, the step and the op
    first_row: Tensor
    num_rows: int
    batch_dim: int | None = 0  # None where the whole batch shares what is drawn

    def __call__(self, shape: Sequence[int]) -> Tensor:
        """32 bits for each element, in int64."""
        places = self._places(tuple(shape))
        return _mix(_mix((places & _LOW_BITS) ^ self.key) ^ (places >> 32) ^ (self.key >> 7))

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """In fp32, and never 0 or 1."""
        return ((self(shape) >> 9).float() + 0.5) * 2.0**-23

    def _places(self, shape: tuple[int, ...]) -> Tensor:
        count, dim, device = math.prod(shape), self.batch_dim, self.key.device
        if dim:  # each row's elements are numbered in one run, wherever the batch stands
            of_a_row = (*shape[:dim], shape[dim] // self.num_rows, *shape[dim + 1 :])
            places = torch.arange(count, device=device).reshape(self.num_rows, *of_a_row)
            places = places.movedim(0, dim).reshape(shape)
        elif len(shape) > 1:  # as a sum, which attention with dropout can evaluate for each score alone
            lines = torch.arange(math.prod(shape[:-1]), device=device).reshape(*shape[:-1], 1)
            places = lines * shape[-1] + torch.arange(shape[-1], device=device)
        else:
            places = torch.arange(count, device=device).reshape(shape)
        return places if dim is None else places + self.first_row * -(-count // self.num_rows)


def _mix(bits: Tensor) -> Tensor:
    """Scramble 32 bits. The multipliers are below 2**31, so no product leaves int64."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & _LOW_BITS
    return bits ^ (bits >> 15)
