"""The files in `RUN_DIR/rollouts`. Each row has the checksum of all rows, so a missing one is noticed too."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from hyperlaunch.machine.folders import replacing
from hyperlaunch.machine.urls import Url
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.run_folder.disk import writing

log = logging.getLogger(__name__)

ROLLOUTS_FOLDER = "rollouts"
_NAME = re.compile(r"(step|eval)-([0-9]+)\.jsonl")


P = TypeVar("P", Path, Url)


class StoredRollouts(Generic[P]):
    def __init__(self, run_folder: P) -> None:
        self._folder: P = run_folder / ROLLOUTS_FOLDER

    def file(self, step: int, held_out: bool = False) -> P:
        return self._folder / f"{'eval' if held_out else 'step'}-{step}.jsonl"

    def steps(self, held_out: bool = False) -> list[int]:
        files = self._folder.children() if isinstance(self._folder, Url) else self._folder.glob("*.jsonl")
        matches = (_NAME.fullmatch(file.name) for file in files)
        return sorted(int(match[2]) for match in matches if match and (match[1] == "eval") == held_out)

    def read(self, step: int, held_out: bool = False) -> list[Rollout] | None:
        """None if the file is missing or damaged."""
        file = self.file(step, held_out)
        try:
            with file.open("rb") as lines:
                rows = [json.loads(line) for line in lines]
            if {row.pop("checksum") for row in rows} == {_checksum(rows)}:
                return [Rollout(**row) for row in rows]
            problem = "its rows do not match their checksum"
        except FileNotFoundError:
            return None
        except OSError as error:
            problem = f"it cannot be read: {error.strerror}"
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            problem = "a line of it is no rollout"
        log.warning(f"{file} is damaged, and is not used: {problem}.")
        return None


class RolloutStore(StoredRollouts[Path]):
    def write(self, step: int, rollouts: Sequence[Rollout], held_out: bool = False) -> Path:
        file, rows = self.file(step, held_out), [vars(rollout) for rollout in rollouts]
        checksum = _checksum(rows)
        with writing(file):
            self._folder.mkdir(exist_ok=True)
            with replacing(file) as draft, draft.open("w", encoding="ascii") as lines:
                for row in rows:
                    lines.write(json.dumps(row | {"checksum": checksum}) + "\n")
        return file

    def remove_after(self, step: int) -> None:
        """Also what a launch was writing when it was killed."""
        later = [self.file(n, kind) for kind in (False, True) for n in self.steps(kind) if n > step]
        for file in (*later, *self._folder.glob("*.partial")):
            with writing(file):
                file.unlink(missing_ok=True)


def _checksum(rows: Sequence[dict[str, Any]]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row).encode())
    return digest.hexdigest()[:16]
