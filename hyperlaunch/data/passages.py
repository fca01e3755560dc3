"""Files as passages: the texts to tokenize, with the parts that count towards the loss."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hyperlaunch.config.data import FieldsConfig
from hyperlaunch.data.chat import BadRecord, Message, Span
from hyperlaunch.data.files import format_of
from hyperlaunch.data.records import place, read_records
from hyperlaunch.data.text import Advance, read_text
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError, did_you_mean

PASSAGE_CHARS = 1 << 14
# Tokenizers start a new word at these places, so the parts give the tokens of the whole.
_CUTS = (re.compile(r"(?<=[^\W_])(?= [^\W\d_])"), re.compile(r"(?<=\S\n)(?=[^\W_])"))
_KINDS = (("messages",), ("prompt", "completion"), ("text",))
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    line: int
    text: str
    counted: Sequence[Span] | None = None  # None: all of it
    framed: bool = True  # by the tokenizer's opening and closing tokens
    last: bool = True


def read_passages(
    file: Path, fields: FieldsConfig, tokenizer: Tokenizer, advance: Advance, unseen: set[str] | None = None
) -> Iterator[Passage]:
    """The fields of each record are taken out of `unseen`."""
    if format_of(file) == "text":
        yield from _split(1, _ended(read_text(file, advance)), tokenizer)
        return
    kinds = [kind for kind in _KINDS if any(getattr(fields, part) for part in kind)] or list(_KINDS)
    names = {part: getattr(fields, part) or (part,) for kind in kinds for part in kind}
    wanted = [name for group in names.values() for name in group]
    for line, record in read_records(file, [*wanted, "tools"], advance):
        try:
            if not isinstance(record, dict):
                raise BadRecord(
                    f'{_shown(record)} is not a record. Write an object such as {{"text": "Hi"}}.'
                )
            if unseen:
                unseen.difference_update(record)
            values = {
                part: found
                for part, group in names.items()
                if (found := [record[name] for name in group if record.get(name) is not None])
            }
            if not values or ("messages" not in values and ("prompt" in values) != ("completion" in values)):
                values = _only_text(record, values, names)
            yield from _passages(line, values, record.get("tools"), fields, tokenizer)
        except BadRecord as error:
            raise InputError(f"{place(file, line)}: {error}") from None


def _only_text(record: dict, values: dict[str, list], names: dict[str, tuple[str, ...]]) -> dict[str, list]:
    """A `prompt` beside a `text` is a remark on it. Anything else without its other half is refused."""
    if "text" in values and "completion" not in values:
        return {"text": values["text"]}
    missing = [part for part in names if part not in values]
    if "prompt" in values or "completion" in values:
        missing = [part for part in missing if part in ("prompt", "completion")]
    wanted = [name for part in missing for name in names[part]]
    if null := [name for name in wanted if name in record]:
        raise BadRecord(f"the field {null[0]} is null. Fill it in, or remove the record.")
    given = [name if name.isidentifier() else repr(name) for name in record]
    hint = next(filter(None, (did_you_mean(name, given) for name in wanted)), "")
    raise BadRecord(
        f"the record has no field {' or '.join(wanted)}; it has {', '.join(given[:12]) or 'none'}.{hint} "
        f"Name yours with {', '.join(f'data.fields.{part}=NAME' for part in missing)}."
    )


def _passages(
    line: int, values: dict[str, list], tools: Any, fields: FieldsConfig, tokenizer: Tokenizer
) -> Iterable[Passage]:
    if "messages" in values:
        messages, first = _messages(values["messages"], fields), 0
    elif "prompt" not in values:
        return _split(line, [_joined(values["text"], "text")], tokenizer)
    elif isinstance(values["prompt"][0], list):
        messages = _messages(values["prompt"], fields)
        first = len(messages)
        messages += _messages(values["completion"], fields)
    else:
        prompt = _joined(values["prompt"], "prompt")
        text = prompt + _joined(values["completion"], "completion")
        return [Passage(line, text, [(len(prompt), len(text))], framed=bool(text))]
    turns = [
        index
        for index, message in enumerate(messages)
        if index >= first and message["role"] == "assistant" and message.get("weight", 1)
    ]
    texts = tokenizer.chat.texts(messages, turns, _parsed(tools) or None) or [("", [])]
    return [Passage(line, _whole_characters(text), spans, framed=False) for text, spans in texts]


def _messages(lists: list, fields: FieldsConfig) -> list[Message]:
    messages: list[Message] = []
    for given in map(_parsed, lists):
        if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
            raise BadRecord(
                f'{_shown(given)} is no list of messages. Write [{{"role": "user", "content": "Hi"}}, ...].'
            )
        for raw in given:
            # Parquet fills in the fields that a message lacks with null, and templates test for presence.
            message = {name: value for name, value in raw.items() if value is not None}
            role, content = message.pop(fields.role, None), message.pop(fields.content, None)
            which = f"message {len(messages) + 1}"
            if role is None or (content is None and not message.get("tool_calls")):
                part = "role" if role is None else "content"
                raise BadRecord(
                    f"{which} has no {getattr(fields, part)}: {_shown(raw)}. "
                    f"Fill it in, or name your field with data.fields.{part}=NAME."
                )
            if (known := _ROLES.get(str(role).strip().lower())) is None:
                raise BadRecord(f"{which} has the role {_shown(role)}. Use system, user, assistant or tool.")
            if message.get("weight", 1) not in (0, 1):
                raise BadRecord(f"{which} has the weight {_shown(message['weight'])}. Use 0 or 1.")
            if isinstance(content, list):
                texts = [part.get("text", part) if isinstance(part, dict) else part for part in content]
                content = "".join(_joined([text], f"a part of {which}") for text in texts)
            content = _joined(["" if content is None else content], f"the content of {which}")
            messages.append(message | {"role": known, "content": content})
    return messages


def _parsed(value: Any) -> Any:
    """Tables often hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise BadRecord(f"{_shown(value)} is text where a list belongs. Write it as a JSON list.") from None


def _joined(values: list, what: str) -> str:
    for value in values:
        # A whole number has one spelling. The spelling of 1.50 or true is lost when it is parsed.
        if type(value) not in (str, int):
            raise BadRecord(f"{what} is {_shown(value)}, which is not text. Make it a string.")
    return _whole_characters("\n\n".join([str(value) for value in values if value != ""]))


def _whole_characters(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{text[error.start]!a} is half of a character. Complete or remove it.") from None
    return text


def _shown(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 60 else text[:57] + "..."


def _ended(blocks: Iterable[str]) -> Iterator[str]:
    """A text file ends with a newline, whether or not its editor wrote one."""
    block = "\n"
    for block in blocks:
        yield block
    if not block.endswith("\n"):
        yield "\n"


def _split(line: int, blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Passage]:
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
