"""Conversations as text, with the stretches that the assistant wrote. Nothing in them is lost in silence."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hyperlaunch.config import migrations
from hyperlaunch.data.chat.conversation import TOOL_ROLES, Conversation, function_of, other_fields
from hyperlaunch.data.chat.coverage import MessageShape, Part, left_out, outline, shape_of, shape_of_tools
from hyperlaunch.data.chat.dialect import Dialect, calling, sample_call, sample_tool
from hyperlaunch.data.chat.template import (
    ANSWER,
    PROBE,
    QUESTION,
    Message,
    Template,
    TemplateFailure,
    Variables,
)
from hyperlaunch.data.chat.turns import Turn, TurnWriter, first_token
from hyperlaunch.data.records.fields import BadRecord, parsed, shown_name
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.records.pictures import PLACEHOLDER, num_placeholders

Span = tuple[int, int]

_MOST_TURNS_WRITTEN_WHOLE = 16
_SAMPLES_BETWEEN_CHECKS = 128
_LIKE_A_TOKEN = re.compile(r"<[^\s<>]+>")
_NOT_AS_GENERATED = (
    "an answer does not follow the template's generation prompt, as only one of them has reasoning. It is "
    "trained as the template writes it. To match them, add the reasoning, or give the record the template's "
    'switch, as in "chat_template_kwargs": {"enable_thinking": true}.'
)


@dataclass
class _Prepared:
    """A record's chat in the template's dialect. `setting` is what its outline needs beside the shapes."""

    messages: list[Message]
    shapes: list[MessageShape]
    variables: Variables
    setting: tuple[tuple[bool, ...], str]
    fits: Callable[[str], bool]


@dataclass
class _Text:
    """A sample under way. Its `pieces` reach to the end of its last answer, which is message `last`."""

    pieces: list[str]
    spans: list[Span]
    trailer: str
    last: int
    is_joined: bool = False  # from turns that were written without their whole past

    def whole(self) -> str:
        return "".join(self.pieces) + self.trailer

    def extend(self, turn: Turn, known: int, index: int) -> None:
        """Add a turn, of whose text the first `known` characters stand for what is here already."""
        shift = self.spans[-1][1] - known
        self.pieces.append(turn.text[known : turn.end])
        self.spans.append((turn.start + shift, turn.end + shift))
        self.trailer, self.last = turn.text[turn.end :], index


class Chat:
    """`for_tools` marks a template that is only ever given records with tools."""

    def __init__(self, template: Template, specials: Sequence[str], eos: str, for_tools: bool) -> None:
        self._template, self._specials = template, specials
        least = {"tools": [sample_tool("f")]} if for_tools else {}
        self._dialect = Dialect(template, least)
        self.writer = TurnWriter(template, self._dialect, least, specials, eos)
        self._missing_in_outline = lru_cache(maxsize=4096)(self._check_outline)

    @property
    def picture_text(self) -> str:
        return self._template.picture_text

    def texts(
        self, conversation: Conversation, findings: Findings, fits: Callable[[str], bool]
    ) -> list[tuple[str, list[Span]]]:
        """The conversation up to its last counted turn, with the spans of those turns.

        Some templates rewrite a turn once another follows, to drop its reasoning. Such a turn gets a text
        of its own, so that each is trained in the context in which the model will have to write it. Each
        of them repeats the past, so a very long chat is followed only while a prompt `fits` into a sequence.
        """
        if not any(conversation.counted):
            return []
        given, counted, missing = self._without_refused_roles(conversation)
        chat = self._prepared(given, conversation.variables, fits)
        answers = [index for index, is_counted in enumerate(counted) if is_counted]

        texts, lost = self._write(chat, answers, findings, join=len(answers) > _MOST_TURNS_WRITTEN_WHOLE)
        if not all(self._is_as_written_whole(text, chat) for text in texts if text.is_joined):
            texts, lost = self._write(chat, answers, findings, join=False)
        if missing or lost:
            findings.dropped(missing + lost)
        if texts:
            self._report(chat.messages, texts[-1].last + 1, chat.variables, findings)
        for text in texts if findings.placeholder else ():
            num_used = len(conversation.messages) - len(given) + text.last + 1
            _check_pictures(conversation.messages[:num_used], text.whole(), findings.placeholder or "")
        return [(text.whole(), text.spans) for text in texts]

    def prompt(self, conversation: Conversation, findings: Findings) -> str:
        """The conversation with the generation prompt. It is checked as one with an answer would be."""
        given, _, missing = self._without_refused_roles(conversation)
        chat = self._prepared([*given, ANSWER], conversation.variables)
        missing += self._turn(chat, range(len(chat.messages)), 0)[1]
        if missing:
            findings.dropped(missing)
        text = self._template.render(chat.messages[:-1], chat.variables, prompt=True)
        if findings.placeholder:
            _check_pictures(conversation.messages, text, findings.placeholder)
        return text

    def whole(self, conversation: Conversation, findings: Findings) -> str:
        """The conversation as `apply_chat_template` writes it, whoever speaks last."""
        given, _, missing = self._without_refused_roles(conversation)
        if not given:
            return ""
        chat = self._prepared(given, conversation.variables)
        text = self._template.render(chat.messages, chat.variables)
        if missing := missing + left_out(chat.messages, 0, chat.variables.get("tools"), text, 0):
            findings.dropped(missing)
        return text

    def after_turn(self, answer: Message, replies: Sequence[Message], variables: Variables) -> str:
        """What follows the token at which the model stopped: the replies, and the next generation prompt.

        The answer is written with a stand-in for its text, so it does not matter how a template rewrites
        earlier turns.
        """
        stand_in = ANSWER
        if calls := answer.get("tool_calls"):
            made = [
                sample_call(
                    function_of(call)["name"], {"key": PROBE if call is calls[-1] else "."}, True, call["id"]
                )
                for call in calls
            ]
            stand_in = calling(*made)
        marked = [reply | {"content": PROBE} for reply in replies]
        if self._after(stand_in, marked, variables).count(PROBE) < len(replies):
            raise BadRecord(
                f"the chat template leaves out a message of the role {replies[-1]['role']}. Reply in another "
                "role, or set data.chat_template."
            )
        return self._after(stand_in, replies, variables)

    def _after(self, answer: Message, replies: Sequence[Message], variables: Variables) -> str:
        """`answer` has `PROBE` near its end."""
        chat = self._prepared([QUESTION, answer, *replies], variables)
        turn = self.writer.write(chat.messages[:2], chat.variables)
        closing = turn.text[: turn.end].partition(PROBE)[2]
        rest = self._template.render(chat.messages, chat.variables, prompt=True).partition(PROBE)[2]
        if rest.startswith(closing):
            return rest[len(closing) :]
        # Some templates end an earlier turn in another token than the last one.
        rest = rest[max([0, *(closing.rfind(stop) for stop in self.writer.stops)]) :]
        at, token = first_token(rest, self._specials)
        return rest[at + len(token) :]

    def call_text(self, name: str, arguments: dict[str, str]) -> str:
        """How the model is to write a call of a tool, through the token at which it stops."""
        chat = self._prepared(
            [QUESTION, calling(sample_call(name, arguments))], {"tools": [sample_tool(name)]}
        )
        turn = self.writer.write(chat.messages, chat.variables)
        return turn.text[turn.start : turn.end]

    def _prepared(
        self, given: Sequence[Message], variables: Variables, fits: Callable[[str], bool] = lambda _: True
    ) -> _Prepared:
        messages = [self._dialect.message(message) for message in given]
        variables = self._dialect.variables(variables)
        options = {name: value for name, value in variables.items() if name != "tools"}
        setting = (
            shape_of_tools(variables.get("tools")),
            json.dumps(options, default=str) if options else "{}",
        )
        return _Prepared(messages, list(map(shape_of, given)), variables, setting, fits)

    def _write(
        self, chat: _Prepared, answers: list[int], findings: Findings, join: bool
    ) -> tuple[list[_Text], list[Part]]:
        """The samples, and what the template leaves out of them.

        Writing each answer with its whole past takes time that grows as the square of the turns. With `join`,
        an answer is written after the chat's opening and the answer before it, and added to the text so far.
        """
        texts: list[_Text] = []
        missing: dict[str, str] = {}
        opening = next(index for index, shape in enumerate(chat.shapes) if shape[0] == "assistant")
        for index in answers:
            text, turn, known = texts[-1] if texts else None, None, 0
            if join and text:
                places = [*range(opening), *range(text.last, index + 1)]
                turn, lost, known = self._continuation(chat, places, opening + 1)
                # A refusal must number the message as the whole chat does.
                turn = turn if all(kind in missing for kind, _ in lost) else None
            is_joined = turn is not None
            if turn is None:
                turn, lost = self._turn(chat, range(index + 1), text.last + 1 if text else 0)
                missing |= lost
                known = text.spans[-1][1] if text and turn.text.startswith("".join(text.pieces)) else 0
            if not self._has_answer(chat.messages[index], lost, findings):
                continue
            is_due = text and not known and len(texts) % _SAMPLES_BETWEEN_CHECKS == 0
            if is_due and not chat.fits(turn.text[: turn.start]):
                findings.note(
                    "the later answers of a long chat are dropped, as they lie beyond train.seq_len."
                )
                findings.note(migrations.LATE_ANSWERS)
                break
            if not turn.as_generated:
                findings.note(_NOT_AS_GENERATED)
            if text and known:
                text.extend(turn, known, index)
                text.is_joined = is_joined
            else:
                texts.append(
                    _Text([turn.text[: turn.end]], [(turn.start, turn.end)], turn.text[turn.end :], index)
                )
        return texts, list(missing.items())

    def _turn(self, chat: _Prepared, places: Sequence[int], first: int) -> tuple[Turn, list[Part]]:
        """The messages at `places` as text, and what it lacks of them from the `first` of those on."""
        messages = [chat.messages[at] for at in places]
        turn = self.writer.write(messages, chat.variables)
        lost = self._missing_in_outline(tuple(chat.shapes[at] for at in places), first, *chat.setting)
        tools = None if first else chat.variables.get("tools")
        return turn, lost + left_out(messages, first, tools, turn.text, turn.start)

    def _continuation(
        self, chat: _Prepared, places: list[int], first: int
    ) -> tuple[Turn | None, list[Part], int]:
        """As `_turn`, and the length of the text before `first`. No turn, if that text is rewritten."""
        try:
            before = self.writer.write([chat.messages[at] for at in places[:first]], chat.variables)
            turn, lost = self._turn(chat, places, first)
        except TemplateFailure:  # It may need the messages that were left out.
            return None, [], 0
        return turn if turn.text.startswith(before.text[: before.end]) else None, lost, before.end

    def _is_as_written_whole(self, text: _Text, chat: _Prepared) -> bool:
        """False for a template that looks further back, as one that numbers the turns does."""
        turn = self.writer.write(chat.messages[: text.last + 1], chat.variables)
        return (turn.text, (turn.start, turn.end)) == (text.whole(), text.spans[-1])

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
                if self._is_first_without_effect(name, index, messages[:num_used], variables, findings):
                    findings.unused(f"the field {shown_name(name)} of messages")
            calls = message.get("tool_calls")
            for call in calls if isinstance(calls, list) else ():
                if isinstance(parsed(function_of(call).get("arguments") or {}), str):
                    findings.note("the arguments of a call are not a JSON object, and are trained as text.")

    def _is_first_without_effect(
        self, name: str, index: int, messages: list[Message], variables: Variables, findings: Findings
    ) -> bool:
        """Whether the text is the same without this field of a message. Each field is tried once."""
        message = messages[index]
        if name in ("id", "tool_call_id") or (name == "name" and message["role"] in TOOL_ROLES):
            return False  # These only tie a result to its call.
        if (message["role"], name) in findings.tried:
            return False
        findings.tried.add((message["role"], name))
        without = list(messages)
        without[index] = {other: value for other, value in message.items() if other != name}
        return self._template.attempt(without, variables) == self._template.attempt(messages, variables)

    @cached_property
    def _no_stop_note(self) -> str:
        if self.writer.end_of_turn:
            return ""
        if marker := _LIKE_A_TOKEN.search(self.writer.after_answer):
            cause = f"ends an answer with {marker[0]}, which is no token of this tokenizer"
        elif self._specials:
            cause = "ends an answer with no special token"
        else:
            return ""  # Bytes have no token to stop at.
        return (
            f"the chat template {cause}, so no stop token is trained or exported. End its answers with "
            "{{ eos_token }}, or set data.tokenizer to the one that it was written for."
        )


def _check_pictures(messages: Sequence[Message], text: str, placeholder: str) -> None:
    wanted, found = sum(map(num_placeholders, messages)), text.count(placeholder)
    if found > wanted:
        raise BadRecord(f"{placeholder} stands for no picture. Write {PLACEHOLDER} where each one belongs.")
    if found < wanted:
        raise BadRecord(
            f"the chat template writes {placeholder} for {found} of the record's {wanted} pictures. Move "
            "them into the user's messages, or set data.chat_template."
        )
