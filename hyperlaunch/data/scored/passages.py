"""Records as the tokens that `transformers` would give a model with a head.

    a text or two    tokenizer(text, text_pair, truncation=True)
    a chat           tokenizer.apply_chat_template(messages)

A corpus expects a label after each input, so every document ends with a spare token that no model sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.conversation import read_conversation
from hyperlaunch.data.corpus.pair_passages import PairReader
from hyperlaunch.data.corpus.passages import EXAMPLE_CHARS, FileReader, Passage, RecordReader, Target
from hyperlaunch.data.records.fields import BadRecord, is_empty, joined, whole_characters
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.scored.backbone import Backbone
from hyperlaunch.data.scored.labels import Classes, label_fields, label_of, names_in_file
from hyperlaunch.data.tokenizer import Tokenizer

# What well-known data sets call their texts. These are read if `data.fields` names none.
_USUAL_NAMES = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("text1", "text2"), ("sentence",)),
)
_CHARS_FOR_A_TOKEN = 32  # More of a very long text is not even tokenized.


class Encoded(NamedTuple):
    ids: list[int]
    num_first: int  # the tokens of type 0. Those of a pair's second text follow.
    is_cut: bool


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, backbone: Backbone) -> None:
        self._tokenizer, self._backbone = tokenizer, backbone
        self._frames = {count: tokenizer.frame(count) for count in (1, 2)}
        self._padding = None if backbone.is_encoder else backbone.pad_token(tokenizer)

    def encode(self, texts: list[str], is_chat: bool = False, limit: int | None = None) -> Encoded:
        """One text or two. The longer of two is cut first. A chat has its frame from the template."""
        frame = self._frames[len(texts)]
        if is_chat and not self._backbone.is_encoder:
            frame = frame._replace(before=(), after=())
        if limit is not None:
            texts = [text[: max(EXAMPLE_CHARS, _CHARS_FOR_A_TOKEN * limit)] for text in texts]
        first, second, *_ = (*(ids.tolist() for ids in self._tokenizer.encode(texts)), [])
        total = len(first) + len(second)
        room = total if limit is None else limit - len(frame.before + frame.between + frame.after)
        if is_cut := total > room:
            shorter, longer = sorted((first, second), key=len)
            del shorter[max(room, 0) // 2 :]
            del longer[max(room, 0) - len(shorter) :]
        if not first and not second:
            return Encoded([], 0, is_cut)
        opening = [*frame.before, *first, *frame.between]
        ids = [*opening, *second, *frame.after]
        while len(ids) > 1 and ids[-1] == self._padding:  # `transformers` takes these for padding.
            ids.pop()
        return Encoded(ids, len(opening) if frame.has_types else len(ids), is_cut)


class _TextReader(RecordReader):
    def __init__(
        self, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings, backbone: Backbone
    ) -> None:
        super().__init__(fields, tokenizer, findings)
        self._encoder, self._backbone = TextEncoder(tokenizer, backbone), backbone

    def encode(
        self, record: Any, second: str = "", as_chat: bool = False, limit: int | None = None
    ) -> Encoded:
        kind, values = self._sorted_out(record, as_chat)
        if kind == "tokens":
            raise BadRecord("the record holds tokens, and a model with a head reads text. Give it the text.")
        if second and kind != "text":
            raise BadRecord("a second text needs a first. Name its field with data.fields.text=NAME.")
        if kind == "text":
            texts = [joined(values["text"], "text"), *filter(None, [second])]
        elif kind == "completion":
            texts = [self._completion(0, values).text]
        else:
            conversation = read_conversation(record, values, self._fields, self._findings)
            chat = self._tokenizer.chat(with_tools="tools" in conversation.variables)
            texts = [whole_characters(chat.whole(conversation, self._findings))]
        return self._encoder.encode(texts, kind.startswith("chat"), limit)

    def passage(self, line: int, text: Encoded, label: int) -> Passage:
        """What comes before the first counted token may be shared in a tree. An encoder can share nothing."""
        length = len(text.ids)
        counted = [(1 if self._backbone.is_encoder else length, length + 1)]
        ids, target = np.array([*text.ids, 0]), Target(label, text.num_first)
        return Passage(line, "", counted, framed=False, ids=ids, target=target)


@dataclass(frozen=True)
class _ReadScored:
    backbone: Backbone

    @property
    def __name__(self) -> str:
        """For the key of the cache."""
        return repr(self)


@dataclass(frozen=True)
class ReadLabelled(_ReadScored):
    labels: tuple[str, ...]
    seq_len: int

    def __call__(
        self, file: Path, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings
    ) -> FileReader:
        limit, limit_name = self.seq_len, f"train.seq_len={self.seq_len}"
        if (most := self.backbone.most_tokens or limit) < limit:
            limit, limit_name = most, f"the model's {most} positions"
        reader = _TextReader(fields, tokenizer, findings, self.backbone)
        classes = Classes(self.labels, names_in_file(file, fields))
        of_second, of_label = fields.text_pair or ("text_pair",), label_fields(fields)
        is_named = fields.text or fields.text_pair or fields.prompt or fields.completion or fields.messages
        usual = () if is_named else _USUAL_NAMES

        def passages_of(line: int, record: Any) -> Iterator[Passage]:
            label = classes.number_of(label_of(record, fields))
            if label is None:
                return findings.note("a record is dropped, as its ClassLabel is -1, which stands for none.")
            findings.unseen.difference_update(record)
            record = _with_our_names(record, usual)
            if fields.text_pair and record.keys().isdisjoint(of_second):
                raise BadRecord(f"the record has no field {of_second[0]}. Check data.fields.text_pair.")
            second = joined([record[name] for name in of_second if record.get(name) is not None], "text_pair")
            others = {name: x for name, x in record.items() if name not in (*of_second, *of_label)}
            text = reader.encode(others, second, limit=limit)
            if text.is_cut:
                findings.note(f"a text is cut short at {limit_name}.")
            if not text.ids:
                return findings.note("a record is dropped, as its text gives no token.")
            yield reader.passage(line, text, label)

        wanted = [*reader.wanted, *of_second, *of_label, *(name for names in usual for name in names)]
        return FileReader(file, fields, findings, wanted, passages_of)


def _with_our_names(record: dict[str, Any], usual: tuple[tuple[str, ...], ...]) -> dict[str, Any]:
    if all(is_empty(record.get(name)) for name in ("text", "prompt", "messages")):
        for names in usual:
            if all(name in record for name in names):
                ours = dict(zip(names, ("text", "text_pair"), strict=False))
                return {ours.get(name, name): x for name, x in record.items() if name not in ours.values()}
    return record


class ReadScoredPairs(_ReadScored):
    def __call__(
        self, file: Path, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings
    ) -> FileReader:
        ours = replace(fields, prompt=("prompt",), completion=("completion",))
        reader, most = _TextReader(ours, tokenizer, findings, self.backbone), self.backbone.most_tokens
        pairs = PairReader(fields, findings, reader.wanted, needs_prompt=False)

        def passages_of(line: int, record: Any) -> Iterator[Passage]:
            records, is_chat = pairs.split(record)
            texts = [reader.encode(each, as_chat=is_chat) for each in records]
            if not all(text.ids for text in texts):
                findings.note("a pair is dropped, as one of its texts gives no token.")
            elif most and any(len(text.ids) > most for text in texts):
                findings.note(f"a pair is dropped, as a text is longer than the model's {most} positions.")
            else:
                for number, text in enumerate(texts):
                    yield reader.passage(line, text, label=0)._replace(continues_record=number > 0)

        return FileReader(file, fields, findings, pairs.wanted, passages_of)
