"""Tokenized passages joined into documents, and the files that hold them.

tokens      every document, one after another
ignored     a byte for each token: 1 where the loss leaves it out
documents   a `DOCUMENT` for each
prompts     where the documents are prompts, a line of JSON for each: its messages and its other fields
prompt_ends for each of those lines, the byte at which it ends
targets     where a head scores the documents, a `TARGET` for each
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.chat.render import Span
from hyperlaunch.data.corpus.passages import Passage, Target
from hyperlaunch.data.tokenizer import Tokenizer

DOCUMENT = np.dtype(
    [
        *(("start", "<i8"), ("length", "<i8"), ("first", "<i4"), ("last", "<i4")),
        *(("record", "<i8"), ("file", "<u4"), ("line", "<u4")),
    ]
)
"""`first` and `last` are the offsets of an example's counted labels: 0 if it has none, `TEXT` in text.

`record` counts the records of all the files from 0. A text file is one; a chat may give several documents.
"""
TEXT = -1
PROMPTS = "prompts"
TARGET = np.dtype([(name, "<i4") for name in Target._fields])


class Tokenized(NamedTuple):
    """All that is needed of a passage once it has its tokens. `Passage` explains the flags."""

    file: int
    line: int
    ids: np.ndarray
    counted: Sequence[Span] | None  # in tokens
    counts_its_start: bool  # so its first span may go on from the passage before
    is_closed: bool  # by its author, with the end token
    has_text: bool
    framed: bool
    last: bool
    continues_record: bool
    prompt: bytes | None
    target: Target | None


def tokenized(batch: Sequence[tuple[int, Passage]], tokenizer: Tokenizer) -> Iterator[Tokenized]:
    """Each passage comes with the index of its file. The tokenizer works at once, and the rest is lazy."""

    def of(numbered: tuple[int, Passage], ids: np.ndarray) -> Tokenized:
        file, passage = numbered
        counted, has_text = passage.counted, passage.ids is None
        counts_its_start = bool(has_text and counted and counted[0][0] == 0)
        is_closed = bool(
            passage.last and passage.framed and tokenizer.closing and tokenizer.is_closed(passage.text, ids)
        )
        if passage.ids is not None:
            ids = passage.ids
        elif counted:
            counted = tokenizer.locate(passage.text, ids, counted)
        flags = counts_its_start, is_closed, has_text, passage.framed, passage.last, passage.continues_record
        return Tokenized(file, passage.line, ids, counted, *flags, passage.prompt, passage.target)

    return map(of, batch, tokenizer.encode([passage.text for _, passage in batch]))


class TokenTooWide(Exception):
    """A record brings a token of its own that the type of the file cannot hold."""


def write_documents(
    folder: Path, encoded: Iterable[Iterable[Tokenized]], tokenizer: Tokenizer, dtype: str
) -> dict[str, Any]:
    """Fill `folder`, and return the fields of a `Corpus`."""
    joiner = _Joiner(tokenizer, dtype)
    # One digest for each stream, so that the size of a batch leaves no trace.
    digests = {name: hashlib.sha256() for name in ("tokens", "ignored", "documents")}
    num_documents, largest = 0, (0, 0)
    # The special tokens that are not yet known to be counted. The last entry stands for any higher id.
    awaited = np.zeros(tokenizer.size + 1, bool)
    awaited[list(tokenizer.specials.values())] = True
    with ExitStack() as stack:
        out = {name: stack.enter_context((folder / name).open("wb")) for name in digests}
        prompts, ends = (stack.enter_context((folder / x).open("wb")) for x in (PROMPTS, "prompt_ends"))
        target_file = stack.enter_context((folder / "targets").open("wb"))
        for batch in encoded:
            base = joiner.end
            tokens, gaps, documents = joiner.join(batch)
            if len(tokens) and tokens.max() > largest[0]:
                largest = (int(tokens.max()), base + int(tokens.argmax()))
            out["tokens"].write(tokens.data)
            digests["tokens"].update(tokens.data)
            ignored = np.zeros(len(tokens), np.uint8)
            if gaps:  # else a hole in the file, which reads as zeros and takes no room
                for a, b in gaps:
                    if a < base:  # in a document that began in an earlier batch
                        out["ignored"].seek(a)
                        out["ignored"].write(b"\1" * (min(b, base) - a))
                        a, b = base, max(b, base)
                    ignored[a - base : b - base] = 1
                out["ignored"].seek(base)
                out["ignored"].write(ignored.data)
                digests["ignored"].update(np.array(gaps, "<i8").tobytes())
            specials = np.flatnonzero(awaited.take(tokens, mode="clip"))
            specials = specials[(ignored[specials] == 0) & ~np.isin(specials + base, documents["start"])]
            awaited[tokens[specials]] = False
            out["documents"].write(documents.tobytes())
            digests["documents"].update(documents["length"].tobytes())
            num_documents += len(documents)
            for record in joiner.take_prompts():
                prompts.write(record + b"\n")
                ends.write(prompts.tell().to_bytes(8, "little"))
                digests.setdefault(PROMPTS, hashlib.sha256()).update(record)
            if targets := joiner.take_targets():
                target_file.write(targets)
                digests.setdefault("targets", hashlib.sha256()).update(targets)
        out["ignored"].truncate(joiner.end)
    return {
        "digest": digest_of([digest.hexdigest() for digest in digests.values()]),
        "dtype": dtype,
        "num_tokens": joiner.end,
        "num_documents": num_documents,
        "num_records": joiner.num_records,
        "has_text": joiner.has_text,
        "largest_token": largest[0],
        "largest_at": largest[1],
        "closed": joiner.closed,
        "tokenizer_size": tokenizer.size,
        "counted_specials": {
            token: index for token, index in tokenizer.specials.items() if not awaited[index]
        },
    }


class _Joiner:
    """`start` and `end` bound the document under way, which may go on in the next batch."""

    def __init__(self, tokenizer: Tokenizer, dtype: str) -> None:
        self._dtype = dtype
        self._opening = np.array(tokenizer.opening, np.int64)
        self._closing = np.array(tokenizer.closing, np.int64)
        self.start = self.end = self.num_records = 0
        self.closed, self.has_text = True, False
        self._spans: list[Span] = []
        self._prompts: list[bytes] = []
        self._targets: list[Target] = []

    def take_targets(self) -> bytes:
        """Those of the documents that have ended since the last call."""
        targets, self._targets = self._targets, []
        return np.array(targets, "<i4").tobytes()

    def take_prompts(self) -> list[bytes]:
        """The records of the prompts that have ended since the last call."""
        prompts, self._prompts = self._prompts, []
        return prompts

    def join(self, batch: Iterable[Tokenized]) -> tuple[np.ndarray, list[Span], np.ndarray]:
        """The batch's tokens, the stretches that are not counted, and the documents that end in it."""
        opening, closing = self._opening, self._closing
        parts: list[np.ndarray] = []
        gaps: list[Span] = []
        documents = []

        def add(ids: np.ndarray) -> None:
            parts.append(ids)
            self.end += len(ids)

        for passage in batch:
            ids = passage.ids
            # Text that was framed by its author gets no second frame.
            if passage.framed and self.end == self.start and len(opening) and opening[0] not in ids[:1]:
                add(opening)
            if not passage.has_text and ids.max(initial=0) > np.iinfo(self._dtype).max:
                raise TokenTooWide
            self.has_text |= passage.has_text or passage.target is not None
            if passage.target is not None:
                self._targets.append(passage.target)
            spans = [(self.end + a, self.end + b) for a, b in passage.counted or ()]
            # A span that was divided between two parts is one again.
            if passage.counts_its_start and self._spans and self._spans[-1][1] == self.end:
                spans[0] = (self._spans.pop()[0], spans[0][1])
            self._spans += spans
            add(ids)
            if not passage.last:
                continue
            text_end = self.end
            if passage.prompt is not None:
                self._prompts.append(passage.prompt)
            elif passage.framed and not len(closing):
                self.closed = False
            elif passage.framed and not passage.is_closed:
                add(closing)
            labels = (TEXT, TEXT)
            if passage.counted is not None:
                labels = self._count([*self._spans, (text_end, self.end)], gaps)
                self._spans = []
            self.num_records += not passage.continues_record
            where = (self.num_records - 1, passage.file, passage.line)
            documents.append((self.start, self.end - self.start, *labels, *where))
            self.start = self.end
        tokens = np.concatenate(parts, dtype=self._dtype, casting="unsafe")
        return tokens, gaps, np.array(documents, DOCUMENT)

    def _count(self, spans: list[Span], gaps: list[Span]) -> tuple[int, int]:
        """Add what lies around `spans` to `gaps`. Returns the offsets of the first and the last label."""
        # A document's first token is nobody's label.
        spans = [(first, b) for a, b in spans if (first := max(a, self.start + 1)) < b]
        gaps += zip([self.start, *(b for _, b in spans)], [*(a for a, _ in spans), self.end], strict=True)
        return (spans[0][0] - self.start, spans[-1][1] - 1 - self.start) if spans else (0, 0)
