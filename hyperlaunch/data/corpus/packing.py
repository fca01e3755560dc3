"""Which documents share a sequence.

A document of n tokens takes n - 1 places: each holds an input and the next token as its label, so no label
reaches into another document. Only a document that is longer than a sequence is divided. Text goes on in
another sequence; an example is cut, since its end would be learnt without its prompt.

What is packed are trees (`trees.py`). A document that shares nothing is a tree of one piece.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.data.cache import cached, mapped
from hyperlaunch.data.corpus.best_fit import fit
from hyperlaunch.data.corpus.documents import DOCUMENT, TEXT
from hyperlaunch.data.corpus.holdout import Selection
from hyperlaunch.data.corpus.prepare import Corpus
from hyperlaunch.data.corpus.trees import Piece, Sample, Tree, TreeBuilder

WINDOW = 4096
"""Trees that are fitted together. It bounds memory, and is part of the sample order."""


class Rules(NamedTuple):
    seq_len: int
    most: int  # samples in a row, or pairs
    in_pairs: bool = False  # each two documents are a prompt with two answers, and share it in any case
    shares_prefixes: bool = False
    length_limits: Sequence[int] = ()  # as for `TreeBuilder`
    is_mixed: bool = False  # the documents are taken in a fixed random order


@dataclass(frozen=True)
class Packing:
    folder: Path
    digest: str  # of the rows
    num_rows: int
    num_places: int
    num_shared: int  # the further places that the samples would take if each stood alone
    num_shared_by_records: int  # those of them that one record has from another
    num_documents: int
    num_tokens: int
    longest: int
    losses: dict[str, list[int]]
    """For `empty`, `late` (no label within the sequence), `cut` and `long`: how many, and the first."""

    def open(self) -> tuple[np.ndarray, np.ndarray]:
        """The fields of each `Piece`, and for each row and the end the index of its first."""
        pieces = mapped(self.folder / "pieces", "<i8").reshape(-1, len(Piece._fields))
        return pieces, mapped(self.folder / "rows", "<i8")


class _Document(NamedTuple):
    number: int
    start: int
    length: int
    first: int
    last: int
    record: int


def pack(corpus: Corpus, rules: Rules, selection: Selection | None = None) -> Packing:
    """The rows of the selected records, or of all."""

    def build(folder: Path) -> dict[str, Any]:
        packer = _Packer(corpus, rules)
        documents = (_mixed_documents if rules.is_mixed else selected_documents)(corpus, selection)
        return _write(folder, packer.trees(documents), rules) | packer.facts()

    # The corpus's digest is of the tokens alone, and does not say which documents share a record.
    key = [corpus.folder.name, corpus.digest, rules, selection and astuple(selection)]
    folder, facts = cached("rows", key, build)
    return Packing(folder, **facts)


def _write(folder: Path, trees: Iterator[Tree], rules: Rules) -> dict[str, Any]:
    digest, num_rows, num_pieces, num_places, num_shared = hashlib.sha256(), 0, 0, 0, 0
    with (folder / "pieces").open("wb") as piece_file, (folder / "rows").open("wb") as row_file:
        row_file.write(np.zeros(1, "<i8").tobytes())
        while window := list(islice(trees, WINDOW)):
            sized, counts = [(tree, tree.size) for tree in window], [tree.count for tree in window]
            rows = [
                [piece for tree in row for piece in tree.pieces]
                for row in fit(sized, rules.seq_len, rules.most, counts)
            ]
            pieces = np.array([number for row in rows for piece in row for number in piece], "<i8")
            ends = num_pieces + np.cumsum([len(row) for row in rows], dtype="<i8")
            for file, numbers in ((piece_file, pieces), (row_file, ends)):
                file.write(numbers.tobytes())
                digest.update(numbers.tobytes())
            num_rows, num_pieces = num_rows + len(rows), int(ends[-1])
            num_places += sum(tree.size for tree in window)
            num_shared += sum(piece.first for row in rows for piece in row)
    counted = {"num_rows": num_rows, "num_places": num_places, "num_shared": num_shared}
    return {"digest": digest.hexdigest()[:32], **counted}


class _Packer:
    """Turns documents into trees that fit a sequence, and notes what is lost on the way."""

    def __init__(self, corpus: Corpus, rules: Rules) -> None:
        self._rules, self._seq_len = rules, rules.seq_len
        self._builder = TreeBuilder(corpus, rules.seq_len, rules.most, rules.length_limits)
        self._num_documents = self._num_tokens = self._longest = 0
        self._losses: dict[str, list[int]] = {}

    def trees(self, documents: Iterator[_Document]) -> Iterator[Tree]:
        trees = self._of_pairs(documents) if self._rules.in_pairs else self._of_records(documents)
        return self._builder.across_records(trees) if self._rules.shares_prefixes else trees

    def facts(self) -> dict[str, Any]:
        return {
            "num_documents": self._num_documents,
            "num_tokens": self._num_tokens,
            "num_shared_by_records": self._builder.num_shared_by_records,
            "longest": self._longest,
            "losses": self._losses,
        }

    def _of_records(self, documents: Iterator[_Document]) -> Iterator[Tree]:
        for _, own in groupby(documents, attrgetter("record")):
            samples = (sample for document in own for sample in self._samples(document))
            yield from (
                self._builder.of_record(samples) if self._rules.shares_prefixes else map(Tree.of, samples)
            )

    def _samples(self, document: _Document) -> Iterator[Sample]:
        (_, start, length, first, last, _), seq_len = document, self._seq_len
        self._num_documents += 1
        self._num_tokens += length
        if length < 2 or first == 0:
            self._lose("empty", document)
        elif first == TEXT:
            for at in range(0, length - 1, seq_len):
                yield Sample(start + at, min(seq_len, length - 1 - at), context=0)
        else:
            self._longest = max(self._longest, last)
            if last > seq_len:
                self._lose("late" if first > seq_len else "cut", document)
            if first <= seq_len:
                # No label sees what follows the last one. It matters only to a model that heeds the length.
                ends_early = self._rules.shares_prefixes and not self._rules.length_limits
                size = min(seq_len, last if ends_early else length - 1)
                if size == seq_len:
                    size = self._builder.whole_pictures(start, size)
                yield Sample(start, size, context=max(min(first, size) - 1, 0))

    def _of_pairs(self, documents: Iterator[_Document]) -> Iterator[Tree]:
        for pair in zip(documents, documents, strict=True):
            self._num_documents += 1
            self._num_tokens += sum(each.length for each in pair)
            if not all(each.first for each in pair):
                self._lose("empty", pair[0])
                continue
            tree = self._builder.of_pair(*(Sample(each.start, each.last, each.first - 1) for each in pair))
            self._longest = max(self._longest, tree.size)
            if tree.size > self._seq_len:
                self._lose("long", pair[0])
            else:
                yield tree

    def _lose(self, kind: str, document: _Document) -> None:
        self._losses.setdefault(kind, [0, document.number])[0] += 1


def _mixed_documents(corpus: Corpus, selection: Selection | None) -> Iterator[_Document]:
    """Each must be a whole record. RandomState draws the same in every release of NumPy."""
    order, documents = np.random.RandomState(0).permutation(corpus.num_documents), corpus.open("documents")
    if selection:
        order = order[selection.mask(corpus.num_records)[order]]
    for first in range(0, len(order), WINDOW):
        numbers = order[first : first + WINDOW]
        for number, fields in zip(numbers.tolist(), documents[numbers].tolist(), strict=True):
            yield _Document(number, *fields[:5])


def selected_documents(corpus: Corpus, selection: Selection | None) -> Iterator[_Document]:
    """Read and not mapped, so that the pass leaves nothing in this process's memory."""
    is_selected, number = selection.mask(corpus.num_records) if selection else None, 0
    with (corpus.folder / "documents").open("rb") as file:
        while block := file.read(WINDOW * DOCUMENT.itemsize):
            documents: Any = np.frombuffer(block, DOCUMENT)
            for start, length, first, last, record, _, _ in documents.tolist():
                if is_selected is None or is_selected[record]:
                    yield _Document(number, start, length, first, last, record)
                number += 1
