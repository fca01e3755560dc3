"""The many ways in which files spell a chat, brought to one form.

A message has a `role` of `ROLES` and a `content`, which is text unless it is a tool's result. It may have
`reasoning_content` and `tool_calls`. No field is null or an empty list. Other fields stay, for the template.
"""

from dataclasses import dataclass
from typing import Any

from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.template import Message, to_json
from hyperlaunch.data.records.fields import (
    BadRecord,
    Values,
    is_empty,
    joined,
    parsed,
    parsed_list,
    shown,
    shown_name,
)
from hyperlaunch.data.records.findings import Findings

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
ROLES |= dict.fromkeys(("gpt", "bot", "model", "ai", "chatbot"), "assistant")
ROLES |= dict.fromkeys(("human", "prompter"), "user")
ROLES |= dict.fromkeys(("observation", "tool_response", "tool_result", "function_response"), "tool")
TOOL_ROLES = ("tool", "function", "ipython")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
CHAT_FIELDS = ("history", "tools", "functions", "chat_template_kwargs")
"""What is read of a record beside its messages and `data.fields.system`."""

_CALL_ROLES = ("function_call", "tool_call")
# Each flag, with the value that keeps a message out of the loss.
_LOSS_FLAGS = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "train", "training"), 0)
_LOSS_FLAGS["masked"] = 1


@dataclass
class Conversation:
    messages: list[Message]
    counted: list[bool]
    variables: dict[str, Any]


def read_conversation(record: dict, values: Values, fields: FieldsConfig, findings: Findings) -> Conversation:
    reader = _Reader(fields, findings)
    if "messages" in values:
        reader.add_lists(values["messages"], counted=True)
    else:
        for part, role in (("prompt", "user"), ("completion", "assistant")):
            if holds_messages(values[part][0], fields) or isinstance(values[part][0], list):
                reader.add_lists(values[part], counted=part == "completion")
            else:
                reader.add({fields.role: role, fields.content: joined(values[part], part)}, counted=True)
    reader.put_first(record.get(fields.system), record.get("history"))
    return Conversation(reader.messages, reader.counted, _variables(record, findings))


def holds_messages(value: Any, fields: FieldsConfig) -> bool:
    """Whether it is a list of messages, or that as JSON text."""
    value = parsed(value)
    first = parsed(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and fields.role in first


def function_of(entry: Any) -> dict[str, Any]:
    """The name and the rest of a call or a tool, with or without OpenAI's wrapper. Empty for another form."""
    inner = entry.get("function", entry) if isinstance(entry, dict) else None
    return inner if isinstance(inner, dict) and isinstance(inner.get("name"), str) else {}


def _variables(record: dict, findings: Findings) -> dict[str, Any]:
    variables = {}
    if not is_empty(options := parsed(record.get("chat_template_kwargs"))):
        if isinstance(options, dict):
            variables.update(options)
        else:
            findings.unused("the field chat_template_kwargs")
    if not is_empty(tools := record.get("tools")):
        variables["tools"] = parsed_list(tools)
    if not is_empty(functions := parsed(record.get("functions"))):
        if isinstance(functions, list) and "tools" not in variables:
            variables["tools"] = parsed_list(functions)
        else:
            findings.unused("the field functions")
    return variables


class _Reader:
    def __init__(self, fields: FieldsConfig, findings: Findings) -> None:
        self._fields, self._findings = fields, findings
        self.messages: list[Message] = []
        self.counted: list[bool] = []

    def add_lists(self, lists: list, counted: bool) -> None:
        for given in map(parsed_list, filter(lambda value: value != "", lists)):
            if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
                raise BadRecord(
                    f"{shown(given)} is no list of messages. "
                    'Write [{"role": "user", "content": "Hi"}, ...].'
                )
            for raw in given:
                self.add(raw, counted)

    def add(self, raw: dict, counted: bool) -> None:
        role, content = raw.get(self._fields.role), raw.get(self._fields.content)
        if len(raw) == 2 and type(content) is str and type(role) is str and role in ROLES:
            message = {"role": ROLES[role], "content": content}
        else:
            message = self._normal_form(raw)
            counted = self._flags_allow(message) and counted
        self.messages.append(message)
        self.counted.append(counted and message["role"] == "assistant")

    def put_first(self, system: Any, history: Any) -> None:
        """A record's own system prompt, and the pairs of question and answer that went before it."""
        if system is None and history is None:
            return
        has_system = bool(self.messages) and self.messages[0]["role"] in ("system", "developer")
        earlier = []
        if isinstance(system, str) and system and not has_system:
            earlier.append({"role": "system", "content": system})
        elif not is_empty(system) and not (has_system and system == self.messages[0]["content"]):
            self._findings.unused(f"the field {shown_name(self._fields.system)}")
        history = parsed(history)
        if isinstance(history, list) and all(map(_is_pair, history)):
            for question, answer in history:
                earlier += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        elif not is_empty(history):
            self._findings.unused("the field history")
        at = int(has_system)
        self.messages[at:at], self.counted[at:at] = earlier, [False] * len(earlier)

    def _normal_form(self, raw: dict) -> Message:
        fields, which = self._fields, f"message {len(self.messages) + 1}"
        # Templates test whether a field is there, and tables give every message every field.
        message = {name: value for name, value in raw.items() if value not in (None, [], {})}
        given_role = message.pop(fields.role, None)
        message.pop(fields.content, None)
        role, content = str(given_role).strip().lower(), raw.get(fields.content)
        calls = _calls(message.pop("tool_calls", None)) or _calls(message.pop("function_call", None))
        if role in _CALL_ROLES and content is not None:
            role, calls, content = "assistant", [*_listed(calls, which), *_calls_in(content, which)], ""
        if calls:
            message["tool_calls"] = calls
        if given_role is None or (content is None and not calls):
            part = "role" if given_role is None else "content"
            raise BadRecord(
                f"{which} has no {getattr(fields, part)}: {shown(raw)}. "
                f"Fill it in, or name your field with data.fields.{part}=NAME."
            )
        if role not in ROLES:
            raise BadRecord(f"{which} has the role {shown(given_role)}. Use system, user, assistant or tool.")
        if message.get("weight", 1) not in (0, 1):
            raise BadRecord(f"{which} has the weight {shown(message['weight'])}. Use 0 or 1.")
        message["role"] = ROLES[role]
        message["content"] = _content("" if content is None else content, message, which, self._findings)
        if given := [message[name] for name in REASONING_FIELDS if name in message]:
            # As in `transformers`: most templates read the first name, and gpt-oss's the second.
            reasoning = joined([next(filter(None, given), given[0])], f"the reasoning of {which}")
            if any(other and other != reasoning for other in given):
                self._findings.note("a message has several fields of reasoning that differ. One is used.")
            message |= {"reasoning_content": reasoning, "thinking": message.get("thinking") or reasoning}
        return message

    def _flags_allow(self, message: Message) -> bool:
        for name, off in _LOSS_FLAGS.items():
            if message.get(name, off) == off:
                continue
            if message["role"] != "assistant":
                self._findings.note(f"{name} asks to count a message that is not the assistant's. It is not.")
            elif message[name] != 1 - off:
                self._findings.note(f"a message's {name} is neither 0 nor 1, and is not used.")
        return all(message.get(name) != off for name, off in _LOSS_FLAGS.items())


def other_fields(message: Message) -> list[str]:
    """Those that only a template can give a meaning."""
    known = ("role", "content", "tool_calls", *REASONING_FIELDS, *_LOSS_FLAGS)
    return [name for name, value in message.items() if name not in known and not is_empty(value)]


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _calls(value: Any) -> Any:
    """A list of calls. A form that is not known is left for the template to read."""
    if is_empty(value := parsed(value)):
        return None
    if function_of(value):
        value = [value]
    if not isinstance(value, list):
        return value
    calls = [parsed(call) for call in value]
    return [{k: v for k, v in c.items() if v is not None} if function_of(c) else c for c in calls]


def _calls_in(content: Any, which: str) -> list:
    """The calls of a message or a part that holds nothing else."""
    calls = _calls(content)
    if not isinstance(calls, list) or not all(map(function_of, calls)):
        raise BadRecord(
            f'{which} has the call {shown(content)}. Write it as {{"name": "...", "arguments": {{...}}}}.'
        )
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _listed(calls: Any, which: str) -> list:
    """The calls that a message has already, to add others to."""
    return _calls_in(calls, which) if calls else []


def _content(content: Any, message: Message, which: str, findings: Findings) -> Any:
    """Parts that hold reasoning or calls move to their fields of `message`."""
    if message["role"] in TOOL_ROLES and not isinstance(content, str):
        if not isinstance(content, dict | list):
            return to_json(content)
        if isinstance(content, dict) or any(_text_of(part) is None for part in content):
            return content
    if not isinstance(content, list):
        return joined([content], f"the content of {which}")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in REASONING_FIELDS:
            given = next((part[name] for name in ("text", "value", kind) if part.get(name) is not None), part)
            before = message.get("reasoning_content", "")
            message["reasoning_content"] = joined([before, given], f"a part of {which}")
        elif kind in _CALL_ROLES:
            message["tool_calls"] = [
                *_listed(message.get("tool_calls"), which),
                *_calls_in(part.get("value", part), which),
            ]
        else:
            text = _text_of(part)
            texts.append(joined([part if text is None else text], f"a part of {which}"))
            for name in part if isinstance(part, dict) else ():
                if name not in ("type", "text", "value", "content") and not is_empty(part[name]):
                    findings.unused(f"the field {shown_name(name)} of a message's parts")
    return "".join(texts)


def _text_of(part: Any) -> Any:
    """None for a part that is no text, such as an image."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    if "text" not in str(part.get("type") or "text"):
        return None
    if part.get("text") is None and part.get("type") == "text":
        return part.get("value", part.get("content"))
    return part.get("text")
