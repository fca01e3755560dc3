"""Files as passages: the texts to tokenize, with the parts that count towards the loss."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.config import migrations
from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.conversation import CHAT_FIELDS, ends_in_answer, holds_messages, read_conversation
from hyperlaunch.data.chat.render import Span
from hyperlaunch.data.records.fields import (
    BadRecord,
    FieldNames,
    Values,
    is_empty,
    joined,
    parsed,
    parsed_list,
    shown_name,
    whole_characters,
)
from hyperlaunch.data.records.findings import Findings, NeedsSeqLen
from hyperlaunch.data.records.media import MEDIA_FIELDS, is_media_field
from hyperlaunch.data.records.pictures import (
    PLACEHOLDER,
    filled,
    is_picture_field,
    lacks_picture,
    listed_pictures,
    match_pictures,
    picture_fields,
)
from hyperlaunch.data.records.table_rows import TableRows
from hyperlaunch.data.records.token_ids import MASK_FIELDS, PADDING_FIELD, read_token_ids
from hyperlaunch.data.sources.formats import COLUMNAR, format_of, place
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.data.sources.text import Advance, read_text
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError

PASSAGE_CHARS = 1 << 14
EXAMPLE_CHARS = 1 << 19
"""A chat, or a prompt with its completion, is tokenized whole up to this length."""
# Tokenizers start a new word at these places, so the parts give the tokens of the whole.
_CUTS = (re.compile(r"(?<=[^\W_])(?= [^\W\d_])"), re.compile(r"(?<=\S\n)(?=[^\W_])"))
LIKE_MESSAGES = re.compile(r"\[\s*\{\s*['\"](role|content|from)['\"]\s*:")
_PROSE = re.compile(r"[^\W\d]\S* [^\W\d]\S* [^\W\d]")
# Fields that say where a record comes from, and not what to learn from it. All others are used or reported.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|index|uid|uuid|hash|url|source|meta|metadata|date|timestamp|language|lang|license)"
    r"|category|dataset|split|topic|tags?|__index_level_\d+__",
    re.IGNORECASE,
)
# Unpaired preferences, as TRL and LLaMA-Factory spell them: the field that is false for a bad answer.
_VERDICTS = {"label": ("completion", "chat of prompt"), "kto_tag": ("chat",)}


class Target(NamedTuple):
    """Of a text that a head scores."""

    label: int
    num_first: int  # its tokens of type 0, which those of a pair's second text follow


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    line: int
    text: str
    counted: Sequence[Span] | None = None  # None: all of it
    framed: bool = True  # by the tokenizer's opening and closing tokens
    last: bool = True
    continues_record: bool = False  # a further document of the record that gave the one before
    ids: np.ndarray | None = None  # in place of the text; `counted` then counts tokens, not characters
    pictures: Sequence[Any] = ()  # what the record says of the picture of each placeholder in the text
    prompt: bytes | None = None  # a prompt's record, as JSON. A prompt gets no closing token.
    target: Target | None = None  # with `ids`, which the reader has made from text


class _Remark(str):
    """In place of a record: what is noted of a line that is none."""


@dataclass(frozen=True)
class FileReader:
    """Reads a file of records in two stages, so that the second may run in another process."""

    file: Path
    fields: FieldsConfig
    findings: Findings
    wanted: Sequence[str]
    passages_of: Callable[[int, Any], Iterable[Passage]]  # a record, given its line
    reads_all: bool = False  # also the columns of a table that are not `wanted`

    def records(self, advance: Advance) -> Iterator[tuple[int, Any]]:
        remarks: list[tuple[int, Any]] = []
        wanted = () if self.reads_all and format_of(self.file) in COLUMNAR else self.wanted
        for record in read_records(
            self.file, wanted, advance, lambda line, text: remarks.append((line, _Remark(text)))
        ):
            yield from remarks
            remarks.clear()
            yield record
        yield from remarks

    def passages(self, records: Iterable[tuple[int, Any]]) -> Iterator[Passage]:
        rows = TableRows(self.fields, self.findings) if format_of(self.file) in COLUMNAR else None
        for line, record in records:
            self.findings.start_record(line)
            try:
                if type(record) is _Remark:
                    self.findings.note(str(record))
                else:
                    yield from self.passages_of(line, rows.record(record) if rows else record)
            except BadRecord as error:
                raise InputError(f"{place(self.file, line)}: {error}") from None


def read_samples(file: Path, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings) -> FileReader:
    reader = RecordReader(fields, tokenizer, findings)
    return FileReader(file, fields, findings, reader.wanted, reader.passages)


def text_passages(file: Path, tokenizer: Tokenizer, advance: Advance) -> Iterator[Passage]:
    return split_text(1, _ended(read_text(file, advance)), tokenizer)


class RecordReader:
    def __init__(self, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings) -> None:
        self._fields, self._tokenizer, self._findings = fields, tokenizer, findings
        self._names = FieldNames(fields)
        text, prompt, completion, messages, ids = (
            self._names.of.get(part, ()) for part in ("text", "prompt", "completion", "messages", "input_ids")
        )
        beside_ids = (fields.labels, PADDING_FIELD, *MASK_FIELDS) if ids else ()
        self.wanted = [*self._names.all, fields.system, *CHAT_FIELDS, *beside_ids, *MEDIA_FIELDS, *_VERDICTS]
        self.wanted += fields.images
        # For each kind of record, the fields that need no report.
        self._settled = {
            "text": {*text},
            "tokens": {*ids, *beside_ids},
            "completion": {*prompt, *completion},
            "chat of prompt": {*prompt, *completion, fields.system, *CHAT_FIELDS},
            "chat": {*messages, fields.system, *CHAT_FIELDS},
        }

    def _sorted_out(self, record: Any, as_chat: bool) -> tuple[str, Values]:
        """The record's kind and its parts. Any other field is reported."""
        values = self._names.filled_values(record)
        kind = "chat of prompt" if as_chat else self._kind(values)
        if self._findings.unseen:
            self._findings.unseen.difference_update(record)
        if not self._settled[kind].issuperset(record):
            self._report_unused(record, kind)
        return kind, values

    def passages(self, line: int, record: Any, as_chat: bool = False) -> Iterable[Passage]:
        kind, values = self._sorted_out(record, as_chat)
        self._check_verdict(record, kind)
        placeholder = self._findings.placeholder
        listed = listed_pictures(record, self._fields) if placeholder else []
        if listed and kind == "tokens":
            raise BadRecord("tokens cannot have pictures beside them. Give the record messages or a text.")
        if listed and kind == "text":
            return [self._text_with_pictures(line, joined(values["text"], "text"), listed)]
        if kind == "text":
            return split_text(line, [joined(values["text"], "text")], self._tokenizer)
        if kind == "tokens":
            ids, counted = read_token_ids(record, self._names.of["input_ids"][0], self._fields.labels)
            return [Passage(line, "", counted, framed=False, ids=ids)]
        if kind == "completion":
            return in_parts([self._completion(line, values)], self._tokenizer)
        conversation = read_conversation(record, values, self._fields, self._findings)
        chat = self._tokenizer.chat(with_tools="tools" in conversation.variables)
        pictures = match_pictures(conversation.messages, listed) if placeholder else []
        texts = chat.texts(conversation, self._findings, self._fits) or [("", [])]
        whole = [
            Passage(line, whole_characters(text), spans, framed=False, continues_record=at > 0)
            for at, (text, spans) in enumerate(texts)
        ]
        if pictures and placeholder:  # A text may end before the chat does.
            return [each._replace(pictures=pictures[: each.text.count(placeholder)]) for each in whole]
        return in_parts(whole, self._tokenizer)

    def _text_with_pictures(self, line: int, text: str, listed: list[Any]) -> Passage:
        placeholder = self._findings.placeholder or ""
        text = text if PLACEHOLDER in text else PLACEHOLDER * len(listed) + text
        pictures = filled([None] * text.count(PLACEHOLDER), listed)
        framed = self._tokenizer.chat().picture_text.strip() if self._tokenizer.templates else ""
        first, *rest = text.split(PLACEHOLDER)
        text, counted = first, [(0, len(first))]
        for part in rest:
            text += framed if framed.count(placeholder) == 1 else placeholder
            counted.append((len(text), len(text) + len(part)))
            text += part
        if text.count(placeholder) != len(pictures):
            raise BadRecord(
                f"{placeholder} stands for no picture. Write {PLACEHOLDER} where each one belongs."
            )
        return Passage(line, text, counted, pictures=pictures)

    def _fits(self, prompt: str) -> bool:
        if self._findings.seq_len is None:
            raise NeedsSeqLen
        return len(next(self._tokenizer.encode([whole_characters(prompt)]))) <= self._findings.seq_len + 1

    def _kind(self, values: Values) -> str:
        if "messages" in values:
            return "chat"
        if "prompt" not in values:
            return "text" if "text" in values else "tokens"
        prompt = values["prompt"][0]
        is_chat = isinstance(prompt, list) or holds_messages(prompt, self._fields)
        answers = not is_chat and ends_in_answer(values["completion"][0], self._fields)
        if (is_chat and isinstance(parsed(prompt), str)) or (answers and not self._fields.as_chat):
            self._findings.note(migrations.MESSAGES_AS_TEXT)
        is_always = self._fields.as_chat or self._findings.placeholder  # Only a template frames a picture.
        return "chat of prompt" if is_always or is_chat or answers else "completion"

    def _check_verdict(self, record: dict, kind: str) -> None:
        for name, kinds in _VERDICTS.items():
            is_bad = kind in kinds and name in record and str(record[name]).lower() == "false"
            if is_bad and not self._fields.completion and not self._fields.messages:
                raise BadRecord(
                    f"{name} is false, which marks a bad answer, and training would teach it. Keep only the "
                    "good records, or remove the field if it means something else."
                )

    def _completion(self, line: int, values: Values) -> Passage:
        prompt, completion = joined(values["prompt"], "prompt"), joined(values["completion"], "completion")
        ends_a_sentence = prompt.endswith((".", "?", "!")) and completion[:1].strip()
        if ends_a_sentence or (prompt[-1:].islower() and completion[:1].isupper()):
            self._findings.note(
                "the completion follows the prompt's last sentence with nothing between them. If they are a "
                "question and its answer, set data.fields.as_chat=true."
            )
        if prompt and not completion and self._tokenizer.closing:
            self._findings.note("a completion is empty, which teaches the model to say nothing.")
        if LIKE_MESSAGES.match(prompt):
            parsed_list(prompt)  # It refuses messages that are broken.
        text = prompt + completion
        return Passage(line, text, [(len(prompt), len(text))], framed=bool(text))

    def _report_unused(self, record: dict, kind: str) -> None:
        settled = self._settled[kind]
        takes_pictures = bool(self._findings.placeholder)
        used = picture_fields(record, self._fields) if takes_pictures else ()
        for name, value in record.items():
            occurrence = self._findings.file, kind, name
            if occurrence in self._findings.tried:
                settled.add(name)
            if name in settled or name in used or is_empty(value):
                continue
            if takes_pictures and (name in self._fields.images or lacks_picture(name, value)):
                continue
            is_link_beside_text = kind == "text" and "_url" in name  # as in a crawl of the web
            if takes_pictures and is_picture_field(name, value):
                self._findings.unused(f"the field {shown_name(name)}")
            elif is_media_field(name, value) and not is_link_beside_text:
                self._findings.dropped_media(f"the field {shown_name(name)}", name)
            else:
                self._findings.tried.add(occurrence)
                if name == "input_ids" and name in self._names.of:
                    self._findings.note(
                        "the text is tokenized again, and input_ids is not used. To train on those tokens, "
                        "set data.fields.input_ids=input_ids."
                    )
                elif name == "rejected" and "chosen" in record:
                    self._findings.note(
                        "the record has a pair of answers. To train on it, use objective=dpo."
                    )
                elif not _BOOKKEEPING.fullmatch(name) or _is_prose(value):
                    self._findings.unused(f"the field {shown_name(name)}")


def _is_prose(value: Any) -> bool:
    """A field named `source` may hold the name of a corpus, or the sentence to translate."""
    return isinstance(value, str) and _PROSE.match(value) is not None


def in_parts(examples: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Long examples are divided as texts are. Each part has the spans that reach into it."""
    for whole in examples:
        if len(whole.text) <= EXAMPLE_CHARS:
            yield whole
            continue
        at = 0
        for part in split_text(whole.line, [whole.text], tokenizer):
            end = at + len(part.text)
            spans = [
                (max(a, at) - at, min(b, end) - at) for a, b in whole.counted or () if a < end and b > at
            ]
            yield part._replace(counted=spans, framed=whole.framed, continues_record=whole.continues_record)
            at = end + (whole.text.startswith(" ", end) and tokenizer.adds_space)


def _ended(blocks: Iterable[str]) -> Iterator[str]:
    """A text file ends with a newline, whether or not its editor wrote one."""
    block = "\n"
    for block in blocks:
        yield block
    if not block.endswith("\n"):
        yield "\n"


def split_text(line: int, blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Parts of bounded length: a tokenizer takes one core and far more memory than the text for each."""
    text = ""
    for block in blocks:
        text, at = text + block, 0
        while len(text) - at > 2 * PASSAGE_CHARS + 1:
            end = at + 2 * PASSAGE_CHARS
            cuts = (pattern.search(text, at + PASSAGE_CHARS, end) for pattern in _CUTS)
            end = next((cut.start() for cut in cuts if cut), end)
            yield Passage(line, text[at:end], last=False)
            at = end + (text.startswith(" ", end) and tokenizer.adds_space)
        text = text[at:]
    yield Passage(line, text, framed=bool(text))
