"""Pairs of answers in a sequence. The prompt stands once, and each answer goes on from it.

    tokens      p0 p1 | p2 c0 c1 | p2 r0
    labels       -  - | c0 c1 c2 | r0 r1
    positions    0  1 |  2  3  4 |  2  3
    branches     0  0 |  1  1  1 |  2  2

The prompt's last token stands in both branches, so that each place has one label.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hyperlaunch.config.schema.layout import max_pairs
from hyperlaunch.data.corpus.packing import Packing, Piece
from hyperlaunch.data.corpus.prepare import Corpus
from hyperlaunch.data.samples import IGNORED, Arrays, PackedRows, Samples


def pair_pieces(
    corpus: Corpus, documents: Iterator[tuple[int, ...]], seq_len: int, facts: dict[str, Any]
) -> Iterator[Piece]:
    """For each pair that fits, the index of its first document and the places that it takes."""
    tokens = corpus.open("tokens")
    for (index, *chosen), (_, *rejected) in zip(documents, documents, strict=True):
        facts["num_documents"] += 1
        facts["num_tokens"] += chosen[1] + rejected[1]
        if not chosen[2] or not rejected[2]:
            facts["losses"].setdefault("empty", [0, index])[0] += 1
            continue
        size = chosen[3] + rejected[3] - _num_shared(tokens, chosen, rejected)
        facts["longest"] = max(facts["longest"], size)
        if size > seq_len:
            facts["losses"].setdefault("long", [0, index])[0] += 1
        else:
            yield index, size


def _num_shared(tokens: np.ndarray, chosen: Any, rejected: Any) -> int:
    """The places ahead of the branches. A document is its start, length, and first and last label."""
    count = min(chosen[2], rejected[2]) - 1
    differing = np.flatnonzero(tokens[chosen[0] :][:count] != tokens[rejected[0] :][:count])
    return int(differing[0]) if len(differing) else count


class PairRows(PackedRows):
    def __init__(self, corpus: Corpus, packing: Packing) -> None:
        super().__init__(corpus, packing)
        self._documents = corpus.open("documents")

    def fill(self, index: int, tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> None:
        at = 0
        for _, start, places in self.stretches(index):
            here, inputs = slice(at, at + len(places)), start + places
            tokens[here], labels[here], positions[here] = (
                self._tokens[inputs],
                self._tokens[inputs + 1],
                places,
            )
            labels[here][self._ignored[inputs + 1]] = IGNORED
            at += len(places)
        positions[at:] -= at

    def places(self, index: int) -> np.ndarray:
        return np.concatenate([start + places for _, start, places in self.stretches(index)])

    def stretches(self, index: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """In order: each branch, where its document starts in the corpus, and its positions."""
        for first, _ in self._pieces[self._rows[index] : self._rows[index + 1]]:
            chosen, rejected = self._documents[first : first + 2].tolist()
            shared = _num_shared(self._tokens, chosen, rejected)
            yield 0, chosen[0], np.arange(shared)
            yield 1, chosen[0], np.arange(shared, chosen[3])
            yield 2, rejected[0], np.arange(shared, rejected[3])


class PairSamples(Samples):
    """`reference` has the starting model's log-probability of each answer, as [rows, pairs, 2]."""

    reference: np.ndarray | None = None

    def arrays(self, indices: Sequence[int], stop: int | None = None) -> Arrays:
        return self.arrays_of(self.row_numbers(indices, stop))

    def arrays_of(self, numbers: list[int | None]) -> Arrays:
        arrays = self._arrays_of(numbers)
        stretches: list[Any] = [[] if x is None else self._stretches(x) for x in numbers]
        arrays |= describe_pairs(arrays["labels"], [[len(x[2]) for x in row] for row in stretches])
        if self.reference is not None:
            found = np.nan_to_num(self.reference[[number or 0 for number in numbers]])
            arrays["reference"] = found * arrays["pairs"][..., None]
        return arrays

    def _stretches(self, number: int) -> list[tuple[int, int, np.ndarray]]:
        part, index = self._part_of(number)
        assert isinstance(part, PairRows)
        return list(part.stretches(index))


def describe_pairs(labels: np.ndarray, sizes: list[list[int]]) -> Arrays:
    """`sizes` has for each row those of a prompt and of its two branches, pair after pair.

    `ends` is where each answer stops. In the places that have no pair, that is the end of the sequence.
    """
    (num_rows, length), most = labels.shape, max_pairs(labels.shape[1])
    branches, ends = np.zeros_like(labels), np.full((num_rows, most, 2), length)
    pairs = np.zeros((num_rows, most), bool)
    for row, own in enumerate(sizes):
        count = len(own) // 3
        branches[row, : sum(own)] = np.tile([0, 1, 2], count).repeat(own)
        ends[row, :count], pairs[row, :count] = np.cumsum(own).reshape(-1, 3)[:, 1:], True
    num_chosen = ((branches == 1) & (labels >= 0)).sum(1)
    return {"branches": branches, "ends": ends, "pairs": pairs, "num_chosen_tokens": num_chosen}
