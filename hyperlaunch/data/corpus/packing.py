"""Which documents share a sequence.

A document of n tokens takes n - 1 places: each holds an input and the next token as its label, so no label
reaches into another document. Only a document that is longer than a sequence is divided. Text goes on in
another sequence; an example is cut, since its end would be learnt without its prompt.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.data.cache import cached, mapped
from hyperlaunch.data.corpus.documents import DOCUMENT, TEXT
from hyperlaunch.data.corpus.holdout import Selection
from hyperlaunch.data.corpus.prepare import Corpus

WINDOW = 4096
"""Pieces that are fitted together. It bounds memory, and is part of the sample order."""

Piece = tuple[int, int]
"""Where the first input stands in the corpus, and the number of places."""


@dataclass(frozen=True)
class Packing:
    folder: Path
    num_rows: int
    num_places: int
    num_documents: int
    num_tokens: int
    longest: int
    losses: dict[str, list[int]]
    """For `empty`, `late` (no label within the sequence) and `cut`: how many documents, and the first."""

    def open(self) -> tuple[np.ndarray, np.ndarray]:
        """The pieces, and for each row and the end the index of its first."""
        return mapped(self.folder / "pieces", "<i8").reshape(-1, 2), mapped(self.folder / "rows", "<i8")


def pack(
    corpus: Corpus,
    seq_len: int,
    most: int,
    selection: Selection | None = None,
    pieces_of: Callable[..., Iterator[Piece]] | None = None,
) -> Packing:
    """Rows of `seq_len` places with at most `most` pieces each, of the selected records or of all.

    `pieces_of` takes the place of `_pieces`.
    """

    def build(folder: Path) -> dict[str, Any]:
        facts: dict[str, Any] = {"losses": {}}
        facts |= dict.fromkeys(("num_rows", "num_places", "num_documents", "num_tokens", "longest"), 0)
        pieces, num_pieces = (pieces_of or _pieces)(_documents(corpus, selection), seq_len, facts), 0
        if corpus.num_pictures and pieces_of is None:
            pieces = _with_whole_pictures(pieces, corpus, seq_len)
        with (folder / "pieces").open("wb") as piece_file, (folder / "rows").open("wb") as row_file:
            row_file.write(np.zeros(1, "<i8").tobytes())
            while window := list(islice(pieces, WINDOW)):
                rows = fit(window, seq_len, most)
                piece_file.write(np.array([piece for row in rows for piece in row], "<i8").tobytes())
                row_file.write((num_pieces + np.cumsum([len(row) for row in rows], dtype="<i8")).tobytes())
                num_pieces += len(window)
                facts["num_rows"] += len(rows)
                facts["num_places"] += sum(size for _, size in window)
        return facts

    # The digest is of the tokens alone, and does not say which documents share a record.
    selected = selection and [corpus.folder.name, *astuple(selection)]
    key = [corpus.digest, seq_len, most, selected, bool(pieces_of)]
    folder, facts = cached("packing", [*key, corpus.folder.name] if corpus.num_pictures else key, build)
    return Packing(folder, **facts)


def fit(pieces: list[Piece], seq_len: int, most: int) -> list[list[Piece]]:
    """Best fit, in the given order: each piece joins the fullest row that has room for it."""
    rows: list[list[Piece]] = []
    rooms: list[tuple[int, int]] = []
    for piece in pieces:
        at = bisect_left(rooms, (piece[1], 0))
        room, index = rooms.pop(at) if at < len(rooms) else (seq_len, len(rows))
        if index == len(rows):
            rows.append([])
        rows[index].append(piece)
        if room > piece[1] and len(rows[index]) < most:
            insort(rooms, (room - piece[1], index))
    return rows


def _pieces(documents: Iterator[tuple[int, ...]], seq_len: int, facts: dict[str, Any]) -> Iterator[Piece]:
    for index, start, length, first, last in documents:
        facts["num_documents"] += 1
        facts["num_tokens"] += length
        if length < 2 or first == 0:
            facts["losses"].setdefault("empty", [0, index])[0] += 1
        elif first == TEXT:
            for at in range(0, length - 1, seq_len):
                yield start + at, min(seq_len, length - 1 - at)
        else:
            facts["longest"] = max(facts["longest"], last)
            if last > seq_len:
                facts["losses"].setdefault("late" if first > seq_len else "cut", [0, index])[0] += 1
            if first <= seq_len:
                yield start, min(seq_len, length - 1)


def _with_whole_pictures(pieces: Iterator[Piece], corpus: Corpus, seq_len: int) -> Iterator[Piece]:
    """An example that is cut within a picture ends before that picture."""
    starts, pictures = corpus.open("picture_starts"), corpus.open("pictures")
    for start, size in pieces:
        last = int(starts.searchsorted(start + size)) - 1 if size == seq_len else -1
        if last >= 0 and starts[last] >= start:
            tokens = corpus.read(starts[last], start + size - starts[last])
            if (tokens == corpus.feature_id).sum() < pictures[last]["num_features"]:
                size = int(starts[last]) - start
        yield start, size


def _documents(corpus: Corpus, selection: Selection | None) -> Iterator[tuple[int, ...]]:
    """Each with its index. Read and not mapped, so that the pass leaves nothing in this process's memory."""
    is_selected, index = selection.mask(corpus.num_records) if selection else None, 0
    with (corpus.folder / "documents").open("rb") as file:
        while block := file.read(WINDOW * DOCUMENT.itemsize):
            documents: Any = np.frombuffer(block, DOCUMENT)
            for start, length, first, last, record, _, _ in documents.tolist():
                if is_selected is None or is_selected[record]:
                    yield index, start, length, first, last
                index += 1
