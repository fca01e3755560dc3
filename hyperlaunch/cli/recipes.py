"""`hyperlaunch recipes`, `init` and `schema`, for writing recipes."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from hyperlaunch.axolotl.translate import translate
from hyperlaunch.cli.commands import Parser
from hyperlaunch.config.places import SUFFIXES, absolute, recipe_files, shipped
from hyperlaunch.config.recipes import read_recipe
from hyperlaunch.config.reference import json_schema, markdown
from hyperlaunch.config.settings import Setting, texts
from hyperlaunch.config.values import shown
from hyperlaunch.config.yaml_file import read_text, short_path
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.machine.folders import refuse_url


def list_recipes(args: list[str]) -> int:
    """Each recipe with its first comment."""
    Parser("recipes").parse(args)
    files = recipe_files()
    width = max(map(len, files))
    for name, file in files.items():
        place = "" if file.parent == shipped("recipes") else f" ({short_path(file)})"
        print(f"{shown(name):{width}}  {_summary(file)}{place}".rstrip())
    return 0


def init(args: list[str]) -> int:
    parser = Parser("init")
    parser.add_argument("NAME", nargs="?", help="the recipe to copy (default: tiny); leave out with --from")
    parser.add_argument("FILE", nargs="?", help="the file to write (default: named after the source)")
    parser.add_argument("--from", dest="source", metavar="AXOLOTL_FILE", help="a recipe to translate")
    parser.add_argument("--gpus", type=int, metavar="N", help="the GPUs that axolotl's batch is meant for")
    given = parser.parse(args)
    if given.source is None:
        if given.gpus is not None:
            parser.error("--gpus goes with --from")
        _copy(given.NAME or "tiny", given.FILE)
    elif given.FILE:
        parser.error("with --from, name only the file to write")
    elif given.gpus is not None and given.gpus < 1:
        parser.error("--gpus needs 1 or more")
    else:
        _translate(Path(absolute(given.source, Path.cwd())), given.NAME, given.gpus)
    return 0


def _copy(name: str, file: str | None) -> None:
    files = recipe_files()
    if name not in files:
        raise InputError(
            f"there is no recipe {shown(name)} to copy.{did_you_mean(name, files)} "
            f"Use `hyperlaunch init NAME FILE`, with one of {', '.join(files)}."
        )
    _write(_new_file(file, files[name].stem, name), _movable_text(files[name]))


def _translate(source: Path, file: str | None, num_gpus: int | None) -> None:
    target = _new_file(file, f"{source.stem}_hyperlaunch", f"--from {shlex.quote(short_path(source))}")
    translation = translate(source, target.parent, num_gpus)
    _write(target, translation.recipe)
    for line in translation.account:
        print(line)


def _new_file(file: str | None, stem: str, arguments: str) -> Path:
    """The path to write. `stem` names it if `file` does not, and `arguments` are those before FILE."""
    refuse_url("FILE ", file or "")
    target = Path(absolute(file or f"{stem}.yaml", Path.cwd()))
    if os.path.isdir(target):
        target /= f"{stem}.yaml"
    elif target.suffix.lower() not in SUFFIXES:
        target = Path(f"{target}.yaml")
    if os.path.lexists(target):
        raise InputError(f"{short_path(target)} exists. Name another: hyperlaunch init {arguments} FILE")
    return target


def _write(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{short_path(target)} cannot be written: {error.strerror}.") from None
    argument = shlex.quote(f"+recipe={short_path(target)}")
    print(f"Wrote {short_path(target)}. Edit it, then train with: hyperlaunch {argument}")


def schema(args: list[str]) -> int:
    parser = Parser("schema")
    parser.add_argument("--markdown", action="store_true", help="print the manual's key reference")
    print(markdown() if parser.parse(args).markdown else json.dumps(json_schema(), indent=1) + "\n", end="")
    return 0


def _movable_text(file: Path) -> str:
    """The recipe with its comments, and its paths made absolute so that a copy means the same."""
    own = (entry for entry in read_recipe(file).entries if isinstance(entry, Setting))
    paths = {path for setting in own if setting.key.path for path in texts(setting.value)}
    text = read_text(file)
    events: list[Any] = list(yaml.parse(text, yaml.SafeLoader))
    for event in reversed(events):
        start, end = event.start_mark.index, event.end_mark.index
        if not isinstance(event, yaml.ScalarEvent) or not event.value.isprintable():
            continue
        path = absolute(event.value, file.parent)
        is_key = text[end:].lstrip(" ").startswith(":")
        if not is_key and (path in paths or (path.lower().endswith(SUFFIXES) and os.path.isfile(path))):
            text = text[:start] + json.dumps(path, ensure_ascii=False) + text[end:]
    return text


def _summary(file: Path) -> str:
    try:
        lines = read_text(file).splitlines()
    except InputError as error:
        return str(error)
    comments = (line.lstrip("# ") for line in lines if line.startswith("#"))
    return shown(next((c for c in comments if c and not c.startswith(("@package", "yaml-language"))), ""))
