"""Samples that begin alike, as a tree in which their common tokens stand once.

    samples     s s q a a      s s q b b      s s r c
    tokens      s s q a | q b | r
    labels      - - a a | b b | c
    positions   0 1 2 3 | 2 3 | 2

A tree is laid out depth first, so each sample goes on from the one before it, at the position where they
part. A place has one label, so a sample brings its own tokens from its first label on.

The samples of a record form a tree, and trees whose first tokens are the same form a larger one. Only tokens
are compared, so no chat template needs code of its own.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hyperlaunch.data.corpus.best_fit import fit
from hyperlaunch.data.corpus.prepare import Corpus

BLOCK = 16
"""Records are compared by this many tokens at a time. Fewer are not worth taking them out of their order."""
WINDOW = 1 << 16
"""Samples that are compared with each other. It bounds memory, and is part of the sample order."""
_MOST_LEVELS = 200  # of forks between records, which bounds the recursion


class Sample(NamedTuple):
    start: int  # in the corpus
    size: int  # the places that it takes alone
    context: int  # how many of those come before its first label


class Piece(NamedTuple):
    """The positions from `first` up to `stop` of the sample that begins at `start` in the corpus."""

    start: int
    first: int
    stop: int


@dataclass(slots=True)
class Tree:
    pieces: list[Piece]
    size: int
    trunk: int  # the first tokens, which all of its samples have, and for which the first has no label
    count: int = 1  # of its samples, or pairs

    @classmethod
    def of(cls, sample: Sample) -> "Tree":
        return cls([Piece(sample.start, 0, sample.size)], sample.size, sample.context)

    def attach(self, other: "Tree", num_shared: int) -> None:
        """The first `num_shared` tokens of `other` are those of the last sample here."""
        first, *rest = other.pieces
        self.pieces += [first._replace(first=num_shared), *rest]
        self.size += other.size - num_shared
        self.trunk = min(self.trunk, num_shared)
        self.count += other.count


class TreeBuilder:
    """Trees of at most `seq_len` places. Only that of one record may have more than `most` samples.

    A model may treat all tokens of a sample otherwise once it is longer than one of the `length_limits`, as
    LongRoPE does. Samples on two sides of a limit share nothing.
    """

    def __init__(self, corpus: Corpus, seq_len: int, most: int, length_limits: Sequence[int] = ()) -> None:
        self._corpus, self._seq_len, self._most, self._limits = corpus, seq_len, most, length_limits
        self._tokens, self._has_pictures = corpus.open("tokens"), bool(corpus.num_pictures)
        if self._has_pictures:
            self._picture_starts, self._pictures = corpus.open("picture_starts"), corpus.open("pictures")
        self.num_shared_by_records = 0

    def of_record(self, samples: Iterable[Sample]) -> Iterator[Tree]:
        """One tree if they fit into a sequence. Else the next tree repeats the past."""
        tree, members = None, list[Sample]()
        for sample in samples:
            shared = self._num_shared(members[-1], sample) if tree else 0
            if tree and shared and tree.size + sample.size - shared <= self._seq_len:
                tree.attach(Tree.of(sample), shared)
                members.append(sample)
                continue
            if tree:
                yield self._last_turn_first(tree, members)
            tree, members = Tree.of(sample), [sample]
        if tree:
            yield self._last_turn_first(tree, members)

    def of_pair(self, chosen: Sample, rejected: Sample) -> Tree:
        """Its loss needs both answers, so it is never divided, however large."""
        shared = self._num_common(chosen.start, rejected.start, 0, min(chosen.context, rejected.context))
        tree = Tree.of(chosen)
        tree.attach(Tree.of(rejected), shared)
        tree.count = 1
        return tree

    def across_records(self, trees: Iterable[Tree]) -> Iterator[Tree]:
        """Those that begin alike are joined, in the place of the first. The others keep their order."""
        groups: dict[Hashable, list[Tree]] = {}
        num_samples = 0
        for tree in trees:
            key: Hashable = len(groups)
            if tree.trunk >= BLOCK:
                key = self._side(max(piece.stop for piece in tree.pieces)), self._block(tree, 0)
            elif not groups:  # It has nothing to share, and none to wait for.
                yield tree
                continue
            groups.setdefault(key, []).append(tree)
            num_samples += len(tree.pieces)
            if num_samples >= WINDOW:
                yield from self._each_joined(groups.values(), BLOCK, 0)
                groups, num_samples = {}, 0
        yield from self._each_joined(groups.values(), BLOCK, 0)

    def whole_pictures(self, start: int, count: int) -> int:
        """The most of a sample's first `count` tokens that do not end within a picture."""
        last = int(self._picture_starts.searchsorted(start + count)) - 1 if self._has_pictures else -1
        if last < 0 or (picture_start := int(self._picture_starts[last])) < start:
            return count
        num_features = (self._tokens[picture_start : start + count] == self._corpus.feature_id).sum()
        return picture_start - start if num_features < self._pictures[last]["num_features"] else count

    def _last_turn_first(self, tree: Tree, samples: list[Sample]) -> Tree:
        """The same samples in reverse, if that costs no more than a token for each.

        The past of a chat then stands in one stretch, and not between its answers. Attention on a GPU goes by
        blocks of keys, and so can skip more of them.
        """
        if len(samples) < 3:
            return tree
        reverse = Tree.of(samples[-1])
        for before, sample in pairwise(reversed(samples)):
            reverse.attach(Tree.of(sample), self._num_shared(before, sample))
        return reverse if reverse.size <= min(tree.size + len(samples), self._seq_len) else tree

    def _num_shared(self, before: Sample, sample: Sample) -> int:
        """The first tokens of `sample` that it can take from the one before it."""
        if self._side(before.size) != self._side(sample.size):
            return 0
        return self._num_common(before.start, sample.start, 0, min(before.size, sample.context))

    def _each_joined(self, groups: Iterable[list[Tree]], depth: int, level: int) -> Iterator[Tree]:
        for group in groups:
            yield from self._joined(group, depth, level) if group[1:] and level < _MOST_LEVELS else group

    def _joined(self, trees: list[Tree], depth: int, level: int) -> Iterator[Tree]:
        """Their trunks agree in the first `depth` tokens. Each token is read once: the time is linear."""
        shortest = min(tree.trunk for tree in trees)
        while True:
            groups: dict[Hashable, list[Tree]] = {}
            for tree in trees:
                groups.setdefault(self._block(tree, depth), []).append(tree)
            if len(groups) > 1 or depth + BLOCK > shortest:
                break
            depth += BLOCK
        start, shared = trees[0].pieces[0].start, min(shortest, depth + BLOCK)
        for other, *_ in groups.values():
            shared = self._num_common(start, other.pieces[0].start, min(depth, shared), shared)
        if len(groups) > 1:  # Those with more in common come first, and are then one branch.
            trees = list(self._each_joined(groups.values(), depth + BLOCK, level + 1))

        branches, counts = [(tree, tree.size - shared) for tree in trees], [tree.count for tree in trees]
        for first, *others in fit(branches, self._seq_len - shared, self._most, counts):
            for other in others:
                first.attach(other, shared)
            self.num_shared_by_records += shared * len(others)
            yield first

    def _block(self, tree: Tree, depth: int) -> Hashable:
        """What the trunk holds from `depth` on. Two pictures may differ only in their bytes."""
        start = tree.pieces[0].start
        first, stop = start + depth, start + min(depth + BLOCK, tree.trunk)
        tokens = self._tokens[first:stop].tobytes()
        return (tokens, self._checksums(first, stop).tobytes()) if self._has_pictures else tokens

    def _num_common(self, start: int, other: int, known: int, count: int) -> int:
        """Of the first `count` tokens of two samples, of which the first `known` are the same."""
        own, theirs = (self._tokens[at + known : at + count] for at in (start, other))
        differing = np.flatnonzero(own != theirs)
        count = known + int(differing[0]) if len(differing) else count
        if self._has_pictures:
            checksums = (self._checksums(at + known, at + count).tolist() for at in (start, other))
            places = self._picture_starts[self._picture_starts.searchsorted(start + known) :]
            others = (int(at) - start for at, a, b in zip(places, *checksums, strict=False) if a != b)
            count = next(others, count)
        return self.whole_pictures(start, count)

    def _checksums(self, first: int, stop: int) -> np.ndarray:
        """Of the pictures that begin within these places of the corpus."""
        return self._pictures["checksum"][slice(*self._picture_starts.searchsorted([first, stop]))]

    def _side(self, size: int) -> int:
        return bisect_left(self._limits, size)


def subtree_ends(positions: np.ndarray) -> np.ndarray:
    """[rows, tokens]: for each token, the place after the last one that goes on from it.

    positions      0 1 2 3 2 3 2 | 0 1
    subtree_ends   7 7 4 4 6 6 7 | 9 9
    """
    ends, length = np.empty_like(positions), positions.shape[1]
    for own, found in zip(positions, ends, strict=True):
        starts = (np.flatnonzero(np.diff(own) != 1) + 1).tolist()
        path, depth = np.empty(length, np.int64), 0  # the places of the last token and of its ancestors
        for start, stop in zip([0, *starts], [*starts, length], strict=True):
            first = int(own[start])
            found[path[first:depth]] = start
            depth = first + stop - start
            path[first:depth] = np.arange(start, stop)
        found[path[:depth]] = length
    return ends
