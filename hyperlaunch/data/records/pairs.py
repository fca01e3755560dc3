"""The ways in which files spell a pair of answers, brought to a prompt and two completions."""

from itertools import takewhile
from typing import Any, NamedTuple

from hyperlaunch.config import migrations
from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.conversation import not_repeated, role_of
from hyperlaunch.data.records.fields import (
    BadRecord,
    is_empty,
    joined,
    parsed,
    parsed_or_literal,
    shown,
    shown_name,
)
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.errors import did_you_mean

_PROMPTS = ("question", "instruction", "input", "query", "context")


class Pair(NamedTuple):
    """Each is text, or a list of messages."""

    prompt: Any
    chosen: Any
    rejected: Any


def prompt_fields(fields: FieldsConfig) -> tuple[str, ...]:
    return fields.prompt or ("prompt",)


def read_pair(record: Any, fields: FieldsConfig, findings: Findings, needs_prompt: bool = True) -> Pair:
    if not isinstance(record, dict):
        raise BadRecord(f"{shown(record)} is not a record. Write an object with prompt, chosen and rejected.")
    for part, name in (("chosen", fields.chosen), ("rejected", fields.rejected)):
        if name not in record:
            given = [shown_name(each) for each in record]
            raise BadRecord(
                f"a pair needs the field {name}, and the record has {', '.join(given[:12]) or 'none'}."
                f"{did_you_mean(name, given)} Name yours with data.fields.{part}=NAME."
            )
    chosen, rejected = (_part([record[name]], name, fields) for name in (fields.chosen, fields.rejected))
    prompt = _part([record.get(name) for name in prompt_fields(fields)], "prompt", fields)
    if isinstance(chosen, list) and isinstance(rejected, list):
        prompt, chosen, rejected = _after_shared_messages(Pair(prompt, chosen, rejected), fields, findings)
    elif not fields.as_chat and _begins_with(chosen, prompt) and _begins_with(rejected, prompt):
        findings.note(migrations.PROMPT_TWICE)
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    elif not prompt and isinstance(chosen, str) and isinstance(rejected, str) and chosen and rejected:
        # The answers begin with a whole word, and with the space ahead of it.
        start = _shared_start(chosen, rejected)
        words = start.rsplit(None, 1)  # A script without spaces has one, and is cut where the answers part.
        prompt = (
            words[0] if len(words) == 2 and not start[-1].isspace() and words[1].isascii() else start.rstrip()
        )
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    # Whole texts can be scored without a prompt, but one that the record has under another name must be read.
    is_whole = not needs_prompt and not fields.prompt and record.keys().isdisjoint(_PROMPTS)
    if not prompt and not is_whole and chosen and rejected and chosen != rejected:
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
    value = parsed_or_literal(value)
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) and fields.role in item for item in items) else []


def _shared_start(first: Any, second: Any) -> Any:
    """Of two texts, or of two lists."""
    alike = takewhile(lambda two: two[0] == two[1], zip(first, second, strict=False))
    return first[: len(list(alike))]


def _begins_with(answer: Any, prompt: Any) -> bool:
    """Whether a text repeats the whole prompt, and not only as the beginning of a longer word."""
    if not (isinstance(answer, str) and isinstance(prompt, str) and prompt and answer.startswith(prompt)):
        return False
    border = answer[len(prompt) - 1 : len(prompt) + 1]
    return len(answer) > len(prompt) and not (border.isascii() and border.isalnum())


def _after_shared_messages(pair: Pair, fields: FieldsConfig, findings: Findings) -> Pair:
    """Messages with which both answers begin belong to the prompt. A prompt beside them may repeat them."""
    shared = _shared_start(pair.chosen[:-1], pair.rejected[:-1])
    chosen, rejected = pair.chosen[len(shared) :], pair.rejected[len(shared) :]
    roles = [role_of(message[fields.role]) for message in shared]
    if "user" not in roles and any(role_of(each[0][fields.role]) == "user" for each in (chosen, rejected)):
        raise BadRecord(
            f"{fields.chosen} and {fields.rejected} begin with different questions. Give both the same one, "
            "or remove the record."
        )
    if not shared:
        return pair
    if isinstance(pair.prompt, list):
        prompt = not_repeated(pair.prompt, shared, fields)
        if len(prompt) < len(pair.prompt) and not all(message in shared for message in pair.prompt):
            findings.note(migrations.PROMPT_TWICE)
        return Pair([*prompt, *shared], chosen, rejected)
    texts = [str(message.get(fields.content)).strip() for message in shared]
    if not pair.prompt or pair.prompt.strip() in texts:
        return Pair(shared, chosen, rejected)
    if "user" not in roles:
        at = int(roles[0] in ("system", "developer"))
        question = {fields.role: "user", fields.content: pair.prompt}
        return Pair([*shared[:at], question, *shared[at:]], chosen, rejected)
    # The answers are whole conversations. As in TRL, a text beside them only says what they are about.
    findings.note(migrations.PROMPT_TWICE)
    if not any(pair.prompt.strip() in text for text in texts):
        findings.unused(f"the field {shown_name(prompt_fields(fields)[0])}")
    return Pair(shared, chosen, rejected)
