"""A `Run` as it is kept in a run folder, and as it travels to the ranks."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hyperlaunch.config.compose import compose_over
from hyperlaunch.config.from_environment import SECTION, stored_section, written_tree
from hyperlaunch.config.overrides import config_dirs_of
from hyperlaunch.config.places import absolute
from hyperlaunch.config.recipes import CONFIG_FILE, FORMAT_VERSION, pop_stored_keys
from hyperlaunch.config.schema.run import Reference, Run
from hyperlaunch.config.schema.table import run_from_tree
from hyperlaunch.config.settings import Origin, expand, removal
from hyperlaunch.config.store import Store
from hyperlaunch.config.yaml_file import dump_yaml, read_yaml, short_path
from hyperlaunch.errors import InputError
from hyperlaunch.folders import refuse_url


def to_plain(run: Run) -> dict[str, Any]:
    """The run as a recipe spells it, in values that JSON can hold, with its version. It holds no secret."""
    keys = written_tree(run) | stored_section(run)
    return {"format_version": FORMAT_VERSION, **keys, "search_path": list(run.search_path)}


def to_ranks(run: Run) -> dict[str, Any]:
    """For `from_launcher`. It holds the values of the references too, and must not leave this machine."""
    return {"run": to_plain(replace(run, references=())), "references": list(map(asdict, run.references))}


def from_launcher(message: Mapping[str, Any]) -> Run:
    references = (
        Reference(**each | {"variables": tuple(each["variables"])}) for each in message["references"]
    )
    return replace(from_plain(message["run"]), references=tuple(references))


def from_plain(stored: Mapping[str, Any]) -> Run:
    """The reverse of `to_plain`, for a run without references. Keys that it lacks take their defaults."""
    tree = {"format_version": FORMAT_VERSION, **stored}
    search_path = pop_stored_keys(tree, "the stored config")
    return run_from_tree(tree, search_path=search_path)


def save_run(run: Run, file: str | Path) -> None:
    """Write the file whole or not at all."""
    partial = Path(f"{file}.partial")
    with partial.open("w", encoding="utf-8") as stream:
        stream.write(dump_yaml(to_plain(run)))
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def load_run(run_dir: str | Path, overrides: Sequence[str] = (), forget: Collection[str] = ()) -> Run:
    """The run that a folder holds, wherever the folder has moved to, with overrides on top.

    The keys in `forget` take their defaults in place of their stored values. A reference to the environment
    is resolved if its variables are set. Whoever needs its value calls `require_variables`.
    """
    refuse_url("The run folder ", run_dir)
    folder = Path(absolute(str(run_dir), Path.cwd()))
    file = folder / CONFIG_FILE
    if not os.path.isfile(file):
        raise InputError(
            f"{short_path(folder)} is not a run folder: it has no {CONFIG_FILE}. "
            "Name the folder that was run.dir in training."
        )
    tree = read_yaml(file, slack=16)
    if "format_version" not in tree:
        raise InputError(f"{short_path(file)} has no format_version, so training did not write it.")
    if overrides or forget or SECTION in tree:
        store = Store(config_dirs_of(overrides))
        changes = [change for name in forget for change in removal(name)]
        changes += expand("run.dir", str(folder), Origin(literal=True))
        return compose_over(store, [store.add_recipe(file, tree), store.add(changes)], overrides)
    try:
        run = from_plain({str(name): value for name, value in tree.items()})
    except InputError as error:
        raise InputError(f"{short_path(file)}: {error}") from None
    return replace(run, run=replace(run.run, dir=str(folder)))
