"""The many ways in which files spell a chat, brought to one form.

A message has a `role` of `ROLES` and a `content`, which is text unless it is a tool's result. It may have
`reasoning_content` and `tool_calls`. No field is null or an empty list. Other fields stay, for the template.
"""

from dataclasses import dataclass
from typing import Any

from hyperlaunch.config import migrations
from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.stored_text import decoded_call, decoded_content, decoded_tool
from hyperlaunch.data.chat.template import Message, to_json
from hyperlaunch.data.records.fields import (
    BadRecord,
    Values,
    is_empty,
    joined,
    parsed,
    parsed_list,
    parsed_or_literal,
    shown,
    shown_name,
)
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.records.media import is_media_field, is_media_part
from hyperlaunch.data.records.pictures import (
    IN_MESSAGE,
    PLACEHOLDER,
    filled,
    listed_pictures,
    picture_fields,
    with_placeholders,
)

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
_FLAG_TEXTS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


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
        reader.add_turn(values["prompt"], "prompt", "user")
        num_asked = len(reader.messages)
        reader.add_turn(values["completion"], "completion", "assistant")
        reader.remove_repeated_prompt(num_asked)
    reader.put_first(record.get(fields.system), record.get("history"))
    return Conversation(reader.messages, reader.counted, _variables(record, findings))


def read_prompt(record: dict, values: list, fields: FieldsConfig, findings: Findings) -> Conversation:
    """A chat for the model to answer. `values` are messages, or the content of the user's one message."""
    reader = _Reader(fields, findings)
    reader.add_turn(values, "prompt", "user")
    reader.put_first(record.get(fields.system), record.get("history"))
    return Conversation(reader.messages, reader.counted, _variables(record, findings))


def holds_messages(value: Any, fields: FieldsConfig) -> bool:
    """Whether it is a list of messages, or that as text."""
    value = parsed_or_literal(value)
    first = parsed(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and fields.role in first


def ends_in_answer(value: Any, fields: FieldsConfig) -> bool:
    """Whether it is a list of messages, or that as text, of which the last is the assistant's."""
    last = parsed(parsed_or_literal(value)[-1]) if holds_messages(value, fields) else None
    return isinstance(last, dict) and role_of(last.get(fields.role)) == "assistant"


def role_of(given: Any) -> str | None:
    return ROLES.get(str(given).strip().lower())


def is_tool_role(given: Any) -> bool:
    return role_of(given) in TOOL_ROLES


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
    if isinstance(variables.get("tools"), list):
        variables["tools"] = [decoded_tool(tool, findings) for tool in variables["tools"]]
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

    def add_turn(self, values: list, part: str, role: str) -> None:
        """A prompt or a completion: messages, or the content of one message."""
        fields, first = self._fields, values[0]
        is_parts = (
            isinstance(first, list) and first and all(isinstance(x, dict) and "type" in x for x in first)
        )
        if holds_messages(first, fields) or (isinstance(first, list) and not is_parts):
            self.add_lists(values, counted=part == "completion")
        else:
            content = first if is_parts and len(values) == 1 else joined(values, part)
            self.add({fields.role: role, fields.content: content}, counted=True)

    def remove_repeated_prompt(self, num_asked: int) -> None:
        """The messages from `num_asked` on are a completion, which may be the whole conversation."""
        prompt, completion = self.messages[:num_asked], self.messages[num_asked:]
        kept = not_repeated(prompt, completion[:-1], FieldsConfig())
        if len(kept) < len(prompt):
            self._findings.note(migrations.PROMPT_TWICE)
            self.messages[:num_asked], self.counted[:num_asked] = kept, [False] * len(kept)

    def add(self, raw: dict, counted: bool) -> None:
        role, content = raw.get(self._fields.role), raw.get(self._fields.content)
        is_plain = type(content) is str and not content.lstrip().startswith("[")
        if len(raw) == 2 and is_plain and type(role) is str and role in ROLES:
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
        if isinstance(calls, list):
            calls = [decoded_call(call, self._findings) for call in calls]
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
        message["role"] = ROLES[role]
        content = decoded_content(content, message["role"] in TOOL_ROLES, self._findings)
        if self._findings.placeholder:
            content = _with_placeholders(content, message, self._findings)
        for name in [name for name, x in message.items() if name != IN_MESSAGE and is_media_field(name, x)]:
            self._findings.dropped_media(f"the field {shown_name(name)} of a message", name)
            del message[name]
        message["content"] = _content("" if content is None else content, message, which, self._findings)
        if given := [message[name] for name in REASONING_FIELDS if name in message]:
            # As in `transformers`: most templates read the first name, and gpt-oss's the second.
            reasoning = joined([next(filter(None, given), given[0])], f"the reasoning of {which}")
            if any(other and other != reasoning for other in given):
                self._findings.note("a message has several fields of reasoning that differ. One is used.")
            message |= {"reasoning_content": reasoning, "thinking": message.get("thinking") or reasoning}
        return message

    def _flags_allow(self, message: Message) -> bool:
        is_answer, allowed = message["role"] == "assistant", True
        for name, off in _LOSS_FLAGS.items():
            if (given := message.get(name, "")) == "":
                continue
            flag = _FLAG_TEXTS.get(given.strip().lower()) if isinstance(given, str) else given
            if flag not in (0, 1) and (is_answer or name == "weight"):
                raise BadRecord(
                    f"message {len(self.messages) + 1} has the {name} {shown(given)}. Use 0 or 1."
                )
            if flag == off:
                allowed = False
                if is_answer and isinstance(given, str):
                    self._findings.note(migrations.FLAG_AS_TEXT)
            elif not is_answer:
                self._findings.note(f"{name} asks to count a message that is not the assistant's. It is not.")
        return allowed


def not_repeated(prompt: list[dict], lead: list[dict], fields: FieldsConfig) -> list[dict]:
    """The messages of `prompt` that must stand before `lead`, which leads to an answer and may repeat them.

    A question counts as repeated where one of its two wordings holds the other.
    """

    def said(message: dict) -> tuple[str | None, str]:
        content = message.get(fields.content)
        texts = map(_text_of, content) if isinstance(content, list) else [content]
        return role_of(message.get(fields.role)), "".join(map(str, texts)).strip()

    def is_same(first: tuple[str | None, str], second: tuple[str | None, str]) -> bool:
        is_reworded = first[0] == second[0] == "user" and (first[1] in second[1] or second[1] in first[1])
        return first == second or is_reworded

    if not lead or role_of(lead[0].get(fields.role)) not in ("system", "developer", "user"):
        return prompt
    asked, restated = list(map(said, prompt)), list(map(said, lead))
    if all(any(is_same(first, second) for second in restated) for first in asked):
        return []
    for start in range(max(len(asked) - len(restated), 0), len(asked)):
        if all(map(is_same, asked[start:], restated)):
            return prompt[:start]
    return prompt


def other_fields(message: Message) -> list[str]:
    """Those that only a template can give a meaning."""
    known = ("role", "content", "tool_calls", IN_MESSAGE, *REASONING_FIELDS, *_LOSS_FLAGS)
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


def _with_placeholders(content: Any, message: Message, findings: Findings) -> Any:
    """Pictures move from the parts, or from the message's own field as Ollama has it, to `IN_MESSAGE`."""
    own = listed_pictures(message, FieldsConfig())
    for name in picture_fields(message, FieldsConfig()):
        del message[name]
    if not own and not isinstance(content, list):
        return content
    parts, slots, unused = with_placeholders(content if isinstance(content, list) else [content or ""])
    for name in unused:
        findings.unused(f"the field {shown_name(name)} of a message's parts")
    if own and not slots:
        parts, slots = [PLACEHOLDER * len(own), *parts], own
    message[IN_MESSAGE] = filled(slots, own) if own else slots
    return parts


def _content(content: Any, message: Message, which: str, findings: Findings) -> Any:
    """Parts that hold reasoning or calls move to their fields of `message`."""
    if isinstance(content, list) and any(map(is_media_part, content)):
        first = next(filter(is_media_part, content))
        findings.dropped_media("a part of a message", first.get("type") or next(iter(first)))
        content = [part for part in content if not is_media_part(part)]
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
