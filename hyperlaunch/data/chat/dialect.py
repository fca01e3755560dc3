"""Templates disagree on how roles, calls, tools and results are spelled. Each is asked what it can read.

A spelling that the template reads is kept, so the text is the one that `transformers` renders. Only one that
it would fail on, leave out or encode twice is changed.
"""

from functools import cache, cached_property
from typing import Any

from hyperlaunch.data.chat.conversation import TOOL_ROLES, function_of
from hyperlaunch.data.chat.template import ANSWER, PROBE, QUESTION, Message, Template, Variables, to_json
from hyperlaunch.data.records.fields import parsed

_STAND_INS = {
    "developer": ("system",),
    "tool": ("ipython", "function"),
    "function": ("tool", "ipython"),
    "ipython": ("tool", "function"),
}
_CALL_ID = "call00000"  # Mistral's templates insist on nine characters.
_ARGUMENTS = {"key": PROBE}
_REPLY: Message = {"role": "assistant", "content": "!"}


def sample_tool(name: str, wrapped: bool = True) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}, "required": []}
    tool = {"name": name, "description": ".", "parameters": schema}
    return _wrapped(tool) if wrapped else tool


def sample_call(name: str, arguments: Any, wrapped: bool = True, call_id: str = _CALL_ID) -> dict[str, Any]:
    call = {"id": call_id, "name": name, "arguments": arguments}
    return _wrapped(call) if wrapped else call


def sample_result(content: Any, role: str = "tool", call_id: str = _CALL_ID) -> Message:
    return {"role": role, "content": content, "name": "f", "tool_call_id": call_id}


def calling(*calls: dict[str, Any], content: str | None = "") -> Message:
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


class Dialect:
    """`variables` are the least that the template needs."""

    def __init__(self, template: Template, variables: Variables) -> None:
        self._template, self._variables = template, variables
        self._role = cache(self._find_role)
        self._reads_result = cache(self._try_result)
        self._reads_text_arguments = cache(self._try_text_arguments)

    def message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role in _STAND_INS:
            message = message | {"role": self._role(role)}
            if not isinstance(content, str) and not self._reads_result(isinstance(content, dict)):
                message["content"] = to_json(content)
        if isinstance(calls := message.get("tool_calls"), list):
            message = message | {"tool_calls": [self._call(call) for call in calls]}
            if content == "":
                message["content"] = self._call_form[0]
        return message

    def variables(self, variables: Variables) -> Variables:
        tools = variables.get("tools")
        if isinstance(tools, list) and self._needs_wrapped_tools:
            return {**variables, "tools": [_wrapped(tool) for tool in tools]}
        return variables

    @cached_property
    def refuses_system(self) -> bool:
        return not self._text({"role": "system", "content": "."}, QUESTION, ANSWER)

    def _call(self, call: Any) -> Any:
        if not function_of(call):
            return call
        if self._needs_wrapped_calls:
            call = _wrapped(call)
        function = function_of(call)
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not self._reads_text_arguments("function" in call):
            function = function | {"arguments": parsed(arguments.strip() or "{}")}
        elif isinstance(arguments, dict) and isinstance(self._call_form[1], str):
            function = function | {"arguments": to_json(arguments)}
        if "function" not in call:
            return function
        if self._needs_type:
            call = {"type": "function"} | call
        return call | {"function": function}

    def _text(self, *messages: Message) -> str:
        return self._template.attempt(messages, self._variables)

    @cached_property
    def _call_form(self) -> tuple[str | None, Any]:
        """An empty content and a form of arguments with which the template writes a call."""
        for content in ("", None):
            for arguments in (_ARGUMENTS, to_json(_ARGUMENTS)):
                if PROBE in self._text(QUESTION, calling(sample_call("f", arguments), content=content)):
                    return content, arguments
        return "", _ARGUMENTS

    def _call_text(self, arguments: Any, wrapped: bool = True) -> str:
        return self._text(QUESTION, calling(sample_call("f", arguments, wrapped), content=self._call_form[0]))

    @cached_property
    def _needs_wrapped_calls(self) -> bool:
        arguments = self._call_form[1]
        return PROBE not in self._call_text(arguments, wrapped=False) and PROBE in self._call_text(arguments)

    @cached_property
    def _needs_type(self) -> bool:
        content, arguments = self._call_form
        call = sample_call("f", arguments)
        del call["type"]
        return PROBE not in self._text(QUESTION, calling(call, content=content))

    def _try_text_arguments(self, wrapped: bool) -> bool:
        text = to_json(_ARGUMENTS)
        return text in self._call_text(text, wrapped)

    @cached_property
    def _needs_wrapped_tools(self) -> bool:
        bare, wrapped = (
            self._template.attempt([QUESTION, _REPLY], {"tools": [sample_tool(PROBE, wrapped)]})
            for wrapped in (False, True)
        )
        return PROBE not in bare and PROBE in wrapped

    def _result_text(self, content: Any, role: str) -> str:
        call = self.message(calling(sample_call("f", {"key": "."})))
        return self._text(QUESTION, call, sample_result(content, role), _REPLY)

    def _find_role(self, role: str) -> str:
        for name in (role, *_STAND_INS[role]):
            if name in TOOL_ROLES:
                text = self._result_text(PROBE, name)
            else:
                text = self._text({"role": name, "content": PROBE}, QUESTION, _REPLY)
            if PROBE in text:
                return name
        return role

    def _try_result(self, is_object: bool) -> bool:
        content = _ARGUMENTS if is_object else [_ARGUMENTS]
        return PROBE in self._result_text(content, self._role("tool"))


def _wrapped(entry: Any) -> Any:
    """A call or a tool in OpenAI's form."""
    if not function_of(entry) or "function" in entry:
        return entry
    outer = {name: entry[name] for name in ("id",) if name in entry}
    inner = {name: value for name, value in entry.items() if name not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}
