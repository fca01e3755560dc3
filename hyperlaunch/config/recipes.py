"""What one file says: a recipe, a run folder's config, or a file of a config group."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hyperlaunch.config.from_environment import pop_references
from hyperlaunch.config.migrations import CONFIG_FORMAT, upgrade_config
from hyperlaunch.config.schema.table import GROUPS, KEYS, SECTIONS
from hyperlaunch.config.settings import Entry, Origin, Setting, expand
from hyperlaunch.config.values import coerce, shown
from hyperlaunch.config.yaml_file import Name, read_text, read_yaml, short_path
from hyperlaunch.errors import InputError

CONFIG_FILE = "config.yaml"
SELF = "_self_"


@dataclass(frozen=True)
class ConfigFile:
    """A file's defaults list as it is written, and its own keys, checked against the schema."""

    defaults: list[Any]
    defaults_origin: Origin
    entries: list[Entry]
    # The folders that a `_target_` is imported from.
    search_path: tuple[str, ...] = ()


def read_recipe(file: Path, tree: dict[Name, Any] | None = None) -> ConfigFile:
    """`tree` is the file's content, if that has been read already."""
    tree = read_yaml(file) if tree is None else tree
    if "format_version" not in tree:
        return _config_file(file, tree, search_path=(str(file.parent),))
    # A run folder's config is a recipe too. It names its own folders and references. All other text is final.
    search_path = pop_stored_keys(tree, short_path(file))
    references = pop_references(tree, file)
    recipe = _config_file(file, tree, search_path=search_path, literal=True)
    recipe.entries.extend(references)
    if file.name == CONFIG_FILE and os.path.isdir(file.parent / "checkpoints"):
        # The folder may have been moved or copied since. Its config never trains on in the old one.
        recipe.entries.extend(expand("run.dir", str(file.parent), Origin(literal=True)))
    return recipe


def read_group_file(group: str, file: Path) -> ConfigFile:
    """Its keys are those of the group's section, unless it has a header such as `# @package _global_`."""
    tree = read_yaml(file)
    header = re.search(r"^#\s*@package +(\S+)", read_text(file), re.MULTILINE)
    package = header[1] if header and header[1] != "_group_" else group.replace("/", ".")
    if group in GROUPS and all(f"{group}.{name}" in (*KEYS, *SECTIONS) for name in tree):
        package = group  # The keys leave no doubt.
    choice = _config_file(file, tree, prefix=f"{package}.".removeprefix("_global_."))
    if package == "hardware" and "name" not in tree:
        choice.entries[:0] = expand("hardware.name", file.stem, Origin(file, 1, literal=True))
    return choice


def pop_stored_keys(tree: dict[Any, Any], label: str) -> tuple[str, ...]:
    """Bring a stored config up to date, and take its version and its search path out. Returns the latter."""
    version = tree.pop("format_version", None)
    if str(version) not in map(str, range(1, CONFIG_FORMAT + 1)):
        raise InputError(
            f"{label} has format_version {shown(version)}, and this release reads up to {CONFIG_FORMAT}. "
            "Use the release of hyperlaunch that wrote it, or a newer one."
        )
    upgrade_config(tree, int(version))
    return coerce(tree.pop("search_path", ()), tuple[str, ...], f"{label}: search_path")


def _config_file(
    file: Path,
    tree: dict[Name, Any],
    prefix: str = "",
    search_path: tuple[str, ...] = (),
    literal: bool = False,
) -> ConfigFile:
    defaults, defaults_origin, entries = [], Origin(file), list[Entry]()
    for name, value in tree.items():
        origin = Origin(file, name.line, literal)
        if name != "defaults":
            entries += expand(prefix + name, value, origin)
        elif value:
            defaults, defaults_origin = value if isinstance(value, list) else [value], origin
    if defaults.count(SELF) > 1:
        raise defaults_origin.error("defaults has _self_ more than once. Keep one.")
    _refuse_repeats(entries)
    return ConfigFile(defaults, defaults_origin, entries, search_path)


def _refuse_repeats(entries: Sequence[Entry]) -> None:
    """YAML cannot see that `train.steps: 1` repeats `train: {steps: 2}`."""
    lines: dict[str, int] = {}
    for entry in entries:
        if isinstance(entry, Setting):
            name = entry.key.name
            if name in lines:
                raise entry.origin.error(f"duplicate key {name}, also on line {lines[name]}. Keep one.")
            lines[name] = entry.origin.line
