"""An assistant's turn as text: the prompt that generation would give, the answer, and a token to stop at.

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                                                           ^start          ^end

Turns are found by rendering and never by searching for their text, which the user's turn may hold as well.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from hyperlaunch.data.chat.coverage import END_OF_REASONING
from hyperlaunch.data.chat.dialect import Dialect, calling, sample_call, sample_result
from hyperlaunch.data.chat.template import (
    ANSWER,
    PROBE,
    QUESTION,
    Message,
    Template,
    TemplateFailure,
    Variables,
)
from hyperlaunch.errors import InputError

_OPENS_REASONING = re.compile(r"(<(?!/)[^<>]*think[^<>]*>|\[think\]|thought)\s*$", re.IGNORECASE)


class Turn(NamedTuple):
    text: str
    start: int
    end: int
    as_generated: bool
    """False where the answer cannot follow the generation prompt, and stands as the template wrote it."""


class TurnWriter:
    """`specials` are the tokenizer's added tokens, and `eos` is the one at which any export stops."""

    def __init__(
        self, template: Template, dialect: Dialect, variables: Variables, specials: Iterable[str], eos: str
    ) -> None:
        self._template, self._dialect, self._variables, self._eos = template, dialect, variables, eos
        self._specials = [token for token in specials if token.strip()]
        try:
            prompt = template.render([QUESTION], variables, prompt=True)
            self._has_generation_prompt = prompt != template.render([QUESTION], variables)
            header, shown, self.after_answer = template.render([QUESTION, ANSWER], variables).partition(PROBE)
        except TemplateFailure as error:
            raise InputError(
                f"{template.origin}: given one question and its answer, the chat template fails on it "
                f"({error.cause}). Name another in data.chat_template."
            ) from None
        if not shown:
            raise InputError(
                f"{template.origin}: the chat template leaves out what the assistant says. "
                "Name another in data.chat_template."
            )
        self._can_prompt = self._has_generation_prompt or header.startswith(prompt)
        # What stands between the prompt and the answer's text, such as a space.
        self._lead = header.removeprefix(prompt) if header.startswith(prompt) else ""
        at, self.end_of_turn = self._find_end_of_turn()
        # What follows the end-of-turn token is the template's to write, not the model's.
        self._trailer = self.after_answer[at + len(self.end_of_turn) :]
        self._closer = self.end_of_turn
        self._has_own_end = bool(self.end_of_turn)
        if not self._has_own_end:  # Then the model stops by opening the next message, as GLM does.
            self._closer = self._opening_of(QUESTION, after=ANSWER)
            self.end_of_turn = self._closer.lstrip()

    def write(self, messages: Sequence[Message], variables: Variables) -> Turn:
        """The conversation through its last message, which is the assistant's."""
        answer = messages[-1]
        text = self._template.render(messages, variables)
        if END_OF_REASONING in (answer["content"] or ""):
            text = self._with_reasoning(text, messages, variables)
        text, start, as_generated = self._after_prompt(text, messages, variables)
        end = len(text) - len(self._trailer) * text.endswith(self._trailer)
        if self.end_of_turn and not text.endswith(self.end_of_turn, start, end):
            text, end = self._closed(text, start, end, "tool_calls" in answer)
        return Turn(text, start, end, as_generated)

    @cached_property
    def stops(self) -> tuple[str, ...]:
        """The tokens in which a turn can end."""
        return tuple(dict.fromkeys(filter(None, (self.end_of_turn, self._call_closer.lstrip()))))

    def _find_end_of_turn(self) -> tuple[int, str]:
        """The end token if it follows every answer, and not only the last. Else the first special token."""
        at, eos = first_token(self.after_answer, [self._eos])
        within = self._template.attempt([QUESTION, ANSWER, QUESTION], self._variables).partition(PROBE)[2]
        if eos and within.startswith(self.after_answer[:at] + eos):
            return at, eos
        return first_token(self.after_answer, self._specials)

    def _with_reasoning(self, text: str, messages: Sequence[Message], variables: Variables) -> str:
        """Some templates cut the reasoning even out of the last answer, though the model has to write it."""
        *before, answer = messages
        without = answer | {"content": answer["content"].rpartition(END_OF_REASONING)[2]}
        if text != self._template.attempt([*before, without], variables):
            return text
        header, shown, rest = self._template.attempt([*before, answer | ANSWER], variables).partition(PROBE)
        if not shown or header.rstrip().endswith(END_OF_REASONING):
            return text
        return header + answer["content"] + rest

    def _after_prompt(
        self, text: str, messages: Sequence[Message], variables: Variables
    ) -> tuple[str, int, bool]:
        *before, answer = messages
        prompt = self._template.attempt(before, variables, prompt=True) if before and self._can_prompt else ""
        # Without a generation prompt, what leads up to the answer is no more the model's than a role's name.
        uncounted = "" if self._has_generation_prompt else self._lead
        if prompt and text.startswith(prompt) and text.startswith(uncounted, len(prompt)):
            return text, len(prompt) + len(uncounted), True
        header = self._template.render([*before, ANSWER], variables).partition(PROBE)[0]
        start = _shared_length(header, text)
        if text.startswith(prompt):
            return text, start, True

        # The template writes the past differently once an answer follows, or its prompt says more.
        past = _shared_length(prompt, self._template.attempt(before, variables))
        reasons = answer.get("reasoning_content") or END_OF_REASONING in (answer["content"] or "")
        # No answer can follow a prompt that opens reasoning which it lacks, or closes reasoning which it has.
        conflicts = bool(reasons or _OPENS_REASONING.search(prompt, past))
        if conflicts and text.startswith(prompt[:past]):
            return text, start, False
        cut = min(start, len(header.removesuffix(self._lead)))
        skipped = 0 if self._has_generation_prompt else start - cut
        return prompt + text[cut:], len(prompt) + skipped, True

    def _closed(self, text: str, start: int, end: int, calls: bool) -> tuple[str, int]:
        stops = (*self.stops, self._eos) if self._eos else self.stops
        for written in (text[:end], text.rstrip()):
            if written.endswith(stops, start):
                return text, len(written)
        text = text[:end] + (self._call_closer if calls else self._closer)
        return text, len(text)

    @cached_property
    def _call_closer(self) -> str:
        """What ends a turn that calls tools, such as gpt-oss's <|call|>."""
        calls = [sample_call("f", {"key": PROBE}, call_id=f"call0000{number}") for number in range(2)]
        one, two = (self._dialect.message(calling(*calls[:count])) for count in (1, 2))
        if not self._has_own_end:
            return self._opening_of(self._dialect.message(sample_result(".")), after=one) or self._closer
        # A token that stands between two calls must not stop the model.
        texts = (self._template.attempt([QUESTION, message], self._variables) for message in (two, one))
        written = next(filter(None, texts), "").partition(PROBE)[2].removesuffix(self._trailer).rstrip()
        last = [token for token in self._specials if written.endswith(token) and written.count(token) == 1]
        return max(last, key=len, default=self._closer)

    def _opening_of(self, message: Message, after: Message) -> str:
        """The special token with which `message` begins, with any space before it."""
        past = self._template.attempt([QUESTION, after], self._variables)
        text = self._template.attempt([QUESTION, after, message], self._variables)
        # Only what follows the answer is compared, as the template may rewrite what comes before.
        past, text = past.partition(PROBE)[2], text.partition(PROBE)[2]
        following = text[_shared_length(past, text) :]
        at, token = first_token(following, self._specials)
        return following[:at] + token if token and not following[:at].strip() else ""


def first_token(text: str, tokens: Iterable[str]) -> tuple[int, str]:
    """Where the first of `tokens` stands, and which it is. The text's end and nothing, if there is none."""
    found = [(text.find(token), token) for token in tokens if token.strip() and token in text]
    return min(found, key=lambda pair: (pair[0], -len(pair[1])), default=(len(text), ""))


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071
