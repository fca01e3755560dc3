"""Sequences by their index."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from hyperlaunch.config.schema.training import EvalConfig
from hyperlaunch.data.corpus.packing import Packing
from hyperlaunch.data.corpus.prepare import Corpus
from hyperlaunch.data.corpus.trees import subtree_ends
from hyperlaunch.data.order import dealt, mixed, shares_of, shuffled
from hyperlaunch.data.pictures.gallery import NO_PICTURE, PICTURES, Gallery
from hyperlaunch.data.sources.token_objects import Span, TokenObject, read_spans

IGNORED = -100
_ROWS_AT_ONCE = 4096
SUBTREE_ENDS = "subtree_ends"  # in a batch that has trees: [rows, seq_len]
TOKEN_TYPES = "token_types"  # for an encoder: [rows, seq_len], 1 in the second text of a pair
Arrays = dict[str, np.ndarray]  # a batch, by the names that objectives have for its tensors


class Batch(NamedTuple):
    """int64 arrays of [sequences, seq_len]. Labels are shifted; positions restart with each document."""

    tokens: np.ndarray
    labels: np.ndarray
    positions: np.ndarray | None


class Rows(Protocol):
    num_rows: int

    def fill(self, index: int, tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> None:
        """Write row `index` over a row of padding."""

    def sizes(self, index: int) -> np.ndarray:
        """Those of the row's documents and branches. None are named for a row that is all one."""


class Windows:
    """Row i is `stream[i*T : (i+1)*T + 1]`: T inputs and T labels of one document."""

    def __init__(self, read: Callable[[int, int], np.ndarray], span: range, seq_len: int) -> None:
        """`read` takes a start and a count. The stream is the `span` of what it can read."""
        self._read, self._start = read, span.start
        self.num_rows = max(len(span) - 1, 0) // seq_len

    def fill(self, index: int, tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> None:
        window = self._read(self._start + index * len(tokens), len(tokens) + 1)
        tokens[:], labels[:] = window[:-1], window[1:]

    def sizes(self, index: int) -> np.ndarray:
        return np.zeros(0, np.int64)


class FetchedWindows(Windows):
    """Those of a file at a URL. A batch asks for all of its own at once."""

    def __init__(self, file: TokenObject, span: range, seq_len: int) -> None:
        super().__init__(file.read, span, seq_len)
        self._file, self._seq_len = file, seq_len

    def span(self, index: int) -> Span:
        return Span(self._file, self._start + index * self._seq_len, self._seq_len + 1)


class PackedRows:
    def __init__(self, corpus: Corpus, packing: Packing) -> None:
        self._tokens, self._ignored = corpus.open("tokens"), corpus.open("ignored")
        self._pieces, self._rows = packing.open()
        self.num_rows, self.corpus = packing.num_rows, corpus

    def pieces(self, index: int) -> np.ndarray:
        """[pieces, 3]: the fields of each `Piece` of the row."""
        return self._pieces[self._rows[index] : self._rows[index + 1]]

    def places(self, index: int) -> np.ndarray:
        """Where each of the row's tokens stands in the corpus. The padding is left out."""
        pieces = self.pieces(index).tolist()
        return np.concatenate([np.arange(start + first, start + stop) for start, first, stop in pieces])

    def sizes(self, index: int) -> np.ndarray:
        _, firsts, stops = self.pieces(index).T
        return stops - firsts

    def longest(self, enough: int) -> int:
        """The most places that a row uses. The search ends at one that uses `enough`."""
        most = 0
        for first in range(0, self.num_rows, _ROWS_AT_ONCE):
            bounds = self._rows[first : first + _ROWS_AT_ONCE + 1]
            _, firsts, stops = self._pieces[bounds[0] : bounds[-1]].T
            most = max(most, int(np.add.reduceat(stops - firsts, bounds[:-1] - bounds[0]).max()))
            if most >= enough:
                break
        return most

    def fill(self, index: int, tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> None:
        inputs, sizes = self.places(index), self.sizes(index)
        used = len(inputs)
        positions[:used] = inputs - np.repeat(self.pieces(index)[:, 0], sizes)
        positions[used:] -= used
        tokens[:used], labels[:used] = self._tokens[inputs], self._tokens[inputs + 1]
        labels[:used][self._ignored[inputs + 1]] = IGNORED


class Samples:
    """The rows of some sources, each a list of parts.

    `endless` indices run on across epochs, which a `seed` shuffles; otherwise rows past the end are padding.
    With `weights` each source goes through epochs of its own.
    """

    labels_are_tokens = True

    def __init__(
        self,
        sources: Sequence[Sequence[Rows]],
        seq_len: int,
        *,
        packed: bool,
        has_trees: bool = False,
        endless: bool,
        seed: int | None = None,
        weights: Sequence[float] = (),
        gallery: Gallery | None = None,
    ) -> None:
        self._gallery, self._has_trees = gallery, has_trees
        self._sources = sources if weights else [[part for source in sources for part in source]]
        self._sizes = [sum(part.num_rows for part in source) for source in self._sources]
        self._parts = [part for source in sources for part in source]
        self._ends = list(accumulate(part.num_rows for part in self._parts))
        self._shares = shares_of(weights or [1])
        self._seq_len, self._packed, self._endless, self._seed = seq_len, packed, endless, seed

    def __len__(self) -> int:
        return sum(self._sizes)

    def batch(self, indices: range, stop: int | None = None) -> Batch:
        arrays = self._arrays_of(self.row_numbers(indices, stop))
        return Batch(arrays["tokens"], arrays["labels"], arrays.get("positions"))

    def arrays(self, indices: Sequence[int], stop: int | None = None) -> Arrays:
        """The rows from index `stop` on are padding, in which no token counts."""
        return self._arrays_of(self.row_numbers(indices, stop))

    def row_numbers(self, indices: Sequence[int], stop: int | None = None) -> list[int | None]:
        """Each one's place among the rows of all sources, whatever their order. None stands for padding."""
        if not self._endless:
            stop = len(self) if stop is None else min(stop, len(self))
        return [self._number_of(index) if stop is None or index < stop else None for index in indices]

    @property
    def has_padding(self) -> bool:
        """Whether rows may end in padding. What a user's data set pads is unknown, and counts as real."""
        return any(isinstance(part, PackedRows) for part in self._parts)

    def lengths(self, numbers: Sequence[int | None]) -> list[int]:
        """The real tokens of the rows with these numbers."""
        rows = (None if number is None else self._part_of(number) for number in numbers)
        return [0 if row is None else int(row[0].sizes(row[1]).sum()) or self._seq_len for row in rows]

    def longest(self, seq_len: int) -> int:
        """The most real tokens in a row."""
        found = (part.longest(seq_len) if isinstance(part, PackedRows) else seq_len for part in self._parts)
        return max(found, default=0)

    def evened(self, indices: range, stop: int) -> Sequence[int]:
        """A step's indices, in an order that gives ranks and micro-batches even work in attention."""
        if not self._packed:
            return indices
        costs = [self._attention_cost(number) for number in self.row_numbers(indices, stop)]
        return [indices[place] for place in dealt(costs)]

    def _attention_cost(self, number: int | None) -> int:
        """The padding is a document too."""
        if number is None:
            return self._seq_len**2
        part, index = self._part_of(number)
        sizes = part.sizes(index).tolist()
        cost = sum(size**2 for size in (*sizes, self._seq_len - sum(sizes)))
        if self._has_trees and isinstance(part, PackedRows):  # A branch also sees its ancestors.
            _, firsts, stops = part.pieces(index).T
            cost += 2 * int(firsts @ (stops - firsts))
        return cost

    def rows_among(self, indices: range) -> list[int]:
        """The numbers of the rows that these indices reach."""
        if len(self._sources) == 1 and len(indices) >= 2 * len(self):  # they hold a whole epoch
            return list(range(len(self)))
        return [number for number in self.row_numbers(indices) if number is not None]

    def _arrays_of(self, numbers: Sequence[int | None]) -> Arrays:
        tokens = np.zeros((len(numbers), self._seq_len), np.int64)
        labels = np.full_like(tokens, IGNORED)
        positions = tokens + np.arange(self._seq_len)
        spans = {}
        for row, number in enumerate(numbers):
            part, at = (None, 0) if number is None else self._part_of(number)
            if isinstance(part, FetchedWindows):
                spans[row] = part.span(at)
            elif part is not None:
                part.fill(at, tokens[row], labels[row], positions[row])
        if spans:
            windows = np.stack(read_spans(list(spans.values())), dtype=np.int64, casting="unsafe")
            tokens[list(spans)], labels[list(spans)] = windows[:, :-1], windows[:, 1:]
        arrays = {"tokens": tokens, "labels": labels, "is_sample": np.array([x is not None for x in numbers])}
        if self._gallery is not None:
            arrays[PICTURES] = self._pictures_of(self._gallery, numbers, tokens)
        if self._has_trees:
            arrays[SUBTREE_ENDS] = subtree_ends(positions)
        return arrays | ({"positions": positions} if self._packed else {})

    def _pictures_of(self, gallery: Gallery, numbers: Sequence[int | None], tokens: np.ndarray) -> np.ndarray:
        pictures = np.full_like(tokens, NO_PICTURE)
        for row, number in enumerate(numbers):
            part, at = (None, 0) if number is None else self._part_of(number)
            if isinstance(part, PackedRows):
                places = part.places(at)
                pictures[row, : len(places)] = gallery.numbers(
                    part.corpus, places, tokens[row, : len(places)]
                )
        return pictures

    def _number_of(self, index: int) -> int:
        source, index = mixed(index, self._shares)
        size = self._sizes[source]
        epoch, index = divmod(index, size)
        if self._seed is not None:
            index = shuffled(index, size, f"{self._seed} {source} {epoch}")
        return sum(self._sizes[:source]) + index

    def _part_of(self, number: int) -> tuple[Rows, int]:
        part = bisect_right(self._ends, number)
        return self._parts[part], number - (self._ends[part - 1] if part else 0)


def num_evaluated(samples: Samples, config: EvalConfig) -> int:
    return min(len(samples), config.max_samples or len(samples))
