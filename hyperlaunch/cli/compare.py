"""`hyperlaunch compare`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from hyperlaunch.cli.commands import Parser
from hyperlaunch.cli.outputs import page_file
from hyperlaunch.config.places import absolute
from hyperlaunch.config.recipes import CONFIG_FILE
from hyperlaunch.config.yaml_file import short_path
from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Place, Url, is_url, place_of
from hyperlaunch.report.comparison import compare
from hyperlaunch.report.comparison_page import comparison_page
from hyperlaunch.report.comparison_text import print_comparison
from hyperlaunch.report.results import read_run
from hyperlaunch.run_folder.disk import METRICS_FILE


def main(args: list[str]) -> int:
    parser = Parser("compare")
    parser.add_argument("RUN_DIR", nargs="+", help="a run folder, or a folder of them such as a sweep's")
    parser.add_argument("--html", metavar="FILE", help="also write it as one page")
    given = parser.parse(args)
    page = None if given.html is None else page_file(given.html, "runs.html")
    folders = dict.fromkeys(folder for name in given.RUN_DIR for folder in _run_folders(name))
    comparison = compare([read_run(folder) for folder in folders])
    if page is not None:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(comparison_page(comparison), encoding="utf-8")
    print_comparison(comparison)
    if page is not None:
        print(f"Wrote {short_path(page)}.", file=sys.stderr)
    return 0


def _run_folders(name: str) -> list[Place]:
    folder = place_of(name if is_url(name) else absolute(name, Path.cwd()))
    if _is_run(folder):
        return [folder]
    if inner := [each for each in _inside(folder) if _is_run(each)]:
        return inner
    problem = f"it has no {CONFIG_FILE}" if folder.is_dir() else "there is no such folder"
    raise InputError(
        f"{short_path(folder)} is not a run folder: {problem}. Name the folder that was run.dir in training."
    )


def _inside(folder: Place) -> Sequence[Place]:
    return folder.children() if isinstance(folder, Url) else sorted(folder.glob("*"))


def _is_run(folder: Place) -> bool:
    if isinstance(folder, Url):
        return any((folder / name).is_file() for name in (CONFIG_FILE, METRICS_FILE))
    return any(os.path.isfile(folder / name) for name in (CONFIG_FILE, METRICS_FILE))
