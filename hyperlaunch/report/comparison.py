"""Several runs side by side: their results, the keys that differ, their curves, and their answers."""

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
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.machine.urls import is_url
from hyperlaunch.report.answers import Answers, read_answers
from hyperlaunch.report.charts import Chart
from hyperlaunch.report.results import RunResults
from hyperlaunch.rollouts.metrics import EACH_REWARD

Table = list[list[str]]
"""The first row holds the headings."""

_REWARDS = {"reward": "Reward", "eval_reward": "Held-out reward"}
_LOSSES = {"loss": "Training loss", "eval_loss": "Evaluation loss"}
_OTHER_CURVES = {
    "accuracy": "Accuracy",
    "eval_accuracy": "Held-out accuracy",
    "answer_tokens": "Tokens of an answer",
    "cut_off": "Share of answers cut off",
    "equal_groups": "Share of groups with equal rewards",
    "entropy": "Entropy",
    "kl": "KL from the starting model",
    "sampler_gap": "Gap between sampler and trainer",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "real_tokens_per_s": "Tokens a second",
}
_OF_SAMPLING = {
    "answer_tokens": ("length", ".1f"),
    "cut_off": ("cut off", ".0%"),
    "entropy": ("entropy", ".3f"),
    "sampler_gap": ("sampler gap", ".1e"),
}


@dataclass(frozen=True)
class Comparison:
    """Runs go by their numbers, from 1, since the names of their folders are often long and alike."""

    names: dict[int, str]
    results: Table
    sampling: Table  # of each run's last step. Empty if no run samples.
    differences: Table
    notes: list[str]
    main_charts: list[Chart]
    other_charts: list[Chart]
    answers: dict[int, list[list[Answers]]]  # for each run and kind, the first and the latest


def compare(runs: Sequence[RunResults]) -> Comparison:
    numbered = dict(enumerate(runs, start=1))
    paths = {number: "/" + str(run.folder) for number, run in numbered.items()}  # A URL has no root.
    parent = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    names = {n: shown(_name(run, os.path.relpath(paths[n], parent))) for n, run in numbered.items()}
    answers = {number: _answers(run) for number, run in numbered.items()}
    notes = [f"Run {number}: {problem}" for number, run in numbered.items() for problem in run.problems]
    if len({run.eval_data_id for run in runs} - {None}) > 1:
        notes.append(
            "The runs were evaluated on different data or objectives, so those losses do not compare."
        )
    configs = {number: written_tree(run.run) for number, run in numbered.items() if run.run is not None}
    functions = _reward_functions(runs)
    results = [{"run": str(n), "folder": names[n], **_figures(run)} for n, run in numbered.items()]
    sampling = [
        {"run": str(number), **_sampling_figures(run, functions)}
        for number, run in numbered.items()
        if "answer_tokens" in run.curves
    ]
    with_losses = {number: run for number, run in numbered.items() if not run.has_rewards}
    each_reward = {name: f"Reward of {function}" for name, function in functions.items()}
    return Comparison(
        names,
        _table(results),
        _table(sampling) if sampling else [],
        _differences(configs),
        notes,
        _charts(numbered, _REWARDS) + _charts(with_losses, _LOSSES),
        _charts(numbered, each_reward | _OTHER_CURVES),
        {number: own for number, own in answers.items() if own},
    )


def _name(run: RunResults, relative: str) -> str:
    """A folder that shares nothing with the others, or a URL that shares no bucket, stands whole."""
    is_whole = is_url(relative) or f"/{relative}" == str(run.folder)
    return str(run.folder) if is_whole else relative


def _answers(run: RunResults) -> list[list[Answers]]:
    try:
        return read_answers(run.folder, run.last_step, run.problems)
    except HyperlaunchError as error:
        run.problems.append(f"Its answers are not shown: {error}")
        return []


def _reward_functions(runs: Sequence[RunResults]) -> dict[str, str]:
    """By their curves. A single function needs none beside that of the reward."""
    names = [name for run in runs for name in run.curves if name.startswith(EACH_REWARD)]
    return {name: shown(name.removeprefix(EACH_REWARD)) for name in names} if len(set(names)) > 1 else {}


def _sampling_figures(run: RunResults, functions: dict[str, str]) -> dict[str, str]:
    rewards = {
        f"reward of {function}": _formatted(run.last(name), ".4f") for name, function in functions.items()
    }
    return rewards | {
        heading: _formatted(run.last(name), form) for name, (heading, form) in _OF_SAMPLING.items()
    }


def _table(rows: list[dict[str, str]]) -> Table:
    """A column that no run has a figure for is left out."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] or "-" for heading in headings] for row in rows)]


def _figures(run: RunResults) -> dict[str, str]:
    best = run.best_evaluation
    seconds = sum(value for value in run.values("step_s") if 0 < value < 1e7)
    peak_bytes = max(run.values("peak_memory_bytes"), default=None)
    loss, eval_loss, best_value = run.last("loss"), run.last("eval_loss"), best and best[1]
    if run.has_rewards:
        loss, eval_loss, best_value = None, None, best and 0 - best[1]
    return {
        "state": run.state,
        "steps": str(run.last_step),
        "epochs": _formatted(run.last("epoch"), ".2f"),
        "loss": _formatted(loss, ".4f"),
        "eval loss": _formatted(eval_loss, ".4f"),
        "reward": _formatted(run.last("reward"), ".4f"),
        "eval reward": _formatted(run.last("eval_reward"), ".4f"),
        "best eval": _formatted(best_value, ".4f"),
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
