"""Read recipes and the files of config groups into configs that Hydra can compose.

Hydra would look for each name on one search path, and read the file without its lines. So the files are
found and read here, and each name in a defaults list is replaced by that of the config made from its file.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any

from hyperlaunch.config.places import find_choice, find_recipe, is_group, shipped
from hyperlaunch.config.schema.table import GROUPS, KEYS
from hyperlaunch.config.settings import REQUIRED, Choice, Entry, Origin, Removal, Setting, expand
from hyperlaunch.config.values import coerce, shown
from hyperlaunch.config.yaml_file import Name, read_text, read_yaml, short_path
from hyperlaunch.errors import InputError, did_you_mean

MAX_RECIPES = 16
FORMAT_VERSION = 1
CONFIG_FILE = "config.yaml"
STORE = "hyperlaunch"
PRIMARY = f"{STORE}/command_line"
_SELF = "_self_"


@dataclass
class Config:
    """A defaults list, and what the config itself sets."""

    defaults: list[Any]
    changes: list[Setting | Removal]


@dataclass
class Configs:
    """The configs of one run, by their paths in Hydra's store."""

    config_dirs: Sequence[Path] = ()
    is_sweep: bool = False
    by_path: dict[str, Config] = field(default_factory=dict)
    # What to say if Hydra needs a file that was not found. It does not if the entry is optional or replaced.
    not_found: dict[str, InputError] = field(default_factory=dict)
    # What the user calls each config, for Hydra's messages.
    labels: dict[str, str] = field(default_factory=dict)
    search_path: list[str] = field(default_factory=list)
    _listed_groups: set[str] = field(default_factory=set)
    _num_recipes: int = 0
    _numbers: count = field(default_factory=count)

    def settings(self) -> list[Setting]:
        """Every setting that was read, whether or not it is in force."""
        changes = (change for config in self.by_path.values() for change in config.changes)
        return [change for change in changes if isinstance(change, Setting)]

    def add_recipe(self, file: Path, tree: dict[Name, Any] | None = None) -> str:
        """Read a recipe with all that it names, and give its entry for a defaults list."""
        path = self._new_path()
        self._read(path, "recipe", file, (), Origin(), tree)
        return f"/{path}"

    def add_changes(self, changes: Sequence[Entry]) -> str:
        path = self._new_path()
        self.add(path, [], changes)
        return f"/{path}"

    def add(
        self, path: str, defaults: list[Any], entries: Sequence[Entry], chain: tuple[Path, ...] = ()
    ) -> None:
        """Choices go below the config's own keys, so that `model.num_layers=2 model=tiny` keeps the 2."""
        choices = [entry for entry in entries if isinstance(entry, Choice)]
        choices.sort(key=lambda choice: choice.group in GROUPS)  # `model=` wins over an experiment's model.
        below: list[Any] = [
            self._default(choice.group, choice.name, choice.origin, chain) for choice in choices
        ]
        changes: list[Setting | Removal] = []
        paths: set[tuple[str, ...]] = set()
        for change in _with_one_run_dir([e for e in entries if not isinstance(e, Choice)], self.is_sweep):
            # One tree cannot both empty a mapping and give it an entry.
            if paths.intersection(change.parents):
                below.append(self.add_changes(changes))
                changes, paths = [], set()
            changes.append(change)
            paths.add(change.path)
        at = defaults.index(_SELF) if _SELF in defaults else len(defaults)
        items = [*defaults[:at], *below, _SELF, *defaults[at + 1 :]]
        # Hydra wants overrides at the end, and takes the first for each group.
        overrides = [item for item in items if isinstance(item, dict) and "override /" in next(iter(item))]
        self.by_path[path] = Config([i for i in items if i not in overrides] + overrides[::-1], changes)

    def _new_path(self, group: str = STORE) -> str:
        return f"{group}/config{next(self._numbers)}"

    def _read(
        self,
        path: str,
        group: str,
        file: Path,
        children: tuple[Path, ...],
        named_at: Origin,
        tree: dict[Name, Any] | None = None,
    ) -> None:
        """`children` are the files whose defaults lists led to this one."""
        chain = (*children, file)
        self.labels[path.rpartition("/")[2]] = short_path(file)
        if os.path.realpath(file) in map(os.path.realpath, children):
            circle = " -> ".join(map(short_path, chain))
            raise named_at.error(f"these recipes extend each other: {circle}. Remove one from defaults.")
        tree = read_yaml(file) if tree is None else tree
        self._num_recipes += group == "recipe" or "defaults" in tree
        if self._num_recipes > MAX_RECIPES:
            raise named_at.error(f"there are more than the limit of {MAX_RECIPES} recipes. Merge some.")
        # A run folder's config.yaml is a recipe too. Its text is final, and it names its own folders.
        stored = group == "recipe" and "format_version" in tree
        folders = pop_stored_keys(tree, short_path(file)) if stored else (str(file.parent),)
        origins = {name: Origin(file, name.line, literal=stored) for name in tree}
        items = tree.pop(Name("defaults"), None) or []
        items = items if isinstance(items, list) else [items]
        if items.count(_SELF) > 1:
            raise origins[Name("defaults")].error("defaults has _self_ more than once. Keep one.")

        prefix = _package_prefix(group, file)
        entries = [entry for name in tree for entry in expand(prefix + name, tree[name], origins[name])]
        _refuse_repeats(entries)
        if prefix == "hardware." and "name" not in tree:
            entries[:0] = expand("hardware.name", file.stem, Origin(file, 1, literal=True))
        if stored and file.name == CONFIG_FILE and os.path.isdir(file.parent / "checkpoints"):
            # The folder may have been moved or copied since. Its config never trains on in the old one.
            entries += expand("run.dir", str(file.parent), Origin(literal=True))
        defaults = [self._item(item, group, origins[Name("defaults")], chain) for item in items]
        self.add(path, defaults, entries, chain)
        if group == "recipe":
            self.search_path[:0] = [folder for folder in folders if folder != str(shipped("recipes"))]

    def _item(self, item: Any, own_group: str, origin: Origin, chain: tuple[Path, ...]) -> Any:
        """An item of a file's defaults list, for Hydra. A name alone is a file of the same group."""
        if item == _SELF:
            return _SELF
        if isinstance(item, str) and item.isprintable():
            group = "recipe" if item.startswith("/recipe/") else own_group
            name = item.removeprefix(f"/{group}/").removesuffix("@_here_")
            path = self._new_path()
            self._read(path, group, self._find(group, name, origin), chain, origin)
            return f"/{path}"
        if not isinstance(item, dict) or len(item) != 1:
            raise origin.error(f"defaults cannot hold {shown(item)}. List recipes, or `model: NAME`.")
        ((spelling, name),) = item.items()
        origin, words = Origin(origin.file, spelling.line), spelling.split()
        group = " ".join(word for word in words if word not in ("optional", "override")).strip("/")
        if group != "recipe" and not is_group(group, self.config_dirs):
            if "optional" in words and not get_close_matches(group, GROUPS, cutoff=0.8):
                return self.add_changes([])
            raise origin.error(
                f"defaults has no group {shown(group)}.{did_you_mean(group, GROUPS)} "
                f"Use {', '.join(GROUPS)}, or a folder of ./configs."
            )
        return self._default(group, name, origin, chain, words)

    def _default(
        self, group: str, names: Any, origin: Origin, chain: tuple[Path, ...], words: Sequence[str] = ()
    ) -> dict[str, Any]:
        """The entry of a defaults list that chooses one file of a group, several, or none.

        `words` are those before the colon in a defaults list. The command line has none.
        """
        keywords = ["optional"] if "optional" in words else []
        is_listed, stored_group = group in self._listed_groups, f"{STORE}/{group}"
        is_built_in = group == "recipe" or group in GROUPS
        if is_listed and (is_built_in or "override" in words or not words):
            keywords.append("override")
        if not is_built_in or names == REQUIRED:
            self._listed_groups.add(group)
        elif is_listed:
            self._listed_groups.remove(group)
        else:
            # It applies where it stands, on top of earlier layers. To Hydra it is a group of its own.
            stored_group = self._new_path()
        paths = [
            self._choose(self._new_path(stored_group), group, name, origin, chain)
            for name in (names if isinstance(names, list) else [names])
        ]
        options = [path.rpartition("/")[2] for path in paths]
        return {" ".join([*keywords, f"/{stored_group}"]): options if len(options) != 1 else options[0]}

    def _choose(self, path: str, group: str, name: Any, origin: Origin, chain: tuple[Path, ...]) -> str:
        """Store the choice at `path`: first what it undoes, then its file."""
        known, defaults = set(self.by_path), [_SELF]
        self.labels[path.rpartition("/")[2]] = shown(name)
        if name is not None:
            if not isinstance(name, str):
                raise origin.error(f"defaults cannot hold {group}: {shown(name)}. Name a file.")
            try:
                file = self._find(group, name, origin)
            except InputError as error:
                self.not_found[path] = error
                return path
            file_path = self._new_path()
            self._read(file_path, group, file, chain, origin)
            defaults.append(f"/{file_path}")
        added = (config for other, config in self.by_path.items() if other not in known)
        chosen = [change for config in added for change in config.changes]
        self.by_path[path] = Config(defaults, [*_undone_by(group, chosen, origin)])
        return path

    def _find(self, group: str, name: str, origin: Origin) -> Path:
        with origin.blamed():
            if name == REQUIRED:
                raise InputError(f"{group} needs a choice. Add {group}=NAME.")
            name = coerce(name, str, group)
            if group == "recipe":
                return find_recipe(name, origin.file, self.config_dirs)
            return find_choice(group, name, origin.file, self.config_dirs)


def pop_stored_keys(tree: dict[Any, Any], label: str) -> tuple[str, ...]:
    """Take the version and the search path out of a stored config, and return the search path."""
    version = tree.pop("format_version", None)
    if str(version) != str(FORMAT_VERSION):
        raise InputError(
            f"{label} has format_version {shown(version)}, and this release reads {FORMAT_VERSION}. "
            "Use the release of hyperlaunch that wrote it, or a newer one."
        )
    return coerce(tree.pop("search_path", ()), tuple[str, ...], f"{label}: search_path")


def _package_prefix(group: str, file: Path) -> str:
    """What stands before a file's keys: its group, unless it has a header such as `# @package _global_`."""
    if group == "recipe":
        return ""
    header = re.search(r"^#\s*@package +(\S+)", read_text(file), re.MULTILINE)
    package = header[1] if header and header[1] != "_group_" else group.replace("/", ".")
    return f"{package}.".removeprefix("_global_.")


def _undone_by(group: str, chosen: Sequence[Setting | Removal], origin: Origin) -> list[Removal]:
    """The keys that a choice sets back. That of a record format leaves the files and the tokenizer."""
    if group not in GROUPS:
        return []
    if group == "data" and chosen and all(change.path[:2] == ("data", "fields") for change in chosen):
        return [Removal(("data", "fields"), origin)]
    names = dict.fromkeys(key.split(".")[1] for key in KEYS if key.startswith(f"{group}."))
    return [Removal((group, name), origin) for name in names if name not in GROUPS[group]]


def _with_one_run_dir(changes: list[Setting | Removal], is_sweep: bool) -> list[Setting | Removal]:
    """Hydra's two folders both stand for run.dir. Of the two, a config gives the one for this launch."""
    named = {change.key.name: change for change in changes if isinstance(change, Setting)}
    for_run, for_sweep = named.get("hydra.run.dir"), named.get("hydra.sweep.dir")
    if for_sweep is None:
        return changes
    if is_sweep:
        return [change for change in changes if change is not for_run]
    if for_run or for_sweep.origin.file:
        return [change for change in changes if change is not for_sweep]
    return changes


def _refuse_repeats(entries: Sequence[Entry]) -> None:
    """YAML cannot see that `train.steps: 1` repeats `train: {steps: 2}`."""
    lines: dict[str, int] = {}
    for entry in entries:
        if isinstance(entry, Setting):
            name = entry.key.name
            if name in lines:
                raise entry.origin.error(f"duplicate key {name}, also on line {lines[name]}. Keep one.")
            lines[name] = entry.origin.line
