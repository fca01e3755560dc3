"""Which fields of a record hold its text, its prompt and completion, or its messages."""

import ast
import json
from contextlib import suppress
from typing import Any

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.errors import did_you_mean

_KINDS = (("messages",), ("prompt", "completion"), ("text",), ("input_ids",))
_UNFILLED: tuple[Any, ...] = ("", [], "[]")

_KNOWN_FORMATS = {"alpaca": {"instruction", "output"}, "sharegpt": {"conversations"}}

Values = dict[str, list]
"""For each part that a record has, the values of its fields."""


class BadRecord(Exception):
    """What is wrong with a record, and the fix. Whoever reads the file adds the place."""


class FieldNames:
    def __init__(self, fields: FieldsConfig) -> None:
        named = {part: getattr(fields, part) for kind in _KINDS for part in kind}
        named["input_ids"] = (fields.input_ids,) if fields.input_ids else ()
        self._kinds = [kind for kind in _KINDS if any(named[part] for part in kind)] or list(_KINDS)
        self.of = {part: named[part] or (part,) for kind in self._kinds for part in kind}
        self.all = [name for group in self.of.values() for name in group]

    def values(self, record: Any) -> Values:
        if not isinstance(record, dict):
            raise BadRecord(f'{shown(record)} is not a record. Write an object such as {{"text": "Hi"}}.')
        values = {
            part: found
            for part, group in self.of.items()
            if (found := [record[name] for name in group if record.get(name) is not None])
        }
        if not values or ("messages" not in values and ("prompt" in values) != ("completion" in values)):
            return self._without_pair(record, values)
        return values

    def filled_values(self, record: Any) -> Values:
        """A table gives every row every field. So a kind that is empty gives way to one that is not."""
        values = self.values(record)
        if len(values) == 1 or values.keys() == {"prompt", "completion"}:
            return values
        filled = [part for part, found in values.items() if not all(value in _UNFILLED for value in found)]
        kinds = [kind for kind in self._kinds if any(part in filled for part in kind)]
        unfilled = values.keys() - {part for kind in kinds for part in kind}
        if not (kinds and unfilled):
            return values
        return self.values(record | {name: None for part in unfilled for name in self.of[part]})

    def _without_pair(self, record: dict, values: Values) -> Values:
        """A `prompt` beside a text is a remark on it. Anything else without its other half is refused."""
        for part in ("text", "input_ids"):
            if part in values and "completion" not in values:
                return {part: values[part]}
        if {"chosen", "rejected"} <= record.keys() and "completion" not in values:
            raise BadRecord(
                "the record is a pair of a chosen and a rejected answer. Use objective=dpo or reward, or "
                "train on the chosen answers alone with data.fields.completion=chosen."
            )
        missing = [part for part in self.of if part not in values]
        if "prompt" in values or "completion" in values:
            missing = [part for part in missing if part in ("prompt", "completion")]
        wanted = [name for part in missing for name in self.of[part]]
        if null := [name for name in wanted if name in record]:
            raise BadRecord(f"the field {null[0]} is null. Fill it in, or remove the record.")
        given = [shown_name(name) for name in record]
        hint = next(filter(None, (did_you_mean(name, given) for name in wanted)), "")
        for choice, names in _KNOWN_FORMATS.items():
            if names <= record.keys() and names.isdisjoint(wanted):
                hint = f" Did you mean data={choice}?"
        raise BadRecord(
            f"the record has no field {' or '.join(wanted)}; it has {', '.join(given[:12]) or 'none'}.{hint} "
            f"Name yours with {', '.join(f'data.fields.{part}=NAME' for part in missing)}."
        )


def is_empty(value: Any) -> bool:
    """How tables fill a field that a record lacks. 0 and false are values."""
    return value in (None, "", [], {}, "[]", "{}", "null")


def parsed(value: Any) -> Any:
    """Tables often hold lists and objects as JSON text. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def parsed_or_literal(value: Any) -> Any:
    """As `parsed`, and also Python's spelling, in which pandas writes lists and objects into a CSV file."""
    value = parsed(value)
    if isinstance(value, str) and value.startswith(("[{'", "{'")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def parsed_list(value: Any) -> Any:
    """A list whose items, too, may be JSON text."""
    value = parsed_or_literal(value)
    if isinstance(value, str):
        raise BadRecord(f"{shown(value)} is text where a list belongs. Write it as a list in valid JSON.")
    return [parsed(item) for item in value] if isinstance(value, list) else value


def joined(values: list, what: str) -> str:
    for value in values:
        # A whole number has one spelling. The spelling of 1.50 or true is lost when it is parsed.
        if type(value) not in (str, int):
            raise BadRecord(f"{what} is {shown(value)}, which is not text. Make it a string.")
    return whole_characters("\n\n".join([str(value) for value in values if value != ""]))


def whole_characters(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{text[error.start]!a} is half of a character. Complete or remove it.") from None
    return text


def shown(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 60 else text[:57] + "..."


def shown_name(name: str) -> str:
    return name if name.isidentifier() else repr(name)
