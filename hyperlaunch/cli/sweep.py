"""`-m`: train once for each combination of values, one after another, and end with a table."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hyperlaunch.cli.status import status_of
from hyperlaunch.config.compose import compose_sweep
from hyperlaunch.config.overrides import config_dirs_of, split_override
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.sweeps import MAX_RUNS, sweep_values
from hyperlaunch.config.values import shown
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.machine.urls import Place, Url, place_of
from hyperlaunch.report.results import read_run

SWEEP_FLAGS = ("-m", "--multirun")
_STATES = {0: "done", 2: "refused", None: "not run"}


def combinations(overrides: list[str]) -> list[tuple[str, ...]]:
    """The overrides of each run. The last key varies fastest."""
    config_dirs = config_dirs_of(overrides)
    options = [list(dict.fromkeys(sweep_values(override, config_dirs))) for override in overrides]
    if (count := math.prod(map(len, options))) > MAX_RUNS:
        raise InputError(f"this sweep has {count} runs, and the limit is {MAX_RUNS}. Split it.")
    return list(itertools.product(*options))


def sweep(overrides: list[str], check: Callable[[Run], None], start: Callable[[Run], int]) -> int:
    """Every run is checked before the first starts. A failed run does not stop the rest; a signal does."""
    runs = _runs(overrides, check)
    statuses: dict[tuple[str, ...], int] = {}
    for number, (swept, run) in enumerate(runs.items(), start=1):
        print(f"Run {number} of {len(runs)}: {' '.join(map(shown, swept))}", flush=True)
        statuses[swept] = status_of(partial(start, run))
        if statuses[swept] > 128:
            break
    _print_results(runs, statuses)
    return max(statuses.values())


def _runs(overrides: list[str], check: Callable[[Run], None]) -> dict[tuple[str, ...], Run]:
    """Each run under the overrides that set it apart, in a folder named after them."""
    all_overrides = combinations(overrides)
    is_swept = [first != typed for first, typed in zip(all_overrides[0], overrides, strict=True)]
    names = [split_override(override)[0] for override in overrides]
    for name in itertools.compress(names, is_swept):
        if name != "recipe" and names.count(name) > 1:
            raise InputError(f"{shown(name)} is swept and also set. Give it once.")
    runs, generated, composed = {}, None, compose_sweep(all_overrides)
    for combination in all_overrides:
        swept = tuple(itertools.compress(combination, is_swept))
        try:
            run = next(composed)
            check(run)
        except InputError as error:
            raise InputError(f"With {' '.join(map(shown, swept))}: {error}" if swept else error) from None
        if run.dir_is_generated:
            generated = generated or run.run.dir
        top = generated if generated and run.dir_is_generated else run.run.dir
        folder = place_of(top) / _folder_name(swept)
        runs[swept] = replace(run, run=replace(run.run, dir=str(folder)))
    return runs


def _folder_name(swept: tuple[str, ...]) -> str:
    """Named by its values and not by a number, so that a longer sweep resumes the runs of a shorter one."""
    name = ",".join(swept) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def _print_results(runs: dict[tuple[str, ...], Run], statuses: dict[tuple[str, ...], int]) -> None:
    names = [override.partition("=")[0] for override in next(iter(runs))]
    rows = [[*names, "status", "steps", "loss", "eval loss", "tokens/s", "folder"]]
    for swept, run in runs.items():
        status, folder = statuses.get(swept), place_of(run.run.dir)
        state = _STATES.get(status, "stopped" if status and status > 128 else "failed")
        values = [shown(override.partition("=")[2]) for override in swept]
        rows.append([*values, state, *_figures(folder), short_path(folder)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _figures(folder: Place) -> list[str]:
    """The last step, its loss, the last evaluation, and the median speed."""
    try:
        if isinstance(folder, Url):
            folder.check()
        run = read_run(folder)
    except HyperlaunchError:  # The run has failed on the same bucket, and has said why.
        return ["-"] * 4
    figures = [(run.last_step or None, "d"), (run.last("loss"), ".4f"), (run.last("eval_loss"), ".4f")]
    figures.append((run.median_tokens_per_s, ",.0f"))
    return ["-" if value is None else format(value, form) for value, form in figures]
