"""All pictures of a run, by number. A batch has that number at each place that one of them fills."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.data.corpus.prepare import Corpus
from hyperlaunch.data.pictures.decode import checksum, decode, name_of, read_bytes
from hyperlaunch.data.pictures.processor import ProcessorSpec
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.sources.formats import place
from hyperlaunch.errors import InputError

PICTURES = "pictures"  # in a batch: [rows, seq_len]
NO_PICTURE = -1


class Picture(NamedTuple):
    sources: Path  # the corpus's file that has its path or its bytes, at `offset`
    record: str  # the file and the line that name it
    checksum: bytes
    offset: int
    size: int
    is_path: bool
    width: int
    height: int
    num_features: int
    num_columns: int

    def image(self, max_pixels: int) -> Any:
        try:
            with self.sources.open("rb") as file:
                file.seek(self.offset)
                stored = file.read(self.size)
            source = Path(os.fsdecode(stored)) if self.is_path else stored
            content = read_bytes(source)
            if checksum(content) != self.checksum:
                raise BadRecord(f"{name_of(source)} has changed since the run began. Restore it.")
            return decode(content, max_pixels, name_of(source))
        except (BadRecord, OSError) as error:
            raise InputError(f"{self.record}: {error}") from None


class Gallery:
    def __init__(self, spec: ProcessorSpec, corpora: Sequence[Corpus]) -> None:
        self.spec = spec
        self._corpora = list({corpus.folder: corpus for corpus in corpora if corpus.num_pictures}.values())
        self._tables = [corpus.open("pictures") for corpus in self._corpora]
        self._starts = [corpus.open("picture_starts") for corpus in self._corpora]
        self._firsts = [0, *accumulate(corpus.num_pictures for corpus in self._corpora)]
        self._indices = {corpus.folder: index for index, corpus in enumerate(self._corpora)}

    def __len__(self) -> int:
        return self._firsts[-1]

    def num_distinct(self) -> int:
        """A picture has a number for each use, and so two in a pair."""
        return len(np.unique(np.concatenate([x["checksum"] for x in self._tables]))) if self._tables else 0

    def __getitem__(self, number: int) -> Picture:
        index = bisect_right(self._firsts, number) - 1
        corpus = self._corpora[index]
        *fields, file, line = self._tables[index][number - self._firsts[index]].tolist()
        return Picture(corpus.folder / "picture_sources", place(corpus.files[file], line), *fields)

    def numbers(self, corpus: Corpus, places: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """For the tokens at these places of a corpus."""
        if (index := self._indices.get(corpus.folder)) is None:
            return np.full(len(places), NO_PICTURE)
        latest = self._firsts[index] + self._starts[index].searchsorted(places, "right") - 1
        return np.where(tokens == corpus.feature_id, latest, NO_PICTURE)


def pictures_in(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """In the order of a row: each picture's number, and the places of its features."""
    places = np.flatnonzero(numbers != NO_PICTURE)
    for own in np.split(places, np.flatnonzero(np.diff(numbers[places])) + 1) if len(places) else ():
        yield int(numbers[own[0]]), own
