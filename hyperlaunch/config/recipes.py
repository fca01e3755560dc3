"""Read a recipe, the recipes that it extends, and the files that it chooses from groups."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyperlaunch.config.places import find_choice, find_recipe, shipped
from hyperlaunch.config.schema import GROUPS
from hyperlaunch.config.settings import Choice, Origin, Setting, expand
from hyperlaunch.config.values import coerce, shown
from hyperlaunch.config.yaml_file import Name, read_yaml, short_path
from hyperlaunch.errors import InputError, did_you_mean

MAX_RECIPES = 16
FORMAT_VERSION = 1
CONFIG_FILE = "config.yaml"


@dataclass
class Layers:
    """What has been read so far, in the order in which it applies."""

    entries: list[Choice | Setting] = field(default_factory=list)
    search_path: list[str] = field(default_factory=list)
    num_recipes: int = 0

    def add_recipe(self, file: Path, children: tuple[Path, ...] = ()) -> None:
        """Add a recipe above its parents. `children` are the recipes that led to it."""
        self.num_recipes += 1
        self.add_tree(read_yaml(file), file, children)

    def add_tree(self, tree: dict[Name, Any], file: Path, children: tuple[Path, ...] = ()) -> None:
        # A run folder's config.yaml is a recipe too. Its text is final, and it names its own folders.
        stored = "format_version" in tree
        folders = pop_stored_keys(tree, short_path(file)) if stored else (str(file.parent),)
        origins = {name: Origin(file, name.line, literal=stored) for name in tree}
        defaults = tree.pop(Name("defaults"), None) or []
        defaults = defaults if isinstance(defaults, list) else [defaults]
        own = [entry for name, value in tree.items() for entry in expand(name, value, origins[name])]
        _refuse_repeats(own)
        if stored and file.name == CONFIG_FILE and os.path.isdir(file.parent / "checkpoints"):
            # The folder may have been moved or copied since. Its config never trains on in the old one.
            own += expand("run.dir", str(file.parent), Origin(literal=True))
        if defaults.count("_self_") > 1:
            raise origins[Name("defaults")].error("defaults has _self_ more than once. Keep one.")
        for item in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            if item == "_self_":
                self.add(own)
            else:
                self._add_default(item, origins[Name("defaults")], (*children, file))
        self.search_path[:0] = [folder for folder in folders if folder != str(shipped("recipes"))]

    def add(self, entries: list[Choice | Setting]) -> None:
        """Within one layer choices come first, so that `model.num_layers=2 model=tiny` keeps the 2."""
        self.entries += sorted(entries, key=lambda entry: isinstance(entry, Setting))

    def _add_default(self, item: Any, origin: Origin, chain: tuple[Path, ...]) -> None:
        group, name = "recipe", item
        if isinstance(item, dict) and len(item) == 1:
            ((spelling, name),) = item.items()
            origin, group = Origin(origin.file, spelling.line), spelling.removeprefix("override ").strip(" /")
        if group != "recipe" and group not in GROUPS:
            hint = did_you_mean(group, GROUPS)
            raise origin.error(f"defaults has no group {shown(group)}.{hint} Use {', '.join(GROUPS)}.")
        if not isinstance(name, str) or not name.isprintable():
            raise origin.error(f"defaults cannot hold {shown(item)}. List recipes, or `model: NAME`.")
        if group != "recipe":
            self.entries.append(Choice(group, str(name), origin))
            return
        with origin.blamed():
            parent = find_recipe(name.removeprefix("/recipe/").removesuffix("@_here_"), chain[-1])
        if os.path.realpath(parent) in map(os.path.realpath, chain):
            circle = " -> ".join(map(short_path, (*chain, parent)))
            raise origin.error(f"these recipes extend each other: {circle}. Remove one from defaults.")
        if self.num_recipes >= MAX_RECIPES:
            raise origin.error(f"more than the limit of {MAX_RECIPES} recipes extend one another.")
        self.add_recipe(parent, chain)


def chosen_settings(choice: Choice) -> Iterator[Setting]:
    """The settings of the file that a choice names. It holds the keys of its section, with no header."""
    if choice.name is None:
        return
    with choice.origin.blamed():
        file = find_choice(choice.group, coerce(choice.name, str, choice.group), choice.origin.folder)
    tree = read_yaml(file)
    if choice.group == "hardware" and "name" not in tree:
        yield from _settings("hardware.name", file.stem, Origin(file, 1, literal=True))
    for name, value in tree.items():
        yield from _settings(f"{choice.group}.{name}", value, Origin(file, name.line))


def pop_stored_keys(tree: dict[Any, Any], label: str) -> tuple[str, ...]:
    """Take the version and the search path out of a stored config, and return the search path."""
    version = tree.pop("format_version", None)
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{label} has format_version {shown(version)}, and this release reads {FORMAT_VERSION}. "
            "Use the release of hyperlaunch that wrote it, or a newer one."
        )
    return coerce(tree.pop("search_path", ()), tuple[str, ...], f"{label}: search_path")


def _settings(name: str, value: Any, origin: Origin) -> Iterator[Setting]:
    return (entry for entry in expand(name, value, origin) if isinstance(entry, Setting))


def _refuse_repeats(entries: list[Choice | Setting]) -> None:
    """YAML cannot see that `train.steps: 1` repeats `train: {steps: 2}`."""
    lines: dict[tuple[str, ...], int] = {}
    for entry in entries:
        if isinstance(entry, Setting):
            if entry.path in lines:
                first = lines[entry.path]
                raise entry.origin.error(f"duplicate key {entry.key.name}, also on line {first}. Keep one.")
            lines[entry.path] = entry.origin.line
