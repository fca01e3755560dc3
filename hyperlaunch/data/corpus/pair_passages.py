"""Files of pairs as passages. A pair gives two documents: its prompt with each of its answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.corpus.passages import FileReader, Passage, RecordReader
from hyperlaunch.data.records.fields import BadRecord, is_empty
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.records.pairs import is_blank, prompt_fields, read_pair
from hyperlaunch.data.records.pictures import PLACEHOLDER, holds_picture
from hyperlaunch.data.tokenizer import Tokenizer


class PairReader:
    """Turns a pair into two records of a prompt and a completion. `of_records` are the fields of those."""

    def __init__(
        self, fields: FieldsConfig, findings: Findings, of_records: Sequence[str], needs_prompt: bool = True
    ) -> None:
        self._fields, self._findings, self._needs_prompt = fields, findings, needs_prompt
        self._own = [*prompt_fields(fields), fields.chosen, fields.rejected]
        self.wanted = [*self._own, *(name for name in of_records if name not in ("prompt", "completion"))]

    def split(self, record: Any) -> tuple[list[dict[str, Any]], bool]:
        """The records, of which a dropped pair has none, and whether a plain prompt begins a chat."""
        fields, findings = self._fields, self._findings
        prompt, *answers = read_pair(record, fields, findings, self._needs_prompt)
        findings.unseen.difference_update(record)
        if any(is_blank(answer, fields) for answer in answers):
            findings.note("a pair is dropped, as one of its answers is empty.")
            return [], False
        if answers[0] == answers[1]:
            findings.note("a pair is dropped, as its two answers are equal.")
            return [], False
        others = {name: value for name, value in record.items() if name not in self._own}
        for name in ("prompt", "completion"):
            if not is_empty(others.get(name)):
                findings.unused(f"the field {name}")
        is_chat = isinstance(prompt, str) and any(isinstance(answer, list) for answer in answers)
        return [others | {"prompt": prompt, "completion": answer} for answer in answers], is_chat


def read_pairs(file: Path, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings) -> FileReader:
    reader = RecordReader(
        replace(fields, prompt=("prompt",), completion=("completion",)), tokenizer, findings
    )
    pairs = PairReader(fields, findings, reader.wanted)

    def passages_of(line: int, record: Any) -> Iterator[Passage]:
        return _passages(reader, line, *pairs.split(record))

    return FileReader(file, fields, findings, pairs.wanted, passages_of)


def _passages(reader: RecordReader, line: int, records: list[dict], is_chat: bool) -> Iterator[Passage]:
    for number, record in enumerate(records):
        passages, answer = list(reader.passages(line, record, as_chat=is_chat)), record["completion"]
        if sum(passage.last for passage in passages) > 1:
            raise BadRecord(
                "an answer has several turns, of which the chat template rewrites the earlier ones. Move "
                "those into the prompt."
            )
        if passages[0].pictures and (holds_picture(answer) or PLACEHOLDER in str(answer)):
            raise BadRecord("an answer of the pair has a picture. Move it into the prompt.")
        yield from (passage._replace(continues_record=number > 0) for passage in passages)
