"""Read a YAML file as people save it, with a line for each key and limits on what it can cost.

Scalars stay text, for the schema to type. The tree is built from the parser's events, so a limit
stops the parser at once, and an alias counts as everything that it stands for.
"""

import json
import os
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from hyperlaunch.config.values import NULLS, Bare, guess, shown
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place, Url

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 2000


class Name(str):
    """A key of a mapping, and the line that it stands on."""

    line: int


def short_path(file: Place) -> str:
    """A path for a message: relative if it lies under the working folder."""
    if isinstance(file, Url):
        return shown(file)
    return shown(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def read_yaml(file: Path, slack: int = 1) -> dict[Name, Any]:
    """The file's mapping. `slack` multiplies the limits, for a file that several recipes were merged into."""
    return deepcopy(_parse(read_text(file, MAX_BYTES * slack), short_path(file), slack))


@lru_cache(maxsize=16)  # A resume reads its checkpoint's config a dozen times.
def _parse(text: str, label: str, slack: int) -> dict[Name, Any]:
    try:
        return _Tree(yaml.parse(text, yaml.SafeLoader), label, slack).document()
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{label}:{line}: a control character is not allowed in YAML. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text, label) from None
    except (ValueError, OverflowError):
        raise InputError(f"{label}: a \\U escape names no character. Use single quotes.") from None


def dump_yaml(tree: dict[str, Any]) -> str:
    """YAML that `read_yaml` and any other reader take back as the same values."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        style = '"' if not text.isprintable() else "'" if guess(text) != text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def read_text(file: Path, limit: int = MAX_BYTES) -> str:
    """The file's text, from UTF-8, UTF-16 or UTF-32."""
    label = short_path(file)
    try:
        with file.open("rb") as stream:
            raw = stream.read(limit + 1)
    except OSError as error:
        raise InputError(f"{label} cannot be read: {os.strerror(error.errno or 0)}.") from None
    if len(raw) > limit:
        raise InputError(f"{label} is larger than the limit of {limit // 1024} KiB. Is it a recipe?")
    try:
        return raw.decode(json.detect_encoding(raw))  # YAML has JSON's rules for encodings.
    except UnicodeDecodeError as error:
        line, encoding = error.object.count(b"\n", 0, error.start) + 1, error.encoding.upper()
        raise InputError(f"{label}:{line}: this is not {encoding} text. Save it as UTF-8.") from None


def _explain(error: yaml.MarkedYAMLError, text: str, label: str) -> InputError:
    mark, opened = error.problem_mark, error.context_mark
    line = mark.line + 1 if mark else 1
    if mark and text[mark.index : mark.index + 1] == "\t":
        return InputError(f"{label}:{line}: YAML does not allow a tab here. Use spaces.")
    if opened and "simple key" in str(error.context):
        return InputError(f"{label}:{opened.line + 1}: broken YAML: this line is not `key: value`.")
    context = f", {error.context} from line {opened.line + 1}" if opened and opened.line + 1 != line else ""
    return InputError(
        f"{label}:{line}: broken YAML: {error.problem}{context}. "
        "Check the indentation, and put quotes around text that holds : [ { or *."
    )


class _Tree:
    def __init__(self, events: Iterator[Any], label: str, slack: int) -> None:
        self.events, self.label = events, label
        self.max_values, self.max_depth = MAX_VALUES * slack, MAX_DEPTH * min(slack, 4)
        self.max_characters = MAX_BYTES * slack
        self.num_values = self.num_characters = 0
        self.anchors: dict[str, Any] = {}

    def document(self) -> dict[Name, Any]:
        tree = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self.node(event, 0)
                if tree is not None and value is not None:
                    raise self.error(event, "a second YAML document starts here. Remove the --- above it.")
                if not isinstance(value, dict | None):
                    raise self.error(event, "expected `key: value` lines, with a space after the colon.")
                tree = value if tree is None else tree
        if tree is None:
            raise InputError(f"{self.label} is empty. `hyperlaunch init` writes a recipe to start from.")
        return tree

    def error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self.label}:{event.start_mark.line + 1}: {message}")

    def count(self, event: Any, value: Any, depth: int) -> None:
        self.num_values += 1
        if self.num_values > self.max_values:
            raise self.error(event, f"more than the limit of {self.max_values} values, aliases expanded.")
        texts = value if isinstance(value, dict) else [value] if isinstance(value, str) else ()
        self.num_characters += sum(map(len, texts))
        if self.num_characters > self.max_characters:
            raise self.error(
                event, f"aliases expand to more than the limit of {self.max_characters // 1024} KiB."
            )
        if depth > self.max_depth:
            raise self.error(event, f"nested deeper than the limit of {self.max_depth} levels.")
        for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self.count(event, item, depth + 1)

    def node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"*{event.anchor} names no finished anchor. Put text in quotes.")
            self.count(event, self.anchors[event.anchor], depth)
            return self.anchors[event.anchor]
        self.count(event, None, depth)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self.error(event, f"the tag {shown(event.tag)} is not supported. Remove it.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = event.value
            if not event.style and not event.tag:
                value = None if value in NULLS else Bare(value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.node(item, depth + 1) for item in self.children()]
        else:
            value = self.mapping(depth)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[Name, Any]:
        own: dict[Name, Any] = {}
        merged: dict[Name, Any] = {}
        for event in self.children():
            line = event.start_mark.line + 1
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error(event, "a key must be plain text. Put it in quotes.")
            name = Name(event.value)
            name.line = line
            if name in own:
                first = next(other.line for other in own if other == name)
                raise self.error(event, f"duplicate key {shown(name)}, also on line {first}. Keep one.")
            value = self.node(next(self.events), depth + 1)
            if name != "<<":
                own[name] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise self.error(event, "<< needs an alias of a mapping.")
                merged = other | merged
        return {name: value for name, value in merged.items() if name not in own} | own
