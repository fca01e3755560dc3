"""Pairs of answers in a sequence. A pair is a tree (`corpus/trees.py`) of two samples, the chosen one first.

tokens      p0 p1 p2 c0 c1 | p2 r0
labels       -  - c0 c1 c2 | r0 r1
positions    0  1  2  3  4 |  2  3
ends                       5       7
"""

from collections.abc import Sequence

import numpy as np

from hyperlaunch.config.schema.layout import max_pairs
from hyperlaunch.data.samples import Arrays, Samples


class PairSamples(Samples):
    """`reference` has the starting model's log-probability of each answer, as [rows, pairs, 2]."""

    reference: np.ndarray | None = None

    def arrays(self, indices: Sequence[int], stop: int | None = None) -> Arrays:
        return self.arrays_of(self.row_numbers(indices, stop))

    def arrays_of(self, numbers: list[int | None]) -> Arrays:
        arrays = self._arrays_of(numbers)
        arrays |= describe_pairs(arrays["labels"], [[] if x is None else self._sizes_in(x) for x in numbers])
        if self.reference is not None:
            found = np.nan_to_num(self.reference[[number or 0 for number in numbers]])
            arrays["reference"] = found * arrays["pairs"][..., None]
        return arrays

    def _sizes_in(self, number: int) -> list[int]:
        part, index = self._part_of(number)
        return part.sizes(index).tolist()


def describe_pairs(labels: np.ndarray, sizes: list[list[int]]) -> Arrays:
    """`sizes` has for each row the places of a chosen and of a rejected answer, pair after pair.

    `ends` is where each answer stops. In the places that have no pair, that is the end of the sequence.
    """
    (num_rows, length), most = labels.shape, max_pairs(labels.shape[1])
    ends, pairs = np.full((num_rows, most, 2), length), np.zeros((num_rows, most), bool)
    is_chosen = np.zeros(labels.shape, bool)
    for row, own in enumerate(sizes):
        count = len(own) // 2
        ends[row, :count], pairs[row, :count] = np.cumsum(own).reshape(-1, 2), True
        is_chosen[row, : sum(own)] = np.tile([True, False], count).repeat(own)
    return {"ends": ends, "pairs": pairs, "num_chosen_tokens": (is_chosen & (labels >= 0)).sum(1)}
