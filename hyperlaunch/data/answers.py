"""Sampled answers in sequences. A group is a tree (`corpus/trees.py`), with a branch for each answer.

    tokens       p0 p1 p2 a0 a1 | p2 b0
    labels        -  - a0 a1 a2 | b0 b1
    positions     0  1  2  3  4 |  2  3
    advantages    0  0  A  A  A |  B  B

Only a group that is longer than a sequence is divided, and each part repeats the prompt. Where the answers
lie depends on no layout.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyperlaunch.config.schema.layout import max_documents
from hyperlaunch.data.corpus.best_fit import fit
from hyperlaunch.data.corpus.trees import subtree_ends
from hyperlaunch.data.pictures.gallery import NO_PICTURE, PICTURES
from hyperlaunch.data.samples import IGNORED, SUBTREE_ENDS, Arrays

# What a batch may hold for each label, as [rows, seq_len].
ADVANTAGES = "answers.advantages"  # times the weight
WEIGHTS = "answers.weights"  # what the token counts for in a mean over the batch's labels
SAMPLED = "answers.sampled"  # its log-probability by the sampler
OLD = "answers.old"  # by the model, before the step's first update
REFERENCE = "answers.reference"  # by the starting model
PLACES_IN_ROW = "answers.places"  # 0, 1, 2, ... They outlast cutting a row, and taking it apart.
OF_ANSWERS = (ADVANTAGES, WEIGHTS, SAMPLED, OLD, REFERENCE, PLACES_IN_ROW)


class Extent(NamedTuple):
    """All that decides where an answer lies."""

    group: int
    size: int  # the places that it takes alone, with its prompt
    num_shared: int  # those that it can take from another answer of its group
    picture: int = NO_PICTURE  # the highest number among its prompt's


class Piece(NamedTuple):
    """The positions of an answer from `first` up to `stop`."""

    answer: int
    first: int
    stop: int


@dataclass(frozen=True)
class Answer:
    """One to train on."""

    group: int
    prompt_ids: Sequence[int]
    ids: Sequence[int]
    logprobs: Sequence[float | None]  # None for a token that the model has not chosen. The last is its own.
    pictures: np.ndarray | None = None  # for each token of the prompt, as in `PICTURES`
    advantage: float = 0.0
    weight: float = 0.0

    @property
    def extent(self) -> Extent:
        """A place has one label, so each answer brings the prompt's last token. No picture is divided."""
        context = len(self.prompt_ids) - 1
        if self.pictures is None:
            return Extent(self.group, context + len(self.ids), context)
        num_shared = context if self.pictures[-1] == NO_PICTURE else 0
        return Extent(self.group, context + len(self.ids), num_shared, int(self.pictures.max()))

    def alone(self) -> Arrays:
        """Its places, as if it shared none."""
        before, size = len(self.prompt_ids) - 1, self.extent.size
        tokens = np.array([*self.prompt_ids, *self.ids])
        sampled = np.array([*[None] * before, *self.logprobs], np.float32)  # NaN for None
        is_counted = ~np.isnan(sampled)
        arrays = {
            "tokens": tokens[:-1],
            "labels": np.where(is_counted, tokens[1:], IGNORED),
            "positions": np.arange(size),
            SAMPLED: np.where(is_counted, sampled, 0),
            WEIGHTS: is_counted * self.weight,
            ADVANTAGES: is_counted * (self.weight * self.advantage),
        }
        if self.pictures is not None:
            arrays[PICTURES] = np.pad(self.pictures, (0, len(self.ids) - 1), constant_values=NO_PICTURE)
        return arrays


@dataclass(frozen=True)
class Packer:
    seq_len: int
    packed: bool = True  # Otherwise each answer has a row.
    has_trees: bool = True
    counts_branches: bool = False  # as documents, since a recurrent layer keeps a state for each

    def rows(self, extents: Sequence[Extent]) -> list[list[Piece]]:
        # A row tells pictures apart by their numbers, so a picture's second tree lies apart from its first.
        by_repeat: dict[int, list[tuple[list[Piece], int]]] = defaultdict(list)
        num_uses: Counter[int] = Counter()
        for tree in sorted(self._trees(extents), key=num_places, reverse=True):
            picture = extents[tree[0].answer].picture
            by_repeat[num_uses[picture]].append((tree, num_places(tree)))
            if picture != NO_PICTURE:
                num_uses[picture] += 1
        most = max(max_documents(self.seq_len) - 1, 1) if self.packed else 1  # The padding is one too.
        rows = []
        for trees in by_repeat.values():
            counts = [len(tree) for tree, _ in trees] if self.counts_branches else None
            rows += fit(trees, self.seq_len, most, counts)
        return [[piece for tree in row for piece in tree] for row in rows]

    def _trees(self, extents: Sequence[Extent]) -> Iterator[list[Piece]]:
        sharing: dict[int, list[int]] = defaultdict(list)
        for number, (group, size, num_shared, _) in enumerate(extents):
            if self.has_trees and num_shared:
                sharing[group].append(number)
            else:
                yield [Piece(number, 0, size)]
        for numbers in sharing.values():
            trunk = extents[numbers[0]].num_shared
            pieces = sorted((Piece(x, trunk, extents[x].size) for x in numbers), key=lambda x: -x.stop)
            branches = [(piece, piece.stop - trunk) for piece in pieces]
            for first, *others in fit(branches, self.seq_len - trunk, len(branches)):
                yield [first._replace(first=0), *others]


def num_places(pieces: Sequence[Piece]) -> int:
    return sum(piece.stop - piece.first for piece in pieces)


class AnswerRows:
    """A step's sequences. A rank makes the arrays of its own rows only."""

    def __init__(self, answers: Sequence[Answer], packer: Packer) -> None:
        self._answers, self._seq_len = answers, packer.seq_len
        self._rows = packer.rows([answer.extent for answer in answers])
        self.lengths = [num_places(row) for row in self._rows]
        self.measured: dict[str, np.ndarray] = {}
        """Further tensors of the batch, for all rows."""

    def arrays(self, numbers: Sequence[int | None]) -> Arrays:
        """None stands for a row of padding."""
        shape = len(numbers), self._seq_len
        arrays = {
            name: np.zeros(shape, np.float32) for name in (ADVANTAGES, WEIGHTS, SAMPLED, OLD, REFERENCE)
        }
        arrays |= {"tokens": np.zeros(shape, np.int64), "labels": np.full(shape, IGNORED)}
        arrays |= {name: np.indices(shape)[1] for name in ("positions", PLACES_IN_ROW)}
        arrays[PICTURES] = np.full(shape, NO_PICTURE)
        for row, number in enumerate(numbers):
            if number is not None:
                self._fill(number, {name: x[row] for name, x in arrays.items()})
        is_sample = np.array([number is not None for number in numbers])
        return arrays | {SUBTREE_ENDS: subtree_ends(arrays["positions"]), "is_sample": is_sample}

    def _fill(self, number: int, row: Mapping[str, np.ndarray]) -> None:
        used = 0
        for answer, first, stop in self._rows[number]:
            for name, values in self._answers[answer].alone().items():
                row[name][used : used + stop - first] = values[first:]
            used += stop - first
        row["positions"][used:] -= used
        for name, values in self.measured.items():
            row[name][:] = values[number]
