"""Which documents share a sequence.

A document of n tokens takes n - 1 places: each holds an input and the next token as its label, so no label
reaches into another document. Only a document that is longer than a sequence is divided. Text goes on in
another sequence; an example is cut, since its end would be learnt without its prompt.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.data.cache import cached, mapped
from hyperlaunch.data.corpus.documents import DOCUMENT, TEXT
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
    longest: int
    losses: dict[str, list[int]]
    """For `empty`, `late` (no label within the sequence) and `cut`: how many documents, and the first."""

    def open(self) -> tuple[np.ndarray, np.ndarray]:
        """The pieces, and for each row and the end the index of its first."""
        return mapped(self.folder / "pieces", "<i8").reshape(-1, 2), mapped(self.folder / "rows", "<i8")


def pack(corpus: Corpus, seq_len: int, most: int) -> Packing:
    """Rows of `seq_len` places with at most `most` pieces each."""

    def build(folder: Path) -> dict[str, Any]:
        facts: dict[str, Any] = {"num_rows": 0, "num_places": 0, "longest": 0, "losses": {}}
        pieces, num_pieces = _pieces(corpus, seq_len, facts), 0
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

    folder, facts = cached("packing", [corpus.digest, seq_len, most], build)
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


def _pieces(corpus: Corpus, seq_len: int, facts: dict[str, Any]) -> Iterator[Piece]:
    for index, (start, length, first, last, _, _) in enumerate(_documents(corpus)):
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


def _documents(corpus: Corpus) -> Iterator[tuple[int, ...]]:
    with (corpus.folder / "documents").open("rb") as file:
        while block := file.read(WINDOW * DOCUMENT.itemsize):
            documents: Any = np.frombuffer(block, DOCUMENT)
            yield from documents.tolist()
