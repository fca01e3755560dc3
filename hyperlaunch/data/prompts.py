"""Prompts for a model to answer. Each is one sample, so they are mixed, shuffled and held out as any are."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hyperlaunch.data.cache import cached, mapped
from hyperlaunch.data.chat.template import Message
from hyperlaunch.data.corpus.documents import PROMPTS
from hyperlaunch.data.corpus.holdout import Selection
from hyperlaunch.data.corpus.packing import selected_documents
from hyperlaunch.data.corpus.prepare import Corpus
from hyperlaunch.data.corpus.prompt_passages import ReadPrompts
from hyperlaunch.data.parts import Part, PartBuilder
from hyperlaunch.data.pictures.gallery import NO_PICTURE, Picture, pictures_in
from hyperlaunch.data.samples import Samples
from hyperlaunch.data.sources.files import Source
from hyperlaunch.data.sources.formats import TOKENS
from hyperlaunch.data.sources.token_files import TokenFile
from hyperlaunch.errors import InputError


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: str | list[Message]
    variables: dict[str, Any]  # what the chat template gets beside the messages, such as `tools`
    columns: dict[str, Any]  # the record's other fields
    place: str  # its file and line
    pictures: list[Picture]
    picture_numbers: np.ndarray  # for each token, its picture's number in the gallery, or `NO_PICTURE`


class PromptRows:
    """A row has one prompt. `folder` lists the documents that are kept."""

    def __init__(self, corpus: Corpus, folder: Path, column_names: Sequence[str]) -> None:
        self.corpus, self.column_names = corpus, column_names
        self._numbers = mapped(folder / "numbers", "<i8")
        self._documents = corpus.open("documents")
        self._records, self._record_ends = corpus.open(PROMPTS), corpus.open("prompt_ends")
        self.num_rows = len(self._numbers)

    def places(self, index: int) -> np.ndarray:
        """Where the prompt's tokens stand in the corpus."""
        document = self._documents[self._numbers[index]]
        return document["start"] + np.arange(document["length"])

    def ids(self, index: int) -> np.ndarray:
        places = self.places(index)
        return self.corpus.read(int(places[0]), len(places))

    def longest(self) -> int:
        return int(self._documents["length"][self._numbers].max(initial=0))

    def record(self, index: int) -> dict[str, Any]:
        number = int(self._numbers[index])
        start, end = self._record_ends[number - 1] if number else 0, self._record_ends[number]
        return json.loads(self._records[start:end].tobytes()) | {"place": self.corpus.place(number)}

    def sizes(self, index: int) -> np.ndarray:
        return np.array([len(self.places(index))])

    def fill(self, index: int, tokens: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> None:
        ids = self.ids(index)
        tokens[: len(ids)], labels[: len(ids) - 1] = ids, ids[1:]
        positions[len(ids) :] -= len(ids)


class PromptSamples(Samples):
    _parts: list[PromptRows]  # type: ignore[assignment]

    @property
    def column_names(self) -> list[str]:
        """The other fields that any record has."""
        return sorted({name for part in self._parts for name in part.column_names})

    def longest(self, seq_len: int) -> int:
        return max((part.longest() for part in self._parts), default=0)

    def prompt(self, number: int) -> Prompt:
        """`number` is one of `row_numbers`."""
        rows, index = self._part_of(number)
        assert isinstance(rows, PromptRows)
        ids = rows.ids(index)
        numbers, pictures = np.full(len(ids), NO_PICTURE), []
        if self._gallery is not None:
            numbers = self._gallery.numbers(rows.corpus, rows.places(index), ids)
            pictures = [self._gallery[each] for each, _ in pictures_in(numbers)]
        return Prompt(ids.tolist(), **rows.record(index), pictures=pictures, picture_numbers=numbers)


class PromptBuilder(PartBuilder):
    samples = PromptSamples
    is_always_trees = True
    max_tokens: ClassVar[int]

    @classmethod
    def of(cls, max_tokens: int, read: ReadPrompts) -> type["PromptBuilder"]:
        """A reader for `load_data`, which keeps room for answers of `max_tokens` tokens."""
        return type(cls.__name__, (cls,), {"max_tokens": max_tokens, "read": read})

    def _contents(
        self, source: Source, files_are_documents: bool
    ) -> Iterator[tuple[Corpus | TokenFile, bool]]:
        if others := source.of_format("text", *TOKENS):
            raise InputError(
                f'Sampling needs records such as {{"prompt": "Hi"}}, and {others[0]} holds none. Name such '
                f"files in {source.key}."
            )
        return super()._contents(source, files_are_documents)

    def _packed(
        self, name: str, corpus: Corpus, selection: Selection | None = None, noun: str = "sample"
    ) -> Part:
        room = self.seq_len - self.max_tokens
        key = [corpus.folder.name, corpus.digest, room, selection and astuple(selection)]
        folder, facts = cached("prompts", key, partial(_select, corpus, selection, room))
        if facts["num_dropped"]:
            self.notes.append(
                f"{facts['num_dropped']:,} of {facts['num_prompts']:,} {noun.replace('sample', 'prompts')} "
                f"dropped, as generation.max_tokens={self.max_tokens} leaves them only {room:,} of "
                f"train.seq_len={self.seq_len} tokens, the first at {corpus.place(facts['first_dropped'])}. "
                f"train.seq_len={facts['longest'] + self.max_tokens} holds them all."
            )
        rows = PromptRows(corpus, folder, facts["column_names"])
        identity = [corpus.digest, facts["digest"]]
        if corpus.num_pictures and self.processor:
            identity += [corpus.pictures_digest, self.processor.settings()]
        return Part(rows, identity, rows.num_rows, facts["num_tokens"], corpus)


def _select(corpus: Corpus, selection: Selection | None, room: int, folder: Path) -> dict[str, Any]:
    """Write the numbers of the selected prompts that have at most `room` tokens."""
    digest, names = hashlib.sha256(), set()
    facts = dict.fromkeys(("num_prompts", "num_dropped", "first_dropped", "num_tokens", "longest"), 0)
    with (folder / "numbers").open("wb") as numbers, (corpus.folder / PROMPTS).open("rb") as lines:
        records = enumerate(lines)
        for document in selected_documents(corpus, selection):
            if not document.length:
                raise InputError(f"{corpus.place(document.number)}: the prompt has no token. Remove it.")
            facts["num_prompts"] += 1
            facts["longest"] = max(facts["longest"], document.length)
            if document.length > room:
                facts["first_dropped"] = facts["first_dropped"] if facts["num_dropped"] else document.number
                facts["num_dropped"] += 1
                continue
            facts["num_tokens"] += document.length
            record = next(line for number, line in records if number == document.number)
            names.update(json.loads(record)["columns"])
            numbers.write(packed := document.number.to_bytes(8, "little"))
            digest.update(packed)
    return facts | {"digest": digest.hexdigest()[:32], "column_names": sorted(names)}
