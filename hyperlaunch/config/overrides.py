"""Read `key=value` from the command line, with Hydra's parser for lists and mappings.

Hydra's grammar refuses `=`, `(`, `~` and `é` in a value, and paths have them. It also types a value by its
look, where the schema types it by its key. So Hydra sees a placeholder for each word that the user typed:

    [é (1).txt, 1.10]    is parsed as    [w0,w1]
"""

import os
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, get_origin

from hyperlaunch.config.schema.table import SECTIONS
from hyperlaunch.config.settings import RUN_DIR_KEYS, VARS, find_key
from hyperlaunch.config.values import Bare, shown, without_none
from hyperlaunch.config.yaml_file import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from hyperlaunch.errors import InputError
from hyperlaunch.machine.folders import refuse_url

SEARCH_PATH = "hydra.searchpath"

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# Brackets that touch a word belong to it, as in `part[12].txt` and `${oc.env:NAME,default}`.
_BRACKETS = r"(?:\[[^\[\]]*\]|\([^()]*\)|\{(?:[^{}]|\{[^{}]*\})*\})"
_UNQUOTED = rf"(?:{_BRACKETS}(?=\s*[^\s,\]}}])|[^\s,:\[\]{{}}])(?:{_BRACKETS}|[^,:\[\]{{}}])*"
_WORD = re.compile(rf"\s*+(?:{_QUOTED}\s*(?![^,:\]}}])|{_UNQUOTED})", re.DOTALL)


def split_override(override: str) -> tuple[str, str]:
    """The key and the text of its value, which is empty for `~key`. `+` or `++` may stand before any key."""
    name, equals, text = override.partition("=")
    if override.startswith("~") and not override.startswith("~/"):
        if equals:
            raise InputError(f"{shown(override)}: a removal takes no value. Use {shown(name)}.")
        return name[1:], ""
    if not equals or override.startswith("-"):
        is_file = override.lower().endswith((".yaml", ".yml"))
        hint = f" Did you mean +recipe={shown(override)}?" if is_file else " See `hyperlaunch --help`."
        raise InputError(f"{shown(override)} is not of the form key=value.{hint}")
    if not text:
        raise InputError(f"{shown(override)} has no value. Give one, or null to clear the key.")
    if len(text) > MAX_BYTES:
        raise InputError(f"the value of {shown(name)} is longer than the limit of {MAX_BYTES // 1024} KiB.")
    return name.lstrip("+"), text


def parse_value(name: str, text: str) -> Any:
    """Text, None, or a list or mapping of them. Only a key that takes a list or a mapping has any syntax."""
    if text[0] + text[-1] in ("[]", "{}") and _takes_structure(name) and not os.path.exists(text):
        masked = MaskedValue(name, text)
        override = masked.parse()
        if override.is_sweep_override():
            raise InputError(f"{name}={shown(text)} gives several values. To sweep over them, add -m.")
        return masked.restore(override.value())
    return _scalar(text)


def config_dirs_of(overrides: Sequence[str]) -> list[Path]:
    """The folders that `hydra.searchpath` names, which is how `--config-dir` is passed on."""
    folders = []
    for name, text in map(split_override, overrides):
        value = parse_value(name, text) if name == SEARCH_PATH and text else []
        for item in value if isinstance(value, list) else [value]:
            folder = os.path.expanduser(str(item).removeprefix("file://"))
            refuse_url("the config folder ", folder)
            if not os.path.isdir(folder):
                raise InputError(f"the config folder {shown(item)} does not exist. Check --config-dir.")
            folders.append(Path(os.path.abspath(folder)))
    return folders


def hydra_parser() -> Any:
    # The ranks import this module too, and parse nothing.
    from hydra.core.override_parser.overrides_parser import OverridesParser

    return OverridesParser.create()


def _takes_structure(name: str) -> bool:
    if name in (*SECTIONS, VARS, SEARCH_PATH):
        return True
    if name == "recipe" or name in RUN_DIR_KEYS:
        return False
    kind = without_none(find_key(name)[1].kind)
    return kind is Any or get_origin(kind) is not None


def _scalar(text: str) -> str | None:
    if re.fullmatch(_QUOTED, text, re.DOTALL):
        return re.sub(rf"\\([\\{text[0]}])", r"\1", text[1:-1])
    return None if text == "null" else Bare(text)


class MaskedValue:
    """A value with a placeholder for each of its words."""

    def __init__(self, name: str, text: str) -> None:
        self.name, self.text = name, text
        self.words: list[str] = []
        masked = "".join(_WORD.sub(self._placeholder, text.strip()).split())
        self.masked = re.sub(r"(?<=[\d\]}]),(?=[\]}])", "", masked)  # Hydra refuses a trailing comma.

    def _placeholder(self, word: re.Match[str]) -> str:
        self.words.append(word[0])
        return f"w{len(self.words) - 1}"

    def parse(self) -> Any:
        """Hydra's `Override`, with placeholders in its value."""
        from hydra.errors import HydraException

        depths = accumulate((mark in "[{") - (mark in "]}") for mark in self.masked)
        if max(depths) > MAX_DEPTH + 1:
            raise self.error(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        if self.masked.count(",") >= MAX_VALUES:
            raise self.error(f"it passes the limit of {MAX_VALUES} values in all")
        try:
            return hydra_parser().parse_override(f"key={self.masked}")
        except HydraException:
            raise self.error(self._likely_mistake()) from None

    def _likely_mistake(self) -> str:
        """Hydra's own message would name placeholders and tokens."""
        if re.search(r"(^|[\[{,]),|,$", self.masked):
            return "an item is missing"
        if lone := re.search(r"(?<=\{)w\d+(?=:?[,}])|(?<=,)w\d+(?=:?\})", self.masked):
            return f"{shown(self.typed(lone[0]))} needs one value"
        return "a bracket, a comma or a colon is out of place"

    def typed(self, masked: str) -> str:
        """The text that the user typed for a part of the value. The only backslashes are Hydra's."""
        return re.sub(r"w(\d+)", lambda found: self.words[int(found[1])], masked.replace("\\", "")).strip()

    def restore(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.restore(item) for item in value]
        if not isinstance(value, dict):
            return _scalar(self.typed(value))
        entries: dict[Any, Any] = {}
        for placeholder, item in value.items():
            name = self.restore(placeholder)
            if name in entries:
                raise self.error(f"{shown(name)} needs one value")
            entries[name] = self.restore(item)
        return entries

    def error(self, problem: str) -> InputError:
        return InputError(
            f"{self.name}={shown(self.text)}: {problem}. Write a list as [a,b] and a mapping as "
            "{a:b}, with quotes around an item that holds a comma or a bracket."
        )
