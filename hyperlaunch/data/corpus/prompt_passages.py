"""Files of prompts as passages. A prompt is a document that is left open, with its record beside it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.cache import digest_of
from hyperlaunch.data.chat.conversation import CHAT_FIELDS, Conversation, holds_messages, read_prompt
from hyperlaunch.data.corpus.passages import LIKE_MESSAGES, FileReader, Passage, in_parts
from hyperlaunch.data.records.fields import (
    BadRecord,
    is_empty,
    joined,
    parsed_list,
    shown,
    shown_name,
    whole_characters,
)
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.records.media import is_media_field
from hyperlaunch.data.records.pictures import IN_MESSAGE, listed_pictures, match_pictures, picture_fields
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import did_you_mean

ANSWER = "answer"
"""The column that has a record's own answer, wherever the record keeps it."""


@dataclass(frozen=True)
class ReadPrompts:
    """With `are_chats`, a text is the user's message. Each chat gets `tools` beside its own."""

    are_chats: bool = False
    tools: Sequence[dict[str, Any]] = ()

    @property
    def __name__(self) -> str:
        """For the key of the cache."""
        return f"read_prompts {digest_of(self.are_chats, self.tools)}"

    def __call__(
        self, file: Path, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings
    ) -> FileReader:
        reader = _PromptReader(self, fields, tokenizer, findings)
        wanted = [*reader.names, *fields.completion, ANSWER, fields.system, *CHAT_FIELDS, *fields.images]
        return FileReader(file, fields, findings, wanted, reader.passages, reads_all=True)


class _PromptReader:
    def __init__(
        self, options: ReadPrompts, fields: FieldsConfig, tokenizer: Tokenizer, findings: Findings
    ) -> None:
        self._options, self._fields, self._tokenizer, self._findings = options, fields, tokenizer, findings
        named = [names for names in (fields.prompt, fields.messages) if names]
        self._choices = named or [("prompt",), ("messages",)]
        self.names = [name for names in self._choices for name in names]

    def passages(self, line: int, record: Any) -> Iterator[Passage]:
        names = self._prompt_fields(record)
        self._findings.unseen.difference_update(record)
        values = [record[name] for name in names if not is_empty(record.get(name))]
        if not values:
            self._findings.note("a prompt is dropped, as it is empty.")
            return
        is_of_messages = names == (self._fields.messages or ("messages",))
        if isinstance(values[0], str) and (is_of_messages or LIKE_MESSAGES.match(values[0])):
            parsed_list(values[0])  # It refuses messages that are broken.
        columns = self._columns(record, names)
        if self._is_chat(values[0], record):
            conversation = read_prompt(record, values, self._fields, self._findings)
            if answer := self._take_last_answer(conversation):
                columns.setdefault(ANSWER, answer)
            passage, kept = self._chat(line, record, conversation)
        else:
            passage, kept = self._text(line, values)
        stored = json.dumps(kept | {"columns": columns}, default=str).encode()
        parts = [passage] if passage.pictures else in_parts([passage], self._tokenizer)
        yield from (part._replace(prompt=stored) for part in parts)

    def _prompt_fields(self, record: Any) -> Sequence[str]:
        """In a table every row has every field, so one that is filled comes first."""
        if not isinstance(record, dict):
            raise BadRecord(f'{shown(record)} is not a record. Write an object such as {{"prompt": "Hi"}}.')
        present = [names for names in self._choices if any(record.get(name) is not None for name in names)]
        if present:
            return max(present, key=lambda names: any(not is_empty(record.get(name)) for name in names))
        if null := [name for name in self.names if name in record]:
            raise BadRecord(f"the field {null[0]} is null. Fill it in, or remove the record.")
        given = [shown_name(name) for name in record]
        raise BadRecord(
            f"the record has no field {' or '.join(self.names)}; it has {', '.join(given[:12]) or 'none'}."
            f"{did_you_mean(self.names[0], given)} Name the prompt with data.fields.prompt=NAME."
        )

    def _is_chat(self, first: Any, record: dict[str, Any]) -> bool:
        """Only a template frames a picture, or writes tools."""
        is_always = self._options.are_chats or self._fields.as_chat or self._findings.placeholder
        has_messages = isinstance(first, list) or holds_messages(first, self._fields)
        return bool(is_always) or has_messages or not is_empty(record.get("tools"))

    def _columns(self, record: dict[str, Any], prompt_fields: Sequence[str]) -> dict[str, Any]:
        """What rewards get. A null is left out, so that all formats of a record give the same."""
        pictures = picture_fields(record, self._fields) if self._findings.placeholder else []
        columns = {}
        for name, value in record.items():
            if value is None or name in prompt_fields or name in pictures:
                continue
            if not self._findings.placeholder and not is_empty(value) and is_media_field(name, value):
                self._findings.dropped_media(f"the field {shown_name(name)}", name)
            else:
                columns[name] = value
        if answers := [columns[name] for name in self._fields.completion if name in columns]:
            columns[ANSWER] = answers[0] if len(answers) == 1 else joined(answers, "the completion")
        elif isinstance(columns.get("completion"), str):
            columns.setdefault(ANSWER, columns["completion"])
        return columns

    def _take_last_answer(self, conversation: Conversation) -> str | None:
        messages, answer = conversation.messages, None
        while messages and messages[-1]["role"] == "assistant":
            self._findings.note(f"a chat's last answer is no part of its prompt. Rewards get it as {ANSWER}.")
            dropped = messages.pop()
            answer = answer or dropped["content"]
            conversation.counted.pop()
        if not messages:
            raise BadRecord("the chat has nothing ahead of its answer. Add the user's message.")
        return answer

    def _chat(
        self, line: int, record: dict[str, Any], conversation: Conversation
    ) -> tuple[Passage, dict[str, Any]]:
        variables, pictures = conversation.variables, []
        if self._options.tools:
            own = variables.get("tools") or []
            if not isinstance(own, list):
                raise BadRecord(f"tools is {shown(own)}. Write it as a list.")
            variables = variables | {"tools": [*own, *self._options.tools]}
        if self._findings.placeholder:
            pictures = match_pictures(conversation.messages, listed_pictures(record, self._fields))
        chat = self._tokenizer.chat(with_tools="tools" in variables)
        text = chat.prompt(replace(conversation, variables=variables), self._findings)
        messages = [
            {name: x for name, x in each.items() if name != IN_MESSAGE} for each in conversation.messages
        ]
        passage = Passage(line, whole_characters(text), [], framed=False, pictures=pictures)
        return passage, {"content": messages, "variables": variables}

    def _text(self, line: int, values: list[Any]) -> tuple[Passage, dict[str, Any]]:
        if self._tokenizer.files.main is not None and self._tokenizer.templates:
            self._findings.note(
                "the prompt is plain text, which the model continues without its chat template. If it is a "
                "question, set data.fields.as_chat=true."
            )
        text = joined(values, "prompt")
        return Passage(line, text, []), {"content": text, "variables": {}}
