"""What a run folder says of its run. The run may be of an earlier release, still going, or broken."""

import fcntl
import json
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.stored import load_run
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place, Url
from hyperlaunch.run_folder.disk import EVAL_FILE, METRICS_FILE
from hyperlaunch.run_folder.lease import seems_leased
from hyperlaunch.run_folder.lock import LOCK_FILE

Curve = list[tuple[int, float]]
"""Steps with their values. A value that was not finite is NaN."""


@dataclass
class RunResults:
    folder: Place
    run: Run | None = None
    # By the name of a field of metrics.jsonl or of eval.jsonl.
    curves: dict[str, Curve] = field(default_factory=dict)
    # What was evaluated on last.
    eval_data_id: Any = None
    problems: list[str] = field(default_factory=list)

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.curves.get(name, [])]

    def last(self, name: str) -> float | None:
        return self.curves[name][-1][1] if self.curves.get(name) else None

    @property
    def has_rewards(self) -> bool:
        """Then its losses say little: that of training stays near 0, and the other is minus the reward."""
        return "reward" in self.curves or "eval_reward" in self.curves

    @property
    def last_step(self) -> int:
        return self.curves["loss"][-1][0] if self.curves.get("loss") else 0

    @property
    def best_evaluation(self) -> tuple[int, float] | None:
        finite = [point for point in self.curves.get("eval_loss", []) if math.isfinite(point[1])]
        return min(finite, key=lambda point: point[1], default=None)

    @property
    def median_tokens_per_s(self) -> float | None:
        speeds = [x for x in self.values("real_tokens_per_s") if x > 0]
        return statistics.median(speeds) if speeds else None

    @property
    def state(self) -> str:
        if _is_locked(self.folder):
            return "running"
        if not self.last_step:
            return "no steps"
        if math.isnan(self.last("loss") or 0):
            return "diverged"
        if self.run is None:
            return "unknown"
        steps, epochs = self.run.train.steps, self.run.train.epochs
        reached_steps = steps is not None and self.last_step >= steps
        reached_epochs = epochs is not None and (self.last("epoch") or 0) >= epochs - 1e-6
        return "done" if reached_steps or reached_epochs else "stopped"


def read_run(folder: Place) -> RunResults:
    """What cannot be read is listed in `problems`."""
    results = RunResults(folder)
    try:
        results.run = load_run(folder)
    except InputError as error:
        results.problems.append(f"Its keys are not shown: {error}")
    for row in _read_rows(folder / METRICS_FILE, "loss", results.problems):
        if "tokens_per_s" in row:  # Earlier releases wrote only the rate with padding.
            row.setdefault("real_tokens_per_s", row["tokens_per_s"])
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float | None):
                results.curves.setdefault(name, []).append(_point(row, name))

    evaluations = _read_rows(folder / EVAL_FILE, "eval_loss", results.problems)
    if evaluations:
        results.eval_data_id = evaluations[-1].get("eval_data_id")
        same = [row for row in evaluations if row.get("eval_data_id") in (None, results.eval_data_id)]
        for name in dict.fromkeys(name for row in same for name in row if name.startswith("eval_")):
            numbers = [row for row in same if isinstance(row.get(name, ""), int | float | None)]
            results.curves[name] = [_point(row, name) for row in numbers]
        if len(same) < len(evaluations):
            results.problems.append("Its earlier evaluations were on other data, and are not shown.")
    return results


def _point(row: dict[str, Any], name: str) -> tuple[int, float]:
    value = row[name]
    return row["step"], float(value) if value is not None and abs(value) < 1e300 else math.nan


def _read_rows(file: Place, figure: str, problems: list[str]) -> list[dict[str, Any]]:
    """The rows that hold `figure`, in the order of their steps."""
    try:
        lines = file.read_bytes().splitlines(keepends=True)
    except FileNotFoundError:
        return []
    except OSError as error:
        problems.append(f"{short_path(file)} cannot be read: {error.strerror}.")
        return []
    rows, broken = {}, []
    for number, line in enumerate(lines, start=1):
        if row := _parse(line, figure):
            rows[row["step"]] = row
        elif line.strip() and line.endswith(b"\n"):  # A running run may be half way through its last line.
            broken.append(number)
    if broken:
        problems.append(
            f"{short_path(file)}:{broken[0]} is no row of results. Lines left out: {len(broken)}."
        )
    return [rows[step] for step in sorted(rows)]


def _parse(line: bytes, figure: str) -> dict[str, Any] | None:
    try:
        row: dict[str, Any] = json.loads(line)
        is_whole = type(row["step"]) is int and isinstance(row[figure], int | float | None)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return row if is_whole and 0 <= row["step"] < 2**63 else None


def _is_locked(folder: Place) -> bool:
    """A launch holds the lock for as long as it lives. The file alone may be that of a killed one."""
    if isinstance(folder, Url):
        return seems_leased(folder)
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
