"""Text from `${oc.env:NAME}` may be a secret, so a run is stored and shown with the reference in its place.

    data:
      args: {token: '${oc.env:TOKEN}'}
    from_environment:
      data.args.token: {variables: [TOKEN]}

Whoever opens the run reads the variable anew, so a key can be rotated. What the run must know again for
certain keeps its value: numbers, switches and choices, and the names of the model and of its parts.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.schema.run import Reference, Run
from hyperlaunch.config.schema.table import item_kind, run_to_tree
from hyperlaunch.config.settings import VARS, Entry, Origin, Setting, expand, find_key, texts
from hyperlaunch.config.values import coerce
from hyperlaunch.errors import InputError

SECTION = "from_environment"
# A resume compares these, and an export builds the model from them. Their `args` go to the user's code.
_DEFINING = (
    *("run", "launch", "model", "lora", "objective", "data", "optimizer", "checkpoint"),
    *("pp", "tp", "audit", "passes", "hardware"),
)
# The data's fingerprint speaks for its files, wherever they lie.
_DATA_FILES = (("data", "path"), ("data", "eval_path"))


def is_withheld(setting: Setting, value: Any, tree: Mapping[str, Any]) -> bool:
    """Whether `value`, which `setting` took from the environment, stays out of what is stored of `tree`."""
    path, found = setting.path, list(texts(value))
    if path[0] == VARS:
        return True
    if not found or setting.key.choices:
        return False
    if path in _DATA_FILES:  # Other keys go by the number of entries, and pin the commits of hub ids.
        return len(found) == len(list(texts(setting.value))) and all(map(os.path.isabs, found))
    if path[:2] == ("model", "args"):  # Without a class of the user's, they are fields of a config.json.
        return tree["model"]["_target_"] is not None
    return item_kind(setting.key.kind) is Any or path[0] not in _DEFINING


def written_tree(run: Run, paths_too: bool = True) -> dict[str, Any]:
    """The run's keys with each reference in place of its value, and the `vars` that these may refer to."""
    tree = run_to_tree(run)
    for reference in run.references:
        if paths_too or reference.folder is None:
            *parents, last = find_key(reference.name)[0]
            reduce(lambda part, name: part.setdefault(name, {}), parents, tree)[last] = reference.written
    return tree


def stored_section(run: Run) -> dict[str, Any]:
    """What tells the references in `written_tree` from text that only looks like one."""
    entries = {
        reference.name: {"variables": list(reference.variables)}
        | ({} if reference.folder is None else {"folder": reference.folder})
        for reference in run.references
        if reference.variables
    }
    return {SECTION: entries} if entries else {}


def pop_references(tree: dict[Any, Any], file: Path) -> list[Entry]:
    """Take the references out of a stored config. One that lacks a variable stays as it is written."""
    entries: list[Entry] = []
    for name, facts in (tree.pop(SECTION, None) or {}).items():
        origin = Origin(file, getattr(name, "line", 0))
        path, key = find_key(name)
        try:
            written = reduce(lambda part, inner: part[inner], path[:-1], tree).pop(path[-1])
            variables, folder = coerce(facts["variables"], tuple[str, ...], SECTION), facts.get("folder")
        except (KeyError, TypeError, AttributeError):
            raise origin.error(f"{SECTION} does not describe a key {name} of this file. Remove it.") from None
        reference = Reference(str(name), plain(written), variables, folder and str(folder))
        if not reference.unset or not any("${" in text for text in texts(written)):  # The user has edited it.
            entries += expand(name, written, replace(origin, written_in=folder and Path(folder)))
        elif path[0] != VARS:
            is_mapping = item_kind(key.kind) is Any and key.kind is not Any
            entries.append(
                Setting(path, key, {} if is_mapping else reference.written, origin, unset=reference)
            )
    return entries


def require_variables(run: Run, *prefixes: str) -> None:
    """Refuse a stored run that lacks a variable for a key which begins with one of `prefixes`."""
    for reference in run.references:
        if reference.unset and reference.name.startswith(prefixes):
            raise InputError(
                f"{reference.name} comes from the environment, and the run folder does not hold its value. "
                f"Set {' and '.join(reference.unset)}."
            )
