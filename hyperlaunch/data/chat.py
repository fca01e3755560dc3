"""Conversations as text, with the stretches that the assistant wrote.

A turn is what the template adds to the generation prompt, up to its end-of-turn token:

    <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\nHello<|im_end|>\\n
                                                           ^^^^^^^^^^^^^^^

Turns are found by rendering and never by searching for their text, which the user's turn may hold as well.
"""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from os.path import commonprefix
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hyperlaunch.errors import InputError

Message = dict[str, Any]
Span = tuple[int, int]

_PROBE = "7c1e0probe5d9b"
# The same files must give the same tokens on every day, or a run could not resume.
_TODAY = datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")


class BadRecord(Exception):
    """What is wrong with a record, and the fix. Whoever reads the file adds the place."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates ask for these numbers at every message, and vetting them is most of the time to render.
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class ChatTemplate:
    """A Jinja template in the dialect of `transformers`. It comes with a model, so it runs in a sandbox."""

    def __init__(self, source: str, origin: str, tokens: dict[str, str], specials: Iterable[str]) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = _to_json
        source = _GENERATION_TAG.sub(lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(
                f"{origin}: line {error.lineno} of the chat template is broken: {error.message}. "
                "Fix it, or name another in data.chat_template."
            ) from None
        # One flat dict: Jinja would otherwise copy its chain of globals, slowly, at every call.
        extras = {"raise_exception": _raise_exception, "strftime_now": _TODAY.strftime}
        self._template.globals = {**environment.globals, **tokens, **extras}

        question = [{"role": "user", "content": "?"}]
        self._prompts = self._render(question, None, True) != self._render(question, None, False)
        _, shown, after = self._render([*question, _probe()], None, False).partition(_PROBE)
        if not shown:
            raise InputError(
                f"{origin}: the chat template leaves out what the assistant says. "
                "Name another in data.chat_template."
            )
        # What follows the end-of-turn token is the template's to write, not the model's.
        closers = [(after.find(token), -len(token)) for token in specials if token.strip() and token in after]
        at, minus_length = min(closers, default=(len(after), 0))
        self.end_of_turn, self._trailer = after[at : at - minus_length], after[at - minus_length :]

    def texts(
        self, messages: Sequence[Message], turns: Sequence[int], tools: Any
    ) -> list[tuple[str, list[Span]]]:
        """The conversation up to the last of `turns`, with their spans.

        Some templates rewrite a turn once another follows, to drop its reasoning. Such a turn gets a text
        of its own, so that each is trained in the context in which the model will have to write it.
        """
        texts: list[tuple[str, list[Span]]] = []
        for index in reversed(turns):
            text = self._render(messages[: index + 1], tools, False)
            through = text.removesuffix(self._trailer)
            if not (texts and texts[0][0].startswith(through)):
                texts.insert(0, (text, []))
            texts[0][1].insert(0, (self._start(messages[:index], tools, through), len(through)))
        return texts

    def _start(self, before: Sequence[Message], tools: Any, through: str) -> int:
        if self._prompts and before and through.startswith(prompt := self._render(before, tools, True)):
            return len(prompt)
        header = self._render([*before, _probe()], tools, False).partition(_PROBE)[0]
        return len(commonprefix([header, through]))  # noqa: RUF071

    def _render(self, messages: Sequence[Message], tools: Any, prompt: bool) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(
                f"the chat template fails on it ({error}). Fix the record, or set data.chat_template."
            ) from None


def _probe() -> Message:
    return {"role": "assistant", "content": _PROBE}


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
