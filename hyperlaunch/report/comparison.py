"""Several runs side by side: their results, the keys that differ, and their curves."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from pathlib import Path
from typing import Any

from hyperlaunch.config.from_environment import written_tree
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.config.values import shown
from hyperlaunch.report.charts import Chart
from hyperlaunch.report.results import RunResults

Table = list[list[str]]
"""The first row holds the headings."""

_LOSSES = {"loss": "Training loss", "eval_loss": "Evaluation loss"}
_OTHER_CURVES = {"lr": "Learning rate", "grad_norm": "Gradient norm", "real_tokens_per_s": "Tokens a second"}


@dataclass(frozen=True)
class Comparison:
    """Runs go by their numbers, from 1, since the names of their folders are often long and alike."""

    names: dict[int, str]
    results: Table
    differences: Table
    notes: list[str]
    loss_charts: list[Chart]
    other_charts: list[Chart]


def compare(runs: Sequence[RunResults]) -> Comparison:
    numbered = dict(enumerate(runs, start=1))
    parent = os.path.commonpath([run.folder.parent for run in runs])
    names = {number: shown(run.folder.relative_to(parent)) for number, run in numbered.items()}
    notes = [f"Run {number}: {problem}" for number, run in numbered.items() for problem in run.problems]
    if len({run.eval_data_id for run in runs} - {None}) > 1:
        notes.append(
            "The runs were evaluated on different data or objectives, so those losses do not compare."
        )
    configs = {number: written_tree(run.run) for number, run in numbered.items() if run.run is not None}
    return Comparison(
        names,
        _results(numbered, names),
        _differences(configs),
        notes,
        _charts(numbered, _LOSSES),
        _charts(numbered, _OTHER_CURVES),
    )


def _results(runs: dict[int, RunResults], names: dict[int, str]) -> Table:
    """A column that no run has a figure for is left out."""
    rows = [{"run": str(number), "folder": names[number], **_figures(run)} for number, run in runs.items()]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] or "-" for heading in headings] for row in rows)]


def _figures(run: RunResults) -> dict[str, str]:
    best = run.best_evaluation
    seconds = sum(value for value in run.values("step_s") if 0 < value < 1e7)
    peak_bytes = max(run.values("peak_memory_bytes"), default=None)
    return {
        "state": run.state,
        "steps": str(run.last_step),
        "epochs": _formatted(run.last("epoch"), ".2f"),
        "loss": _formatted(run.last("loss"), ".4f"),
        "eval loss": _formatted(run.last("eval_loss"), ".4f"),
        "best eval": _formatted(best and best[1], ".4f"),
        "at step": str(best[0]) if best else "",
        "tokens/s": _formatted(run.median_tokens_per_s, ",.0f"),
        "peak GiB": _formatted(peak_bytes and peak_bytes / 2**30, ".2f"),
        "time": str(timedelta(seconds=math.ceil(seconds))) if seconds else "",
    }


def _formatted(value: Any, form: str) -> str:
    if value is None:
        return ""
    return format(value, form if abs(value) < 1e9 else ".3g")


def _differences(configs: dict[int, dict[str, Any]]) -> Table:
    """Empty if no key differs. The runs are the columns, unless there are many of them and few keys."""
    trees = configs.values()
    table = [["key", *(f"run {number}" for number in configs)]]
    for key in KEYS:
        # `hardware` is None as a whole where none is chosen.
        values = [reduce(lambda part, name: part and part[name], key.split("."), tree) for tree in trees]
        if key != "run.dir" and any(value != values[0] for value in values):
            table.append([key, *(_spelled(value) for value in values)])
    if len(table) == 1:
        return []
    if len(configs) > max(len(table), 4):
        return [list(column) for column in zip(["", *table[0][1:]], *table[1:], strict=True)]
    return table


def _spelled(value: Any) -> str:
    """As on the command line, where a path may be relative to the working folder."""
    return shown(value).replace(f"{Path.cwd()}{os.sep}", "")


def _charts(runs: dict[int, RunResults], titles: dict[str, str]) -> list[Chart]:
    charts = []
    for name, title in titles.items():
        curves = {number: run.curves.get(name, []) for number, run in runs.items()}
        if chart := Chart.of(title, curves, cut_spikes=name in _LOSSES):
            charts.append(chart)
    return charts
