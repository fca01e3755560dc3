"""A row of a Parquet or Arrow file, as the record that JSON Lines would give.

Arrow gives each nested object the fields of all the others, as nulls, and `datasets` stores a field of mixed
types as JSON text. Both are undone. A null within that JSON was written by the user, and stays.
"""

import json
import re
from typing import Any

from hyperlaunch.config import migrations
from hyperlaunch.config.schema.data import FieldsConfig
from hyperlaunch.data.chat.conversation import is_tool_role
from hyperlaunch.data.records.findings import Findings
from hyperlaunch.data.sources.columnar import JsonCell

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')


class TableRows:
    def __init__(self, fields: FieldsConfig, findings: Findings) -> None:
        self._fields, self._findings = fields, findings
        self._text_fields = {"text", "prompt", "completion", fields.chosen, fields.rejected, fields.system}
        self._text_fields |= {*fields.text, *fields.prompt, *fields.completion}

    def record(self, row: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(value, name in self._text_fields) for name, value in row.items()}

    def _value(self, value: Any, is_text: bool = False) -> Any:
        if type(value) is JsonCell:
            return self._decoded(value, is_text)
        if type(value) is list and value and type(value[0]) is not int:  # Lists of tokens are long.
            is_map = type(value[0]) is tuple
            return self._value(dict(value)) if is_map else [self._value(item) for item in value]
        if type(value) is dict:
            given = {name: item for name, item in value.items() if item is not None}
            content = self._fields.content if self._says_text(given) else None
            return {name: self._value(item, name == content) for name, item in given.items()}
        return value

    def _says_text(self, message: dict[str, Any]) -> bool:
        """A tool's result may be an object, which `datasets` writes without spaces."""
        role, content = message.get(self._fields.role), message.get(self._fields.content)
        if role is None or type(content) is not JsonCell:
            return False
        return not is_tool_role(role) or re.search(r"\s", _STRING.sub("", content)) is not None

    def _decoded(self, cell: JsonCell, is_text: bool) -> Any:
        """`datasets` stores a text that is valid JSON as it is: the answer 1.50 must not become a number.

        Messages and parts that stay text for that reason are found later, as they are in any other file.
        """
        if is_text and not cell.startswith('"'):
            return str(cell)
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            return str(cell)
        self._findings.note(migrations.JSON_COLUMN)
        return value
