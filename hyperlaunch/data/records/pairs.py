"""The ways in which files spell a pair of answers, brought to a prompt and two completions."""

from itertools import takewhile
from typing import Any, NamedTuple

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.records.fields import (
    BadRecord,
    is_empty,
    joined,
    parsed,
    parsed_list,
    shown,
    shown_name,
)
from hyperlaunch.errors import did_you_mean


class Pair(NamedTuple):
    """Each is text, or a list of messages."""

    prompt: Any
    chosen: Any
    rejected: Any


def prompt_fields(fields: FieldsConfig) -> tuple[str, ...]:
    return fields.prompt or ("prompt",)


def read_pair(record: Any, fields: FieldsConfig) -> Pair:
    if not isinstance(record, dict):
        raise BadRecord(f"{shown(record)} is not a record. Write an object with prompt, chosen and rejected.")
    for part, name in (("chosen", fields.chosen), ("rejected", fields.rejected)):
        if name not in record:
            given = [shown_name(each) for each in record]
            raise BadRecord(
                f"objective=dpo needs the field {name}, and the record has {', '.join(given[:12]) or 'none'}."
                f"{did_you_mean(name, given)} Name yours with data.fields.{part}=NAME."
            )
    chosen, rejected = (_part([record[name]], name, fields) for name in (fields.chosen, fields.rejected))
    prompt = _part([record.get(name) for name in prompt_fields(fields)], "prompt", fields)
    if isinstance(chosen, list) and isinstance(rejected, list):
        prompt, chosen, rejected = _after_shared_messages(Pair(prompt, chosen, rejected), fields)
    elif not prompt and isinstance(chosen, str) and isinstance(rejected, str) and chosen and rejected:
        # The answers begin with a whole word, and with the space ahead of it.
        start = _shared_start(chosen, rejected)
        words = start.rsplit(None, 1)  # A script without spaces has one, and is cut where the answers part.
        prompt = (
            words[0] if len(words) == 2 and not start[-1].isspace() and words[1].isascii() else start.rstrip()
        )
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt and chosen and rejected and chosen != rejected:
        given = [shown_name(each) for each in record]
        raise BadRecord(
            f"the pair has nothing in {' or '.join(prompt_fields(fields))}, and its answers do not begin "
            f"alike. It has {', '.join(given[:12])}. Name the prompt with data.fields.prompt=NAME."
        )
    return Pair(prompt, chosen, rejected)


def is_blank(answer: Any, fields: FieldsConfig) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    said = [value for message in answer for name, value in message.items() if name != fields.role]
    return all(is_empty(value.strip() if isinstance(value, str) else value) for value in said)


def _part(values: list[Any], what: str, fields: FieldsConfig) -> Any:
    values = [value for value in values if value not in (None, "", [])]
    messages = [_messages(value, fields) for value in values]
    if values and all(messages):
        return [message for each in messages for message in each]
    return joined(values, what)


def _messages(value: Any, fields: FieldsConfig) -> list[dict]:
    """Empty for anything else. One message may stand without a list."""
    is_from_pandas = isinstance(value, str) and value.startswith(f"[{{'{fields.role}'")
    value = parsed_list(value) if is_from_pandas else parsed(value)
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) and fields.role in item for item in items) else []


def _shared_start(first: Any, second: Any) -> Any:
    """Of two texts, or of two lists."""
    alike = takewhile(lambda two: two[0] == two[1], zip(first, second, strict=False))
    return first[: len(list(alike))]


def _after_shared_messages(pair: Pair, fields: FieldsConfig) -> Pair:
    """Messages with which both answers begin belong to the prompt. A prompt beside them may repeat them."""
    shared = _shared_start(pair.chosen[:-1], pair.rejected[:-1])
    if not shared:
        return pair
    prompt = pair.prompt
    if isinstance(prompt, str):
        is_repeated = not prompt or any(prompt.strip() == str(x.get(fields.content)).strip() for x in shared)
        prompt = [] if is_repeated else [{fields.role: "user", fields.content: prompt}]
    elif all(message in shared for message in prompt):
        prompt = []
    return Pair([*prompt, *shared], pair.chosen[len(shared) :], pair.rejected[len(shared) :])
