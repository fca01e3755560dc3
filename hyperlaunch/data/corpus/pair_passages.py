"""Files of pairs as passages. A pair gives two documents: its prompt with each of its answers."""

from collections.abc import Iterator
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


def read_pairs(file: Path, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings) -> FileReader:
    reader = RecordReader(
        replace(fields, prompt=("prompt",), completion=("completion",)), tokenizer, findings
    )
    own = [*prompt_fields(fields), fields.chosen, fields.rejected]
    wanted = [*own, *(name for name in reader.wanted if name not in ("prompt", "completion"))]

    def passages_of(line: int, record: Any) -> Iterator[Passage]:
        pair = read_pair(record, fields, findings)
        findings.unseen.difference_update(record)
        if is_blank(pair.chosen, fields) or is_blank(pair.rejected, fields):
            findings.note("a pair is dropped, as one of its answers is empty.")
        elif pair.chosen == pair.rejected:
            findings.note("a pair is dropped, as its two answers are equal.")
        else:
            others = {name: value for name, value in record.items() if name not in own}
            for name in ("prompt", "completion"):
                if not is_empty(others.get(name)):
                    findings.unused(f"the field {name}")
            yield from _passages(reader, line, others | {"prompt": pair.prompt}, pair[1:])

    return FileReader(file, fields, findings, wanted, passages_of)


def _passages(reader: RecordReader, line: int, record: dict[str, Any], answers: Any) -> Iterator[Passage]:
    for number, answer in enumerate(answers):
        is_chat = isinstance(record["prompt"], str) and any(isinstance(each, list) for each in answers)
        passages = list(reader.passages(line, record | {"completion": answer}, as_chat=is_chat))
        if sum(passage.last for passage in passages) > 1:
            raise BadRecord(
                "an answer has several turns, of which the chat template rewrites the earlier ones. Move "
                "those into the prompt."
            )
        if passages[0].pictures and (holds_picture(answer) or PLACEHOLDER in str(answer)):
            raise BadRecord("an answer of the pair has a picture. Move it into the prompt.")
        yield from (passage._replace(continues_record=number > 0) for passage in passages)
