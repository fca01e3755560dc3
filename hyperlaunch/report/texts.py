"""Texts for the trackers, and what their libraries say when they fail."""

import re
from dataclasses import dataclass

from hyperlaunch.machine.outages import without_credentials


@dataclass(frozen=True)
class Texts:
    """A table, such as a step's prompts with their answers. All rows have the same columns."""

    step: int
    name: str
    rows: list[dict[str, str | float]]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0])

    @property
    def cells(self) -> list[list[str | float]]:
        return [[row[column] for column in self.columns] for row in self.rows]


def describe_error(error: BaseException) -> str:
    """One line. A server's address may hold a password, which is left out."""
    line = " ".join(str(error).split()).rstrip(".")
    line = re.sub(r"[\w+]+://\S+", lambda url: without_credentials(url[0]), line)
    return f"{type(error).__name__}: {line}"
