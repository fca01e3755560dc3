"""Text files tokenized once into the cache, in constant memory."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.config.migrations import CORRECTIONS
from hyperlaunch.config.schema.data import DataConfig, FieldsConfig
from hyperlaunch.data.cache import cached, digest_of, mapped, stamp
from hyperlaunch.data.corpus.documents import (
    DOCUMENT,
    TARGET,
    Tokenized,
    TokenTooWide,
    tokenized,
    write_documents,
)
from hyperlaunch.data.corpus.passages import FileReader, Passage, read_samples, text_passages
from hyperlaunch.data.corpus.record_workers import RecordBatch, on_all_cores, record_batches
from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.data.pictures.table import PICTURE, PictureWriter, stamp_of_files
from hyperlaunch.data.prefetch import prefetch
from hyperlaunch.data.progress import progress
from hyperlaunch.data.records.findings import Findings, NeedsSeqLen
from hyperlaunch.data.sources.formats import format_of, place
from hyperlaunch.data.sources.text import Advance
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import InputError

BATCH_CHARS = (1 << 18) * min(os.cpu_count() or 1, 32)

Read = Callable[[Path, FieldsConfig, Tokenizer, Findings], FileReader]


@dataclass(frozen=True)
class Corpus:
    files: Sequence[Path]
    folder: Path
    digest: str  # of the tokens alone, so that it outlasts a new name, encoding or format
    dtype: str
    num_tokens: int
    num_documents: int
    num_records: int
    has_text: bool  # else every record brought its own tokens
    largest_token: int
    largest_at: int
    closed: bool  # whether every document that needs an end token got one
    tokenizer_size: int
    counted_specials: dict[str, int]
    findings: list[list[Any]]  # from `Findings.to_plain`
    absent_fields: Sequence[str] = ()  # named beside others for one part of a record, and in no record
    num_pictures: int = 0
    feature_id: int = -1  # the token in whose places a picture's features stand
    pictures_digest: str = ""  # of their bytes
    pictures_stamp: str = ""  # of their files, when they were read

    def open(self, name: str) -> np.ndarray:
        dtypes = {"tokens": np.dtype(self.dtype), "ignored": np.dtype(bool), "documents": DOCUMENT}
        dtypes |= {"pictures": PICTURE, "picture_starts": np.dtype("<i8"), "targets": TARGET}
        dtypes |= {"prompts": np.dtype("u1"), "prompt_ends": np.dtype("<i8")}
        return mapped(self.folder / name, dtypes[name])

    def read(self, start: int, count: int) -> np.ndarray:
        return self._tokens[start : start + count]

    @cached_property
    def _tokens(self) -> np.ndarray:
        return self.open("tokens")

    def place(self, document: int) -> str:
        found = self.open("documents")[document]
        file = self.files[found["file"]]
        return str(file) if format_of(file) == "text" else place(file, int(found["line"]))

    def document_at(self, token: int) -> int:
        return int(self.open("documents")["start"].searchsorted(token, "right")) - 1

    def notes(self) -> Iterator[str]:
        return self._said([found for found in self.findings if found[0] not in CORRECTIONS])

    def corrections(self) -> Iterator[str]:
        return self._said([found for found in self.findings if found[0] in CORRECTIONS])

    def _said(self, findings: list[list[Any]]) -> Iterator[str]:
        for text, count, file, line in findings:
            others = f" and {count - 1:,} more" if count > 1 else ""
            yield f"{place(self.files[file], line)}{others}: {text}"


def prepare(
    files: Sequence[Path],
    config: DataConfig,
    seq_len: int,
    tokenizer_files: TokenizerFiles,
    tokenizer: Callable[[], Tokenizer],
    show_progress: bool,
    read: Read | None = None,
    processor: ProcessorSpec | None = None,
) -> Corpus:
    """Entries are keyed by content, so a file that was only moved or touched is not tokenized again.

    `read` takes the place of `read_samples`. Its name or the digest of `tokenizer_files` must be another.
    With a `processor`, records may have pictures.
    """
    fields, before = config.fields, stamp(files)
    num_bytes = sum(size for _, size, _, _ in before)

    def unchanged(facts: dict[str, Any]) -> dict[str, Any]:
        for old, new in zip(before, stamp(files), strict=True):
            if old != new:
                raise InputError(f"{old[0]} changed while it was read. Start again when it is complete.")
        return facts

    def identify(folder: Path) -> dict[str, Any]:
        with progress("Reading", num_bytes, show_progress) as advance:
            return unchanged({"content": digest_of([(format_of(f), _hash(f, advance)) for f in files])})

    def tokenize(seq_len: int | None, folder: Path) -> dict[str, Any]:
        try:
            try:
                return write(folder, tokenizer().dtype, seq_len)
            except TokenTooWide:
                return write(folder, "<u4", seq_len)
        except NeedsSeqLen:
            for file in folder.iterdir():
                file.unlink()
            return {}

    def write(folder: Path, dtype: str, seq_len: int | None) -> dict[str, Any]:
        loaded = tokenizer()
        groups = [set(names) for names in astuple(fields) if isinstance(names, tuple) and len(names) > 1]
        placeholder = load_processor(processor).placeholder if processor else None
        findings = Findings(config.allow_dropped, seq_len, placeholder)
        unseen = findings.unseen = {name for group in groups for name in group}
        pictures = PictureWriter(processor, config.fetch_urls, files, folder) if processor else None
        reading = _Reading(files, read or read_samples, fields, loaded)
        with progress("Tokenizing", num_bytes, show_progress) as advance, pictures or nullcontext():
            if pictures or format_of(files[0]) == "text":
                passages = reading.passages(advance, findings)
                encoded = reading.in_threads(pictures.expanded(passages) if pictures else passages)
            else:
                encoded = on_all_cores(reading.batches(advance), reading.tokenize, findings, num_bytes)
            with closing(encoded):
                facts = unchanged(write_documents(folder, encoded, loaded, dtype))
        facts |= pictures.finish(dtype) if pictures else {}
        # A group of which none was seen belongs to a kind of record that these files do not hold.
        if absent := {name for group in groups if group - unseen for name in group & unseen}:
            facts["absent_fields"] = sorted(absent)
        return facts | {"findings": findings.to_plain()}

    _, identity = cached("files", before, identify)
    key: list[Any] = [
        identity,
        tokenizer_files.digest(),
        astuple(fields),
        sorted(config.allow_dropped),
        read and read.__name__,
    ]
    if processor:  # Paths start from the folder of their file.
        folders = [str(file.absolute().parent) for file in files]
        key.append([processor.digest(), processor.max_pixels, config.fetch_urls, folders])
    while True:
        folder, facts = cached("tokens", key, partial(tokenize, None))
        if not facts:
            folder, facts = cached("tokens", [*key, seq_len], partial(tokenize, seq_len))
        if not processor or (now := stamp_of_files(folder)) == facts["pictures_stamp"]:
            return Corpus(files, folder, **facts)
        key.append(now)  # A picture has changed since.


def _hash(file: Path, advance: Advance) -> str:
    digest = hashlib.sha256()
    try:
        with file.open("rb") as raw:
            while block := raw.read(1 << 20):
                digest.update(block)
                advance(len(block))
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}. Check the file.") from None
    return digest.hexdigest()


@dataclass(frozen=True)
class _Reading:
    """From files, which are all text or all records, to tokens."""

    files: Sequence[Path]
    read: Read
    fields: FieldsConfig
    tokenizer: Tokenizer

    def passages(self, advance: Advance, findings: Findings) -> Iterator[tuple[int, Passage]]:
        """Each with the index of its file."""
        for index, file in enumerate(self.files):
            if format_of(file) == "text":
                passages = text_passages(file, self.tokenizer, advance)
            else:
                reader = self._reader(index, findings)
                passages = reader.passages(reader.records(advance))
            yield from ((index, passage) for passage in passages)

    def in_threads(
        self, passages: Iterator[tuple[int, Passage]]
    ) -> Generator[Iterable[Tokenized], None, None]:
        """Reading, tokenizing and writing each have a thread, so that the tokenizer never waits."""
        with closing(prefetch(_batches(passages))) as batches:
            yield from prefetch(tokenized(batch, self.tokenizer) for batch in batches)

    def batches(self, advance: Advance) -> Iterator[RecordBatch]:
        for index in range(len(self.files)):
            yield from record_batches(index, self._reader(index, Findings()).records(advance))

    def tokenize(self, batch: RecordBatch, findings: Findings) -> Iterator[list[Tokenized]]:
        passages = self._reader(batch.file, findings).passages(batch.records)
        for some in _batches((batch.file, passage) for passage in passages):
            yield list(tokenized(some, self.tokenizer))

    def _reader(self, index: int, findings: Findings) -> FileReader:
        findings.file = index
        return self.read(self.files[index], self.fields, self.tokenizer, findings)


def _batches(passages: Iterator[tuple[int, Passage]]) -> Iterator[list[tuple[int, Passage]]]:
    batch, size = [], 0
    for index, passage in passages:
        batch.append((index, passage))
        size += len(passage.text if passage.ids is None else passage.ids)
        size += 64  # Short passages cost more than their text.
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
