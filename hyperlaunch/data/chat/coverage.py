"""What of a conversation is missing from its rendering.

Two searches answer that. One looks for the record's own texts, and finds what a template cuts out of them.
But a short text such as "yes" may well stand elsewhere. So the other renders an outline: the same messages
with a unique word for each text. Records of one shape share their outline, so that search is nearly free.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hyperlaunch.data.chat.conversation import TOOL_ROLES, function_of
from hyperlaunch.data.chat.dialect import sample_call, sample_result, sample_tool
from hyperlaunch.data.chat.template import Message

END_OF_REASONING = "</think>"

Part = tuple[str, str]
"""A value of `data.allow_dropped`, and what it stands for in this record."""
MessageShape = tuple[str, bool, bool, tuple[tuple[bool, bool], ...]]
"""The role, whether it has content and reasoning, and whether each call is wrapped and has arguments."""

# Templates escape, trim and move text at these places. What lies between them must be there.
_SWITCHES = re.compile(r"<image>|</?think>|/(?:no_?)?think\b|/system_override\b")
_PIECES = re.compile(r"[^\s\"'\\<>&\x00-\x1f]+(?: [^\s\"'\\<>&\x00-\x1f]+){0,64}")
_KIND_OF_ROLE = dict.fromkeys(TOOL_ROLES, "tool") | {"developer": "system"}


def left_out(messages: Sequence[Message], first: int, tools: Any, text: str, start: int) -> list[Part]:
    """`text[start:]` must hold the last message, and `text` the tools and the other messages from `first` on.

    The reasoning of earlier turns need not be there: most templates drop it, in generation too.
    """
    parts, at = [], 0
    if tools and not _holds(text, _said_in_tools(tools)):
        parts.append(("tools", "the record's tools"))
    for index in range(first, len(messages)):
        message, is_last = messages[index], index == len(messages) - 1
        role, content = message["role"], message["content"]
        within = text[start:] if is_last else text
        # Going on from the message before keeps the search linear.
        found = within.find(content, 0 if is_last else at) if type(content) is str else -1
        at = max(at, found)
        if len(message) == 2 and found >= 0:
            continue
        reasoning = message.get("reasoning_content")
        if role == "assistant" and content:
            inline, _, content = content.rpartition(END_OF_REASONING)
            reasoning = [reasoning, inline]
        if not _holds(within, content):
            parts.append((_KIND_OF_ROLE.get(role) or role, f"the text of message {index + 1} ({role})"))
        if is_last and not _holds(within, reasoning):
            parts.append(("reasoning", f"the reasoning of message {index + 1}"))
        if not _holds(within, _said_in_calls(message.get("tool_calls"))):
            parts.append(("tool_calls", f"the tool_calls of message {index + 1}"))
    return parts


def shape_of(message: Message) -> MessageShape:
    if len(message) == 2:
        return message["role"], bool(message["content"]), False, ()
    calls = message.get("tool_calls")
    known = [call for call in calls if function_of(call)] if isinstance(calls, list) else []
    shapes = tuple(("function" in call, bool(function_of(call).get("arguments"))) for call in known)
    return message["role"], bool(message["content"]), bool(message.get("reasoning_content")), shapes


def shape_of_tools(tools: Any) -> tuple[bool, ...]:
    """For each tool, whether it is wrapped."""
    listed = tools if isinstance(tools, list) else ()
    return tuple("function" in tool for tool in listed if function_of(tool))


def outline(shapes: Sequence[MessageShape], tool_shapes: Sequence[bool]) -> tuple[list[Message], list]:
    """Messages and tools of these shapes, in which no text occurs twice."""
    messages = []
    unanswered: list[str] = []
    for index, (role, has_content, has_reasoning, calls) in enumerate(shapes):
        word = f"x7q{index}_"
        message: Message = {"role": role, "content": f"{word}text" * has_content}
        if role in TOOL_ROLES:
            message = sample_result(message["content"], role, *unanswered[:1])
            del unanswered[:1]
        if has_reasoning:
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), f"{word}reason")
        if calls:
            unanswered = [f"{index:05}{number:04}" for number in range(len(calls))]
            message["tool_calls"] = [
                sample_call(
                    f"{word}{n}_name", {"key": f"{word}{n}_value"} if given else {}, wrapped, unanswered[n]
                )
                for n, (wrapped, given) in enumerate(calls)
            ]
        messages.append(message)
    return messages, [sample_tool(f"x7q_tool{n}", wrapped) for n, wrapped in enumerate(tool_shapes)]


def _said_in_tools(tools: Any) -> list:
    """Each tool's name and description, and the names of its parameters. Templates reword the rest."""
    said = []
    for tool in tools if isinstance(tools, list) else [tools]:
        function = function_of(tool)
        schema = function.get("parameters")
        names = schema.get("properties") if isinstance(schema, dict) else None
        said += [function.get("name", tool), function.get("description")]
        said += list(names) if isinstance(names, dict) else []
    return said


def _said_in_calls(calls: Any) -> Any:
    if not isinstance(calls, list):
        return calls
    return [
        [value for name, value in function_of(call).items() if name not in ("id", "type", "index")] or call
        for call in calls
    ]


def _holds(text: str, value: Any) -> bool:
    return all(leaf in text or _holds_rewritten(text, leaf) for leaf in _leaves(value))


def _leaves(value: Any) -> Iterator[str]:
    """The texts and whole numbers in a value. Other values have several spellings, so their keys stand in."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += [name if type(item) in (float, bool) else item for name, item in value.items()]
        elif isinstance(value, list):
            pending += value
        elif type(value) in (str, int):
            yield str(value).strip()


def _holds_rewritten(text: str, wanted: str) -> bool:
    text, at = text.lower(), 0
    for match in _PIECES.finditer(_SWITCHES.sub("\n", wanted)):
        for piece in (match[0].lower(), json.dumps(match[0])[1:-1].lower()):
            # Going on from the last piece keeps the search linear, unless the template reorders them.
            if (found := text.find(piece, at)) >= 0 or (found := text.find(piece)) >= 0:
                at = found + len(piece)
                break
        else:
            return False
    return True
