"""Read an axolotl recipe, and keep account of what becomes of each key."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.keys import Key
from hyperlaunch.config.settings import Origin
from hyperlaunch.config.values import Bare, coerce, shown
from hyperlaunch.config.yaml_file import Name


class AxolotlSection:
    """One mapping of the recipe: the whole of it, a data set, or a section such as `fsdp_config`.

    A key that is read counts as carried over, unless it is then dropped or skipped. An empty key says
    nothing, and is left out.
    """

    def __init__(self, file: Path, mapping: Mapping[Name, Any], prefix: str = "") -> None:
        self.file, self.prefix = file, prefix
        self.values = {str(name): value for name, value in mapping.items() if value not in (None, [], {})}
        self.lines = {str(name): name.line for name in mapping}
        self.read: set[str] = set()
        self.skipped: set[str] = set()
        self.dropped: dict[str, str] = {}
        self._inner: list[AxolotlSection] = []

    def get(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        """The value as a `kind`, which is a type or one of our keys."""
        if name not in self.values:
            return default
        self.read.add(name)
        value = self.values[name]
        value = Bare(value) if isinstance(value, str) else value  # To axolotl, "false" is false too.
        with self.origin(name).blamed():
            if isinstance(kind, Key):
                return replace(kind, name=self.prefix + name).convert(value)
            return coerce(value, kind, self.prefix + name)

    def drop(self, name: str, reason: str) -> None:
        """The key says something that the translation does not."""
        if name in self.values:
            self.dropped[name] = reason

    def skip(self, *names: str) -> None:
        """The translation does the same without these keys."""
        self.skipped.update(name for name in names if name in self.values)

    def section(self, name: str) -> "AxolotlSection":
        """The mapping under a key. It is empty if the key is absent."""
        return self._add_inner(name, self.values.get(name, {}), f"{name}.")

    def entries(self, name: str) -> list["AxolotlSection"]:
        """The mappings that a key lists."""
        value = self.values.get(name, [])
        items = value if isinstance(value, list) else [value]
        return [self._add_inner(name, item, f"{name}[{index}].") for index, item in enumerate(items)]

    def with_inner(self) -> Iterator["AxolotlSection"]:
        yield self
        for inner in self._inner:
            yield from inner.with_inner()

    def origin(self, name: str) -> Origin:
        """The line of a key, or the first line of the mapping if the key is absent."""
        return Origin(self.file, self.lines.get(name) or min(self.lines.values(), default=1))

    def _add_inner(self, name: str, value: Any, prefix: str) -> "AxolotlSection":
        if not isinstance(value, dict):
            raise self.origin(name).error(f"{name} holds {shown(value)}. It needs `key: value` lines.")
        self.read.add(name)
        self._inner.append(AxolotlSection(self.file, value, self.prefix + prefix))
        return self._inner[-1]
