"""A JSON Lines file that holds each step at most once, whatever moment the last launch died at."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hyperlaunch.run_folder.disk import writing

Row = dict[str, float]


class StepLog:
    """Opening it drops the rows after `resumed_step`, which the run is about to compute again."""

    def __init__(self, file: Path, resumed_step: int) -> None:
        self.file = file
        if file.exists():
            with writing(file):
                os.truncate(file, self._length_until(resumed_step))

    def _length_until(self, resumed_step: int) -> int:
        length = 0
        with self.file.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                try:
                    step = int(json.loads(line)["step"])
                except (ValueError, KeyError, TypeError):
                    pass  # Not ours to judge, and the rows after it are still good.
                else:
                    if step > resumed_step:
                        break
                length += len(line)
        return length

    def append(self, row: Row) -> None:
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in row.items()})
        self._write([line])

    def extend(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """The rows of one step, in one write."""
        self._write([json.dumps(row) for row in rows])

    def _write(self, lines: list[str]) -> None:
        with writing(self.file), self.file.open("ab") as stream:
            stream.write("".join(f"{line}\n" for line in lines).encode())

    def sync(self) -> None:
        """Before a checkpoint commits: its steps will never be computed again."""
        if self.file.exists():
            with self.file.open("ab") as stream:
                os.fsync(stream.fileno())
