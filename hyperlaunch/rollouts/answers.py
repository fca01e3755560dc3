"""From sampled tokens to what rewards and environments read: a text, or the assistant's message."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from hyperlaunch.data.chat.conversation import function_of
from hyperlaunch.data.chat.template import Message
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.tokenizer import Tokenizer
from hyperlaunch.errors import InputError

# Few tokenizers have a `response_template` yet. These are the two common ways to write a call, in its terms.
_CALL_AS_JSON: dict[str, Any] = {
    "open": "<tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
_CALL_AS_TAGS: dict[str, Any] = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
_REASONING = {"open": "<think>", "close": "</think>", "content": "text"}
_ANCHOR = "\0"  # stands for the prompt
_LAST_TOKENS = 16  # enough for the opening of the reasoning, even in bytes


class AnswerReader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._own_template = tokenizer.files.config().get("response_template")

    def message(self, context: Sequence[int], ids: Sequence[int], tools: list[Any] | None) -> Message:
        """A turn that follows the tokens of `context`. What cannot be parsed is a plain text."""
        tokenizer, opened = self._tokenizer, self._opened_reasoning(context)
        template = self._own_template or (self._call_template if tools else None)
        if template:
            prefix = tokenizer.decode(context, skip_special=False) if self._own_template else _ANCHOR + opened
            if message := _parsed(tokenizer.decode(ids, skip_special=False), template, prefix, tools):
                return message
        text = tokenizer.decode(ids)
        # Without its opening tag, reasoning that was cut off would pass for the answer.
        # A special token is left out, as the one that closes it is.
        if opened and _REASONING["open"] in tokenizer.decode(context[-_LAST_TOKENS:]):
            text = opened + text
        return {"role": "assistant", "content": text.removeprefix(" ") if tokenizer.adds_space else text}

    def _opened_reasoning(self, context: Sequence[int]) -> str:
        """The tag and the spaces after it, if the generation prompt ends with them."""
        end = self._tokenizer.decode(context[-_LAST_TOKENS:], skip_special=False)
        _, tag, rest = end.rpartition(_REASONING["open"])
        return "" if not tag or rest.strip() else tag + rest

    def check_reads_calls(self) -> None:
        if not self._own_template and not self._call_template:
            raise InputError(
                "objective.environment has tools, and the chat template writes a call in a way that is not "
                "known. Add a response_template to the model's tokenizer_config.json, or read the calls in "
                "the environment's `reply`."
            )

    @cached_property
    def _call_template(self) -> dict[str, Any] | None:
        """The first that reads back a call which the chat template has written."""
        chat, call = self._tokenizer.chat(with_tools=True), {"name": "f", "arguments": {"key": "value"}}
        stops = "|".join(map(re.escape, filter(None, [*chat.writer.stops, self._tokenizer.eos, _ANCHOR])))
        for form in (_CALL_AS_JSON, _CALL_AS_TAGS):
            fields = {
                "reasoning_content": _REASONING,
                "tool_calls": form | {"close": "</tool_call>", "repeats": True},
                "content": {"close_pattern": stops, "content": "text", "repeats": True, "join": ""},
            }
            template = {"start_anchor": _ANCHOR, "fields": fields}
            with suppress(BadRecord):
                read = _parsed(chat.call_text("f", {"key": "value"}), template, "", None) or {}
                if [function_of(each) for each in read.get("tool_calls", ())] == [call]:
                    return template
        return None


def _parsed(text: str, template: dict[str, Any], prefix: str, tools: list[Any] | None) -> Message | None:
    try:
        from transformers.utils.chat_parsing import parse_response
    except ImportError:
        raise InputError(
            "Reading calls needs transformers: pip install 'hyperlaunch[transformers]'"
        ) from None
    try:
        message = parse_response(text, template, prefix=prefix, tools=tools)
    except Exception:  # A model may write anything, and the parser's errors have no common class.
        return None
    calls = [function_of(call) for call in message.pop("tool_calls", None) or ()]
    if not all(call and isinstance(call.get("arguments", {}), dict) for call in calls):
        return None
    message = {"role": "assistant", "content": ""} | message
    if calls:
        message["tool_calls"] = [
            {
                "id": f"call{number:05}",
                "type": "function",
                "function": call | {"arguments": call.get("arguments", {})},
            }
            for number, call in enumerate(calls)
        ]
    return message
