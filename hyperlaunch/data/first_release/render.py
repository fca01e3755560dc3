"""How release 0.1.0 rendered records, faults included. Nothing is trained on it.

Its checkpoints hold only a fingerprint of the tokens. Rendering the files that way once more is how a resume
tells the same files from other ones. What this module gives must therefore never change.
"""

import json
from collections.abc import Iterable, Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.conversation import ROLES
from hyperlaunch.data.chat.render import Span
from hyperlaunch.data.chat.template import ANSWER, PROBE, QUESTION, Message, Template, Variables
from hyperlaunch.data.chat.turns import first_token
from hyperlaunch.data.corpus import passages
from hyperlaunch.data.corpus.passages import Passage, in_parts, split_text
from hyperlaunch.data.records.fields import BadRecord, FieldNames, Values, joined, whole_characters
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.sources.formats import format_of
from hyperlaunch.data.sources.records import read_records
from hyperlaunch.data.sources.text import Advance
from hyperlaunch.data.tokenizer import ByteTokenizer, JsonTokenizer, Tokenizer
from hyperlaunch.data.tokenizer_files import TokenizerFiles
from hyperlaunch.errors import InputError

_BYTES_TEMPLATE = (
    r"{% for message in messages %}{{ message.role + ': ' + message.content + '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


class Files(TokenizerFiles):
    def digest(self) -> str:
        return f"0.1.0 {super().digest()}"

    def chat_templates(self) -> dict[str, tuple[str, str]]:
        if self.template or self._beside("chat_template.jinja"):
            return super().chat_templates()
        if self.main is None:
            return {"default": (_BYTES_TEMPLATE, "data.tokenizer=bytes")}
        return self.templates_in("tokenizer_config.json") | self.templates_in("chat_template.json")

    def listed_tokens(self) -> dict[int, dict[str, Any]]:
        return super().listed_tokens() if self.config().get("added_tokens_decoder") else {}

    def special_tokens(self) -> list[dict[str, Any]]:
        return []

    def _token_settings(self) -> dict[str, Any]:
        config = {name: value for name, value in self.config().items() if value is not None}
        return (
            self.read_json(self._beside("special_tokens_map.json")) | config | {"extra_special_tokens": None}
        )


class _Tokenizer(JsonTokenizer):
    def is_closed(self, text: str, ids: np.ndarray) -> bool:
        return self.closing[-1] in ids[-1:]


def load_tokenizer(files: TokenizerFiles) -> Tokenizer:
    return ByteTokenizer(files) if files.main is None else _Tokenizer(files)


def read_passages(
    file: Path, fields: FieldsConfig, tokenizer: Tokenizer, advance: Advance, findings: Findings
) -> Iterator[Passage]:
    if format_of(file) == "text":
        yield from passages.read_passages(file, fields, tokenizer, advance)
        return
    names, reader = FieldNames(fields), _Reader(fields, tokenizer)
    for line, record in read_records(file, [*names.all, "tools"], advance):
        try:
            yield from reader.passages(line, names.values(record), record.get("tools"))
        except (BadRecord, LookupError, TypeError, AttributeError, ValueError):
            raise InputError(f"{file}: release 0.1.0 refused record {line}.") from None


class _Reader:
    def __init__(self, fields: FieldsConfig, tokenizer: Tokenizer) -> None:
        self._fields, self._tokenizer = fields, tokenizer
        self._chat: _Chat | None = None

    def passages(self, line: int, values: Values, tools: Any) -> Iterable[Passage]:
        if "messages" in values:
            context, rest = [], self._messages(values["messages"])
        elif "prompt" not in values:
            return split_text(line, [joined(values["text"], "text")], self._tokenizer)
        elif isinstance(values["prompt"][0], list):
            context, rest = self._messages(values["prompt"]), self._messages(values["completion"])
        else:
            prompt = joined(values["prompt"], "prompt")
            text = prompt + joined(values["completion"], "completion")
            return in_parts([Passage(line, text, [(len(prompt), len(text))], bool(text))], self._tokenizer)
        turns = [
            at for at, m in enumerate(rest, len(context)) if m["role"] == "assistant" and m.get("weight", 1)
        ]
        self._chat = self._chat or _Chat(self._tokenizer)
        texts = self._chat.texts(context + rest, turns, {"tools": _parsed(tools) or None}) or [("", [])]
        whole = [Passage(line, whole_characters(text), spans, framed=False) for text, spans in texts]
        return in_parts(whole, self._tokenizer)

    def _messages(self, lists: list) -> list[Message]:
        messages = []
        for raw in (raw for given in lists for raw in _parsed(given)):
            message = {name: value for name, value in raw.items() if value is not None}
            role, content = message.pop(self._fields.role), message.pop(self._fields.content, "")
            parts = content if isinstance(content, list) else [content]
            if isinstance(content, list):
                parts = [part["text"] if isinstance(part, dict) else part for part in content]
            text = "".join(joined([part], "content") for part in parts)
            messages.append(message | {"role": ROLES[str(role).strip().lower()], "content": text})
        return messages


class _Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._render = Template(*tokenizer.templates["default"], tokenizer.files.named_tokens()).render
        self._prompts = self._render([QUESTION], {}, True) != self._render([QUESTION], {})
        after = self._render([QUESTION, ANSWER], {}).partition(PROBE)[2]
        at, end_of_turn = first_token(after, tokenizer.specials)
        self._trailer = after[at + len(end_of_turn) :]

    def texts(
        self, messages: list[Message], turns: list[int], tools: Variables
    ) -> list[tuple[str, list[Span]]]:
        texts: list[tuple[str, list[Span]]] = []
        for index in reversed(turns):
            text = self._render(messages[: index + 1], tools)
            through = text.removesuffix(self._trailer)
            if not (texts and texts[0][0].startswith(through)):
                texts.insert(0, (text, []))
            texts[0][1].insert(0, (self._start(messages[:index], tools, through), len(through)))
        return texts

    def _start(self, before: list[Message], tools: Variables, through: str) -> int:
        if self._prompts and before and through.startswith(prompt := self._render(before, tools, True)):
            return len(prompt)
        header = self._render([*before, ANSWER], tools).partition(PROBE)[0]
        return len(commonprefix([header, through]))  # noqa: RUF071


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value else value
