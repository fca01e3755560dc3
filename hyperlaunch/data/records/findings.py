"""What reading found in the records that the user must accept, or should hear of."""

from collections.abc import Collection, Iterable
from typing import Any

from hyperlaunch.config.schema.data import DROPPABLE
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.records.media import kind_of

_MOST_UNUSED = 32


class NeedsSeqLen(Exception):
    """What a record gives depends on `train.seq_len`, unlike nearly all that is cached."""


class Findings:
    """`allowed` is `data.allow_dropped`. `file` and `line` are those of the record being read."""

    def __init__(
        self, allowed: Collection[str] = (), seq_len: int | None = None, placeholder: str | None = None
    ) -> None:
        self._allowed, self.seq_len = allowed, seq_len
        self.placeholder = placeholder
        """What the model's template writes for a picture. None if the run takes none."""
        self.file = self.line = 0
        self.unseen: set[str] = set()
        """Names from `data.fields` that no record has had so far."""
        self.tried: set[tuple[object, ...]] = set()
        """The fields that are looked at only where they first occur, and have been."""
        self._notes: dict[str, list[int]] = {}
        self._said: set[str] = set()
        self._unused: dict[str, tuple[int, int]] = {}

    def anew(self) -> "Findings":
        """For later records that are read elsewhere. `merge` takes it back."""
        later = Findings(self._allowed, self.seq_len, self.placeholder)
        later.unseen, later.tried = set(self.unseen), set(self.tried)
        return later

    def merge(self, later: "Findings") -> bool:
        """Add those of the next records, whose `tried` has only what they added.

        False, and nothing is added, if they took an occurrence of a field for the first that was not.
        """
        if not self.tried.isdisjoint(later.tried):
            return False
        self.tried |= later.tried
        self.unseen &= later.unseen
        for text, (count, *first) in later._notes.items():
            self._notes.setdefault(text, [0, *first])[0] += count
        for field, (self.file, self.line) in later._unused.items():
            self.unused(field)
        return True

    def start_record(self, line: int) -> None:
        self.line = line
        self._said.clear()

    def note(self, text: str) -> None:
        """Count the record under `text`, which therefore quotes nothing of it."""
        if text not in self._said:
            self._said.add(text)
            self._notes.setdefault(text, [0, self.file, self.line])[0] += 1

    def unused(self, field: str) -> None:
        if len(self._unused) < _MOST_UNUSED:
            self._unused.setdefault(field, (self.file, self.line))

    def dropped(self, parts: Iterable[tuple[str, str]]) -> None:
        """Refuse the record, unless the loss is accepted. A part is a key of `DROPPABLE` and its name."""
        found = dict(parts)
        if refused := [what for kind, what in found.items() if kind not in self._allowed]:
            accepted = ",".join(kind for kind in DROPPABLE if kind in found or kind in self._allowed)
            raise BadRecord(
                f"the chat template leaves out {' and '.join(refused)}. Name one that writes it in "
                f"data.chat_template, or train without it: data.allow_dropped=[{accepted}]."
            )
        for kind in found:
            self.note(f"the chat template leaves out {DROPPABLE[kind]}, as data.allow_dropped accepts.")

    def dropped_media(self, what: str, name: str) -> None:
        """Refuse the record, unless the loss is accepted. `name` is the field's, or the type of the part."""
        if self.placeholder:
            raise BadRecord(
                f"{what} holds {kind_of(name)}, and only text and pictures can be trained. Remove it, or "
                "such records."
            )
        if "media" not in self._allowed:
            accepted = ",".join(kind for kind in DROPPABLE if kind == "media" or kind in self._allowed)
            fix = f"such records, or train on their text alone: data.allow_dropped=[{accepted}]."
            if kind_of(name) != "media":
                raise BadRecord(f"{what} holds {kind_of(name)}, which cannot be trained. Remove {fix}")
            raise BadRecord(
                f"{what} holds {DROPPABLE['media']}, and this run trains only text. Name a model that takes "
                f"pictures, remove {fix}"
            )
        self.note(f"{what} is left out, as data.allow_dropped accepts.")

    def to_plain(self) -> list[list[Any]]:
        """Each note's text, its number of records (0: not counted), and the first one's file and line."""
        notes = [[text, *counts] for text, counts in self._notes.items()]
        if self._unused:
            text = (
                f"training does not use {', '.join(self._unused)}. If that matters, move it into a field "
                "that is read, or filter the records by it."
            )
            notes.insert(0, [text, 0, *next(iter(self._unused.values()))])
        return notes
