"""The many ways in which a record gives its pictures, brought to one form.

Each picture is a `<image>` in the text of its message. Beside the messages is a list of what the record says
of each: a path, a URL, base64 or bytes.
"""

import ast
import mimetypes
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.records.fields import BadRecord, is_empty, parsed_or_literal, shown_name
from hyperlaunch.data.records.media import (
    BASE64_PICTURE,
    PICTURE_ENDINGS,
    PICTURE_FIELDS,
    PICTURE_NAME,
    is_media_field,
    is_media_part,
)

PLACEHOLDER = "<image>"
IN_MESSAGE = "<pictures>"
"""A message's field: for each `<image>` its picture, or None if the record lists that."""

_SOURCES_IN_A_PART = (*PICTURE_FIELDS, "path", "url", "base64", "bytes", "source")
_PART_FIELDS = (*_SOURCES_IN_A_PART, "type", "text", "index", "detail")


def picture_fields(record: dict, fields: FieldsConfig) -> list[str]:
    """The fields of a record or a message that give its pictures, in their order."""
    if fields.images:
        return [name for name in fields.images if not _is_none(record.get(name))]
    names = [name for name, value in record.items() if is_picture_field(name, value)]
    if names == ["image_1"] or not (names or record.keys() & {"image", "images"}):
        names = [name for name, value in record.items() if name in names or _is_like_picture(name, value)]
    if "text" in record:  # A crawl of the web has links beside its texts.
        names = [name for name in names if "_url" not in name]
    # Beside the pictures themselves, a path or a URL only says where they came from.
    return [name for name in names if not _is_origin(name)] or names[:1]


def _is_like_picture(name: str, value: Any) -> bool:
    """Whether a field of a less usual name has pictures. A link there is as often a remark."""
    if not PICTURE_NAME.fullmatch(name) or _is_none(value):
        return False
    if not isinstance(first := _as_list(value)[0], str):
        return isinstance(first, bytes)
    is_path = first.lower().endswith(PICTURE_ENDINGS) and "://" not in first
    return is_path or first.startswith("data:image/") or BASE64_PICTURE.fullmatch(first) is not None


def _is_origin(name: str) -> bool:
    return name.lower() in PICTURE_FIELDS and any(word in name.lower() for word in ("_path", "_file", "_url"))


def listed_pictures(record: dict, fields: FieldsConfig) -> list[Any]:
    names = picture_fields(record, fields)
    if len(names) > 1 and not fields.images:
        raise BadRecord(
            f"both {shown_name(names[0])} and {shown_name(names[1])} hold pictures. Name those to use, in "
            f"their order, as in data.fields.images=[{','.join(names)}]."
        )
    return [each for name in names for each in _as_list(record[name]) if not _is_none(each)]


def holds_picture(chat: Any, depth: int = 0) -> bool:
    """Whether messages have one in a part or in a field. They and their parts may be stored as JSON text."""
    if isinstance(chat, str) and "image" in chat:
        chat = parsed_or_literal(chat)
    if depth > 4 or not chat or not isinstance(chat, list | dict):
        return False
    if isinstance(chat, list):
        return not isinstance(chat[0], int) and any(holds_picture(each, depth + 1) for each in chat)
    if is_picture_part(chat) or (depth < 2 and picture_fields(chat, FieldsConfig())):
        return True
    return any(holds_picture(each, depth + 1) for name, each in chat.items() if name != "tool_calls")


def is_picture_part(part: Any) -> bool:
    if not is_media_part(part):
        return False
    if part.get("type") is None:
        return is_picture_field(*next(iter(part.items())))
    return part["type"] in (*PICTURE_FIELDS, "input_image")


def with_placeholders(parts: list) -> tuple[list, list[Any], list[str]]:
    """The parts with text for each picture, what `IN_MESSAGE` holds, and the fields that nothing reads."""
    replaced, pictures, unused = [], [], []
    for part in parts:
        if is_picture_part(part):
            given = (part[name] for name in _SOURCES_IN_A_PART if not _is_none(part.get(name)))
            pictures.append(next(given, None))
            unused += [name for name, x in part.items() if name not in _PART_FIELDS and not is_empty(x)]
            part = {"type": "text", "text": PLACEHOLDER}
        elif isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            pictures += [None] * text.count(PLACEHOLDER)
        replaced.append(part)
    return replaced, pictures, unused


def match_pictures(messages: Sequence[dict], listed: list[Any]) -> list[Any]:
    """The picture of each `<image>`. Only the messages that have any are left with `IN_MESSAGE`.

    A chat that marks no place for its pictures gets them ahead of its first question, if that is plain text.
    """
    question = next((message for message in messages if message["role"] == "user"), None)
    if question and IN_MESSAGE not in question and not any(map(num_placeholders, messages)):
        question["content"] = PLACEHOLDER * len(listed) + question["content"]
    slots = []
    for message in messages:
        own = message.pop(IN_MESSAGE, [])
        if count := num_placeholders(message):
            message[IN_MESSAGE] = own if len(own) == count else [None] * count
            slots += message[IN_MESSAGE]
    return filled(slots, listed)


def num_placeholders(message: dict) -> int:
    return message["content"].count(PLACEHOLDER) if isinstance(message["content"], str) else 0


def filled(slots: list[Any], listed: list[Any]) -> list[Any]:
    """The listed pictures take all places, or those that are None."""
    if len(listed) == len(slots):
        return listed
    num_open = sum(slot is None for slot in slots)
    if len(listed) != num_open:
        raise BadRecord(
            f"the record has {_count(num_open, 'placeholder')} for {_count(len(listed), 'picture')}. Give "
            f"it one {PLACEHOLDER}, or one part of the type image, for each picture that it lists."
        )
    rest = iter(listed)
    return [next(rest) if slot is None else slot for slot in slots]


def is_picture_field(name: str, value: Any) -> bool:
    if _is_none(value) or not is_media_field(name, value):
        return False
    if name.lower() in PICTURE_FIELDS:
        return True
    first = value[0] if isinstance(value, list) else value  # a column of `datasets`, under any name
    kind = mimetypes.guess_type(str(first.get("path")))[0] if isinstance(first, dict) else "other"
    is_named_otherwise = any(word in name.lower() for word in ("audio", "video"))
    return not is_named_otherwise and (kind or "image/").startswith("image/")


def lacks_picture(name: str, value: Any) -> bool:
    """Whether it is a field for pictures that has none, such as a list of one null."""
    return name.lower() in PICTURE_FIELDS and _is_none(_as_list(value))


def _as_list(value: Any) -> list[Any]:
    """A table may hold a list as JSON text, or in Python's spelling."""
    value = parsed_or_literal(value)
    if isinstance(value, str) and value.startswith("['"):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # NumPy prints a list without commas, which Python would read as one text.
            value = ast.literal_eval(value.replace("'\n '", "', '").replace("' '", "', '"))
    return value if isinstance(value, list) else [value]


def _is_none(value: Any) -> bool:
    """pandas writes a missing cell as NaN, and `datasets` a missing picture as two nulls."""
    if isinstance(value, dict | list):
        return all(map(_is_none, value.values() if isinstance(value, dict) else value))
    return is_empty(value) or value != value or (isinstance(value, str) and value.isspace())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
