"""Conversations as text, with the stretches that the assistant wrote. Nothing in them is lost in silence."""

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

from hyperlaunch.data.chat.conversation import TOOL_ROLES, Conversation, function_of, other_fields
from hyperlaunch.data.chat.coverage import MessageShape, Part, left_out, outline, shape_of, shape_of_tools
from hyperlaunch.data.chat.dialect import Dialect, sample_tool
from hyperlaunch.data.chat.template import Message, Template, TemplateFailure, Variables
from hyperlaunch.data.chat.turns import TurnWriter
from hyperlaunch.data.records.fields import parsed, shown_name
from hyperlaunch.data.records.findings import Findings

Span = tuple[int, int]

_LIKE_A_TOKEN = re.compile(r"<[^\s<>]+>")
_NOT_AS_GENERATED = (
    "an answer does not follow the template's generation prompt, as only one of them has reasoning. It is "
    "trained as the template writes it. To match them, add the reasoning, or give the record the template's "
    'switch, as in "chat_template_kwargs": {"enable_thinking": true}.'
)


class Chat:
    """`for_tools` marks a template that is only ever given records with tools."""

    def __init__(self, template: Template, specials: Sequence[str], eos: str, for_tools: bool) -> None:
        self._template, self._has_specials = template, bool(specials)
        least = {"tools": [sample_tool("f")]} if for_tools else {}
        self._dialect = Dialect(template, least)
        self.writer = TurnWriter(template, self._dialect, least, specials, eos)
        self._missing_in_outline = lru_cache(maxsize=4096)(self._check_outline)
        self._tried_fields: set[tuple[str, str]] = set()  # by role and name

    def texts(self, conversation: Conversation, findings: Findings) -> list[tuple[str, list[Span]]]:
        """The conversation up to its last counted turn, with the spans of those turns.

        Some templates rewrite a turn once another follows, to drop its reasoning. Such a turn gets a text
        of its own, so that each is trained in the context in which the model will have to write it.
        """
        if not any(conversation.counted):
            return []
        given, counted, missing = self._without_refused_roles(conversation)
        messages = [self._dialect.message(message) for message in given]
        variables = self._dialect.variables(conversation.variables)
        tools = variables.get("tools")
        shapes = tuple(map(shape_of, given))
        options = {name: value for name, value in variables.items() if name != "tools"}
        setting = (shape_of_tools(tools), json.dumps(options, default=str) if options else "{}")

        texts: list[tuple[str, list[Span]]] = []
        first = 0  # The messages before it stand in a text already.
        for index in (index for index, is_counted in enumerate(counted) if is_counted):
            through = messages[: index + 1]
            turn = self.writer.write(through, variables)
            lost = self._missing_in_outline(shapes[: index + 1], first, *setting)
            lost = lost + left_out(through, first, None if first else tools, turn.text, turn.start)
            missing += lost
            if not self._has_answer(messages[index], lost, findings):
                continue
            if not turn.as_generated:
                findings.note(_NOT_AS_GENERATED)
            spans = []
            if texts and turn.text.startswith(texts[-1][0][: texts[-1][1][-1][1]]):
                spans = texts.pop()[1]
            texts.append((turn.text, [*spans, (turn.start, turn.end)]))
            first = index + 1
        if missing:
            findings.dropped(missing)
        if texts:
            self._report(messages, first, variables, findings)
        return texts

    def _without_refused_roles(
        self, conversation: Conversation
    ) -> tuple[list[Message], list[bool], list[Part]]:
        """A template that fails on a system prompt loses it, as one that skips it does."""
        messages, counted = conversation.messages, conversation.counted
        if messages[0]["role"] in ("system", "developer") and self._dialect.refuses_system:
            return messages[1:], counted[1:], [("system", "the system prompt, which it does not support")]
        return messages, counted, []

    def _check_outline(
        self, shapes: Sequence[MessageShape], first: int, tool_shapes: Sequence[bool], options: str
    ) -> list[Part]:
        messages, tools = outline(shapes, tool_shapes)
        messages = [self._dialect.message(message) for message in messages]
        try:
            turn = self.writer.write(messages, json.loads(options) | {"tools": tools or None})
        except TemplateFailure:  # It needs more of a record than an outline has. The other search remains.
            return []
        names = [{"name": function_of(tool)["name"]} for tool in tools]  # A record's may have no more.
        return left_out(messages, first, None if first else names, turn.text, turn.start)

    def _has_answer(self, answer: Message, lost: list[Part], findings: Findings) -> bool:
        """False where the template has left nothing of it: the model must not learn to say nothing."""
        if answer["content"] and not answer["content"].isspace() and not lost:
            return True
        parts = {"assistant": "content", "tool_calls": "tool_calls", "reasoning": "reasoning_content"}
        written = {kind for kind, field in parts.items() if str(answer.get(field) or "").strip()}
        if not written:
            findings.note("an answer is empty, which teaches the model to say nothing.")
        elif written <= {kind for kind, _ in lost}:
            findings.note("an answer is not counted, as the chat template leaves nothing of it.")
            return False
        return True

    def _report(
        self, messages: list[Message], num_used: int, variables: Variables, findings: Findings
    ) -> None:
        if num_used < len(messages):
            findings.note("the messages after the last counted answer are not used.")
        if self._no_stop_note:
            findings.note(self._no_stop_note)
        for name in variables:
            if name != "tools" and name not in self._template.variable_names:
                findings.unused(f"{shown_name(name)} of chat_template_kwargs")
        end_of_turn = self.writer.end_of_turn
        for index, message in enumerate(messages[:num_used]):
            if end_of_turn and isinstance(message["content"], str) and end_of_turn in message["content"]:
                findings.note(f"a message holds {end_of_turn}, which is trained as the end of a turn.")
            if len(message) == 2:
                continue
            for name in other_fields(message):
                if self._is_first_without_effect(name, index, messages[:num_used], variables):
                    findings.unused(f"the field {shown_name(name)} of messages")
            calls = message.get("tool_calls")
            for call in calls if isinstance(calls, list) else ():
                if isinstance(parsed(function_of(call).get("arguments") or {}), str):
                    findings.note("the arguments of a call are not a JSON object, and are trained as text.")

    def _is_first_without_effect(
        self, name: str, index: int, messages: list[Message], variables: Variables
    ) -> bool:
        """Whether the text is the same without this field of a message. Each field is tried once."""
        message = messages[index]
        if name in ("id", "tool_call_id") or (name == "name" and message["role"] in TOOL_ROLES):
            return False  # These only tie a result to its call.
        if (message["role"], name) in self._tried_fields:
            return False
        self._tried_fields.add((message["role"], name))
        without = list(messages)
        without[index] = {other: value for other, value in message.items() if other != name}
        return self._template.attempt(without, variables) == self._template.attempt(messages, variables)

    @cached_property
    def _no_stop_note(self) -> str:
        if self.writer.end_of_turn:
            return ""
        if marker := _LIKE_A_TOKEN.search(self.writer.after_answer):
            cause = f"ends an answer with {marker[0]}, which is no token of this tokenizer"
        elif self._has_specials:
            cause = "ends an answer with no special token"
        else:
            return ""  # Bytes have no token to stop at.
        return (
            f"the chat template {cause}, so no stop token is trained or exported. End its answers with "
            "{{ eos_token }}, or set data.tokenizer to the one that it was written for."
        )
