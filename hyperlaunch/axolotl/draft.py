"""The recipe that a translation builds."""

import os
from typing import Any

from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.other_tools import NAMES
from hyperlaunch.config.schema.table import KEYS


class Draft:
    """Our keys with their values, and remarks on what behaves differently here."""

    def __init__(self, source: AxolotlSection) -> None:
        self.source = source
        self.values: dict[str, Any] = {}
        self.remarks: list[str] = []

    def copy(self, key: str, default: Any = None) -> Any:
        """Give our key the value of axolotl's name for it, or else axolotl's default."""
        for name in NAMES[key].axolotl.split():
            if name in self.source.values:
                return self.set(key, self.source.get(name, KEYS[key]))
        return self.set(key, default)

    def set(self, key: str, value: Any) -> Any:
        """None leaves the key at our default."""
        if value is not None:
            self.values[key] = value
        return value

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)


def is_local(path: str) -> bool:
    """Whether axolotl would read this from the disk. Its paths are relative to the working folder."""
    return path.startswith((".", "/", "~")) or os.path.lexists(path.partition("/")[0])
