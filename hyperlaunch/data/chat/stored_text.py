"""Tables keep one schema by storing lists and objects as text. A template must get what the text spells."""

import json
from contextlib import suppress
from typing import Any

from hyperlaunch.config import migrations
from hyperlaunch.data.records.fields import BadRecord, parsed, parsed_or_literal, shown
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.records.media import MEDIA_FIELDS, is_media_part

_TEXT_TYPES = ("text", "input_text", "output_text")
_OTHER_TYPES = ("reasoning_content", "thinking", "reasoning", "function_call", "tool_call")
_PART_FIELDS = {"type", "text", "value", "content", "annotations", "cache_control", "index", "signature"}
_PART_FIELDS |= {*_OTHER_TYPES, *MEDIA_FIELDS, "url", "path", "source", "detail", "input_audio"}
_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")


def decoded_content(content: Any, is_result: bool, findings: Findings) -> Any:
    """An answer may itself be JSON, so only a list in which every item is clearly a part is decoded."""
    given = parsed_or_literal(content) if isinstance(content, str) else content
    if not isinstance(given, list) or not given:
        return content
    parts = [parsed(part) for part in given]
    if parts == content or not all(_is_part(part, only_text=is_result) for part in parts):
        return content
    findings.note(migrations.PARTS_AS_TEXT)
    return parts


def decoded_tool(tool: Any, findings: Findings) -> Any:
    if not isinstance(tool, dict):
        return tool
    if "function" in tool:
        return tool | {"function": decoded_tool(_object(tool["function"], findings), findings)}
    for name in _SCHEMA_FIELDS:
        schema = _object(tool.get(name), findings)
        if isinstance(schema, str) and schema.lstrip().startswith("{"):
            raise BadRecord(f"a tool has the {name} {shown(schema)}, which are not valid JSON. Correct them.")
        if isinstance(schema, dict) and "properties" in schema:
            properties = _object(schema["properties"], findings)
            if isinstance(properties, dict):
                properties = {key: _object(value, findings) for key, value in properties.items()}
            schema = schema | {"properties": properties}
        if schema is not None:
            tool = tool | {name: schema}
    return tool


def decoded_call(call: Any, findings: Findings) -> Any:
    """Arguments in plain JSON text stay so, since some templates want that."""
    if not isinstance(call, dict):
        return call
    if "function" in call:
        return call | {"function": decoded_call(_object(call["function"], findings), findings)}
    if isinstance(parsed(call.get("arguments")), str):
        return call | {"arguments": _object(call["arguments"], findings)}
    return call


def _object(value: Any, findings: Findings) -> Any:
    """The object or list that a text spells, even if it was encoded twice. Else the value as it is."""
    if not isinstance(value, str):
        return value
    text = value
    with suppress(ValueError):
        text = json.loads(text) if text.startswith('"') else text
    if isinstance(found := parsed_or_literal(text), str):
        return value
    findings.note(migrations.TOOL_AS_TEXT)
    return found


def _is_part(part: Any, only_text: bool) -> bool:
    if not isinstance(part, dict):
        return False
    given = {name for name, value in part.items() if value is not None}
    if not given <= _PART_FIELDS:
        return False
    if part.get("type") in _TEXT_TYPES:
        return any(isinstance(part.get(name), str) for name in ("text", "value", "content"))
    return not only_text and "type" in given and (part["type"] in _OTHER_TYPES or is_media_part(part))
