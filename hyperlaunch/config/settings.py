"""One key's value, its removal, or one choice from a group, with the place where it was written."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_origin

from hyperlaunch.config.places import absolute
from hyperlaunch.config.schema.keys import Key, plain, unknown_key
from hyperlaunch.config.schema.run import Reference
from hyperlaunch.config.schema.table import GROUPS, KEYS, SECTIONS, item_kind
from hyperlaunch.config.values import coerce, shown, without_none
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import is_url, place_of

REQUIRED = "???"
VARS = "vars"
RUN_DIR_KEYS = ("run.dir", "hydra.run.dir", "hydra.sweep.dir")


@dataclass(frozen=True)
class Origin:
    """A line of a file, or the command line. Text from a `literal` origin holds no references."""

    file: Path | None = None
    line: int = 0
    literal: bool = False
    written_in: Path | None = None
    """For a stored reference, the folder of the recipe that it was copied from."""

    @property
    def folder(self) -> Path:
        return self.written_in or (self.file.parent if self.file else Path.cwd())

    def error(self, message: object) -> InputError:
        """The message on one line, behind its place."""
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(message))
        return InputError(f"{short_path(self.file)}:{self.line}: {text}" if self.file else text)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.error(error) from None


@dataclass(frozen=True)
class Choice:
    """`model=llama8b`. A name of None chooses nothing."""

    group: str
    name: str | None
    origin: Origin


@dataclass(frozen=True)
class _Change:
    path: tuple[str, ...]

    @property
    def parents(self) -> list[tuple[str, ...]]:
        """The paths of the sections and mappings that hold it."""
        return [self.path[:length] for length in range(1, len(self.path))]


@dataclass(frozen=True)
class Removal(_Change):
    """All that is at `path` in the tree goes back to its default. An entry of a mapping has none."""

    origin: Origin
    is_entry: bool = False


@dataclass(frozen=True)
class Setting(_Change):
    """A value at `path` in the tree. A `pending` one holds a reference, or is still required."""

    key: Key
    value: Any
    origin: Origin
    pending: bool = False
    unset: Reference | None = None
    """A stored reference that lacks a variable. `value` only holds its place."""

    def settle(self, value: Any) -> Any:
        """`value` in the key's type, with its paths made absolute."""
        with self.origin.blamed():
            typed = plain(self.key.convert(value))
            if not self.key.path or value is None or self.origin.literal:
                return typed
            return [self._anchor(item) for item in typed] if isinstance(typed, list) else self._anchor(typed)

    def _anchor(self, text: str) -> str:
        if not text:
            raise InputError(f"{self.key.name} has an empty path. Name one, or use null.")
        try:
            os.fsencode(text)
        except UnicodeError:
            raise InputError(f"{self.key.name}={shown(text)} cannot be the name of a file.") from None
        if is_url(text):
            return str(place_of(text))
        path = absolute(text, self.origin.folder)
        if callable(self.key.or_name):
            # In a folder that exists, `folder/name` is a mistyped path and no hub id.
            first_folder = absolute(text.partition("/")[0], self.origin.folder)
            is_name = self.key.or_name(text) and not os.path.lexists(first_folder)
        else:
            is_name = self.key.or_name and not text.startswith((".", "/", "~")) and not os.path.exists(path)
        return text if is_name else path


Change = Removal | Setting
Entry = Choice | Change


def find_key(name: str) -> tuple[tuple[str, ...], Key]:
    """The place in the tree and the rules of a key, or of one entry of a key that is a mapping."""
    if name in KEYS:
        return tuple(name.split(".")), KEYS[name]
    if name in RUN_DIR_KEYS:
        return ("run", "dir"), replace(KEYS["run.dir"], name=name)
    if name.startswith(f"{VARS}.") and all(name.split(".")):
        return tuple(name.split(".")), Key(name, name, Any, None)
    if name.partition(".")[0] == "hydra":
        raise InputError(f"unknown key {shown(name)}. Of Hydra's keys, use hydra.run.dir or hydra.sweep.dir.")
    for key in KEYS.values():
        if _is_mapping(key) and (entry := name.removeprefix(f"{key.name}.")) not in (name, ""):
            return (*key.name.split("."), entry), Key(name, entry, item_kind(key.kind), None)
    if any(name.startswith(f"{known}.") for known in KEYS):
        raise InputError(f"unknown key {shown(name)}. {name.rpartition('.')[0]} is set as a whole.")
    raise unknown_key(name, [*KEYS, *SECTIONS, "recipe", "defaults", VARS])


def expand(name: str, value: Any, origin: Origin) -> Iterator[Choice | Setting]:
    """What `name: value` says, one checked key at a time."""
    is_mapping = name in KEYS and _is_mapping(KEYS[name])
    is_branch = is_mapping or name in SECTIONS or name.partition(".")[0] in (VARS, "hydra")
    if isinstance(value, Mapping) and value and is_branch:
        for inner, item in value.items():
            yield from expand(f"{name}.{inner}", item, replace(origin, line=getattr(inner, "line", 0)))
    elif name in GROUPS and (isinstance(value, str) or (value is None and name == "hardware")):
        yield Choice(name, value and str(value), origin)
    elif name == VARS:
        if value:
            raise origin.error(f"{VARS}={shown(value)}: {VARS} is a section. Set {VARS}.NAME.")
    elif name not in SECTIONS:
        yield _setting(name, value, origin)
    elif value != {} and (value is not None or origin.file is None):
        if value is None:
            raise origin.error(f"{name}=null: {name} is a section. To set its keys back, write '~{name}'.")
        inner_keys = [key for key in KEYS if key.rpartition(".")[0] == name]
        raise origin.error(f"{name}={shown(value)}: {name} is a section. Set {', '.join(inner_keys)}.")


def removal(name: str) -> list[Entry]:
    """What `~name` on the command line says."""
    if name in GROUPS:
        return [Choice(name, None, Origin()), *(Removal((name, kept), Origin()) for kept in GROUPS[name])]
    if name in SECTIONS or name == VARS:
        return [Removal(tuple(name.split(".")), Origin())]
    if name in ("recipe", "defaults"):
        raise InputError(f"~{name}: a recipe cannot be removed. Leave it out, or remove some of its keys.")
    path, _ = find_key(name)
    return [Removal(path, Origin(), is_entry=".".join(path) not in KEYS)]


def nested(values: Iterable[tuple[tuple[str, ...], Any]]) -> dict[str, Any]:
    """A tree from paths and their values."""
    tree: dict[str, Any] = {}
    for (*parents, last), value in values:
        holder = tree
        for name in parents:
            if not isinstance(holder.get(name), dict):
                holder[name] = {}
            holder = holder[name]
        holder[last] = plain(value)
    return tree


def texts(value: Any) -> Iterator[str]:
    """Every piece of text in a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts(item)


def escaped(value: Any) -> Any:
    """Keep OmegaConf from reading finished text, such as the name of a folder, as a reference."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, str) and "${" in value:
        return re.sub(r"(?<!\\)(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value)
    return value


def _is_mapping(key: Key) -> bool:
    return get_origin(without_none(key.kind)) is dict


def _setting(name: str, value: Any, origin: Origin) -> Setting:
    with origin.blamed():
        path, key = find_key(name)
    setting = Setting(path, key, value, origin)
    if origin.literal or not any(re.search(r"\$\{|^\?\?\?$", text) for text in texts(value)):
        return replace(setting, value=setting.settle(value))
    with origin.blamed():
        return replace(
            setting, value=plain(coerce(value, Any, name) if key.kind is Any else value), pending=True
        )
