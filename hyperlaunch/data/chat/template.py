"""A Jinja chat template in the dialect of `transformers`. It comes with a model, so it runs in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.nodes import Name
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.records.pictures import IN_MESSAGE, PLACEHOLDER
from hyperlaunch.errors import InputError

Message = dict[str, Any]
Variables = Mapping[str, Any]
"""What a record gives the template beside its messages, such as `tools`."""

PROBE = "7c1e0probe5d9b"
"""Stands in for a text, to see where the template puts it."""
QUESTION: Message = {"role": "user", "content": "?"}
ANSWER: Message = {"role": "assistant", "content": PROBE}

# The same files must give the same tokens on every day, or a run could not resume.
_TODAY = datetime(2025, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateFailure(BadRecord):
    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"the chat template fails on it ({cause}). Fix the record, or set data.chat_template."
        )
        self.cause = cause


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates ask for these at every message, and vetting them is most of the time to render.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class Template:
    """`origin` names the file for messages, and `tokens` holds `eos_token` and its like."""

    def __init__(self, source: str, origin: str, tokens: Mapping[str, str]) -> None:
        self.source, self.origin = source, origin
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = to_json
        source = _GENERATION_TAG.sub(lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(
                f"{origin}: line {error.lineno} of the chat template is broken: {error.message}. "
                "Fix it, or name another in data.chat_template."
            ) from None
        self.variable_names = {name.name for name in environment.parse(source).find_all(Name)}
        # One flat dict: Jinja would otherwise copy its chain of globals, slowly, at every call.
        extras = {"raise_exception": _raise_exception, "strftime_now": _TODAY.strftime}
        self._template.globals = {**environment.globals, **tokens, **extras, "tools": None, "documents": None}
        self._takes_parts = cache(self._try_parts)

    def render(self, messages: Sequence[Message], variables: Variables, prompt: bool = False) -> str:
        written = [_in_parts(x) if self._takes_parts(x["role"], IN_MESSAGE in x) else x for x in messages]
        return self._render(written, variables, prompt)

    @cached_property
    def picture_text(self) -> str:
        """All that it writes for a picture, with any tokens around the placeholder."""
        one, two = (
            self.attempt([{"role": "user", "content": PLACEHOLDER * count + PROBE, IN_MESSAGE: True}], {})
            for count in (1, 2)
        )
        start = len(commonprefix([one, two]))  # noqa: RUF071
        return two[start : start + len(two) - len(one)]

    def _try_parts(self, role: str, has_pictures: bool) -> bool:
        """Only parts can hold a picture, and the templates of some processors read no plain text at all."""
        message = {"role": role, "content": PROBE}
        question = _in_parts(QUESTION) if role != "user" and self._takes_parts("user", False) else QUESTION
        before = [] if role in ("system", "developer", "user") else [question]
        after = [question] if role in ("system", "developer") else []

        def writes(form: Message) -> bool:
            with suppress(TemplateFailure):
                text = self._render([*before, form, *after], {}, False)
                return PROBE in text and f"'{PROBE}'" not in text and f'"{PROBE}"' not in text
            return False

        return (has_pictures or not writes(message)) and writes(_in_parts(message))

    def _render(self, messages: list[Message], variables: Variables, prompt: bool) -> str:
        try:
            return self._template.render(variables, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailure(error) from None

    def attempt(self, messages: Sequence[Message], variables: Variables, prompt: bool = False) -> str:
        """Empty where the template fails."""
        try:
            return self.render(messages, variables, prompt)
        except TemplateFailure:
            return ""


def _in_parts(message: Message) -> Message:
    if not isinstance(content := message.get("content"), str):
        return message
    parts: list[Message] = []
    for index, text in enumerate(content.split(PLACEHOLDER) if IN_MESSAGE in message else [content]):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return message | {"content": parts}


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
