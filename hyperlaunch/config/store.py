"""Gather the configs of a run for Hydra's config store.

Hydra would look for each name on one search path, and read its file without the lines. So the files are
found and read here, and a defaults list names the stored configs in their place:

    defaults:                         defaults:
    - ../base.yaml                    - /hyperlaunch/config1
    - optional size: small            - optional /hyperlaunch/size: config2

What the list means, and so which files apply in what order, is left to Hydra.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any

from hyperlaunch.config.places import choice_files, find_choice, find_recipe, is_group, shipped, yaml_files
from hyperlaunch.config.recipes import SELF, read_group_file, read_recipe
from hyperlaunch.config.schema.table import GROUPS, KEYS, SECTIONS
from hyperlaunch.config.settings import REQUIRED, Change, Choice, Entry, Origin, Removal, Setting
from hyperlaunch.config.values import coerce, shown
from hyperlaunch.config.yaml_file import Name, read_yaml, short_path
from hyperlaunch.errors import InputError, did_you_mean

MAX_RECIPES = 16
STORE = "hyperlaunch"


@dataclass(frozen=True)
class Config:
    defaults: list[Any]
    changes: Sequence[Change]


class Store:
    """Each method that adds a config returns its item for a defaults list."""

    def __init__(self, config_dirs: Sequence[Path] = (), is_sweep: bool = False) -> None:
        self.config_dirs, self.is_sweep = config_dirs, is_sweep
        self.configs: dict[str, Config] = {}
        # What to say if Hydra needs a file that is missing. It does not if the item is optional or replaced.
        self.not_found: dict[str, InputError] = {}
        # What the user calls each config, for Hydra's messages.
        self.labels: dict[str, str] = {}
        self.search_path: list[str] = []
        self.files: list[Path] = []
        self._files_being_read: list[Path] = []
        self._replaceable_groups: set[str] = set()
        self._num_recipes = 0
        self._numbers = count()

    def settings(self) -> list[Setting]:
        """Every setting that was read, whether or not it is in force."""
        changes = (change for config in self.configs.values() for change in config.changes)
        return [change for change in changes if isinstance(change, Setting)]

    def add_recipe(self, file: Path, tree: dict[Name, Any] | None = None) -> str:
        """Add a recipe with all that it names. `tree` is its content, if that has been read already."""
        return self._add_file("recipe", file, Origin(), tree)

    def add(self, entries: Sequence[Entry], defaults: Sequence[Any] = ()) -> str:
        """Choices go below the config's own keys, so that `model.num_layers=2 model=tiny` keeps the 2."""
        choices = [entry for entry in entries if isinstance(entry, Choice)]
        choices.sort(key=lambda choice: choice.group in GROUPS)  # `model=` wins over an experiment's model.
        own: list[Any] = [self._group_item(c.group, c.name, c.origin, ["override"]) for c in choices]
        changes = _with_one_run_dir([e for e in entries if not isinstance(e, Choice)], self.is_sweep)
        *earlier, last = _as_trees(changes)
        own += [*(self._put(Config([], tree)) for tree in earlier), SELF]
        at = defaults.index(SELF) if SELF in defaults else len(defaults)
        return self._put(Config(_overrides_last([*defaults[:at], *own, *defaults[at + 1 :]]), last))

    def _new_path(self, group: str = STORE) -> str:
        return f"{group}/config{next(self._numbers)}"

    def _put(self, config: Config) -> str:
        path = self._new_path()
        self.configs[path] = config
        return f"/{path}"

    def _add_file(self, group: str, file: Path, named_at: Origin, tree: dict[Name, Any] | None = None) -> str:
        if os.path.realpath(file) in map(os.path.realpath, self._files_being_read):
            circle = " -> ".join(map(short_path, [*self._files_being_read, file]))
            raise named_at.error(f"these recipes extend each other: {circle}. Remove one from defaults.")
        content = read_recipe(file, tree) if group == "recipe" else read_group_file(group, file)
        if group == "recipe" or content.defaults:
            self._num_recipes += 1
        if self._num_recipes > MAX_RECIPES:
            raise named_at.error(f"there are more than the limit of {MAX_RECIPES} recipes. Merge some.")
        self.files.append(file)
        self._files_being_read.append(file)
        defaults = [self._item(item, group, content.defaults_origin) for item in content.defaults]
        stored = self.add(content.entries, defaults)
        self._files_being_read.pop()
        self.labels[Path(stored).name] = short_path(file)
        self.search_path[:0] = [folder for folder in content.search_path if folder != str(shipped("recipes"))]
        return stored

    def _item(self, item: Any, own_group: str, origin: Origin) -> Any:
        """An item of a file's defaults list. A name alone is a file of the same group."""
        if item == SELF:
            return SELF
        if isinstance(item, str) and item.isprintable():
            section, _, name = item.strip("/").rpartition("/")
            if section != own_group and self._is_choice(section, name, origin):
                return self._group_item(section, name, origin, [])
            group = "recipe" if item.startswith("/recipe/") else own_group
            name = item.removeprefix(f"/{group}/").removesuffix("@_here_")
            return self._add_file(group, self._find(group, name, origin), origin)
        if not isinstance(item, dict) or len(item) != 1:
            raise origin.error(f"defaults cannot hold {shown(item)}. List recipes, or `model: NAME`.")
        ((spelling, names),) = item.items()
        origin = Origin(origin.file, spelling.line)
        # Hydra would pass over a mistyped keyword. Here it counts as a part of the group's name.
        keywords = [word for word in spelling.split() if word in ("optional", "override")]
        group = " ".join(word for word in spelling.split() if word not in keywords).strip("/")
        if group == "recipe" or is_group(group, self.config_dirs):
            return self._group_item(group, names, origin, keywords)
        if "optional" in keywords and not get_close_matches(group, GROUPS, cutoff=0.8):
            return self.add([])
        raise origin.error(
            f"defaults has no group {shown(group)}.{did_you_mean(group, GROUPS)} "
            f"Use {', '.join(GROUPS)}, or a folder of ./configs."
        )

    def _is_choice(self, section: str, name: str, origin: Origin) -> bool:
        """`model/small` means `model: small`, unless it is the path of a recipe, which has sections."""
        if section not in SECTIONS or name not in choice_files(section, self.config_dirs):
            return False
        beside = yaml_files(origin.folder / section).get(name)
        return beside is None or not any(key.partition(".")[0] in SECTIONS for key in read_yaml(beside))

    def _group_item(self, group: str, names: Any, origin: Origin, keywords: list[str]) -> dict[str, Any]:
        """The item that chooses one file of a group, several, or none.

        A group of the user's own is a group to Hydra too, so a later choice replaces the earlier file.
        A choice from a built-in group applies where it stands instead, on top of the earlier layers.
        Hydra gets a new group for each of those, unless it fills a `???`.
        """
        is_built_in = group == "recipe" or group in GROUPS
        replaces = group in self._replaceable_groups and (is_built_in or "override" in keywords)
        keywords = [word for word in keywords if word != "override"] + (["override"] if replaces else [])
        stored_group = f"{STORE}/{group}"
        if not is_built_in or names == REQUIRED:
            self._replaceable_groups.add(group)
        elif replaces:
            self._replaceable_groups.remove(group)
        else:
            stored_group = self._new_path()
        names = names if isinstance(names, list) else [names]
        options = [self._add_option(stored_group, group, name, origin) for name in names]
        return {" ".join([*keywords, f"/{stored_group}"]): options[0] if len(options) == 1 else options}

    def _add_option(self, stored_group: str, group: str, name: Any, origin: Origin) -> str:
        """Store a choice as what it sets back, followed by its file. Returns the name that it has there."""
        if not isinstance(name, str | None):
            raise origin.error(f"defaults cannot hold {group}: {shown(name)}. Name a file.")
        path = self._new_path(stored_group)
        option = Path(path).name
        self.labels[option] = shown(name)
        try:
            files = [] if name is None else [self._find(group, name, origin)]
        except InputError as error:
            self.not_found[path] = error
            return option
        num_earlier = len(self.settings())
        defaults = [SELF, *(self._add_file(group, file, origin) for file in files)]
        self.configs[path] = Config(defaults, _set_back_by(group, self.settings()[num_earlier:], origin))
        return option

    def _find(self, group: str, name: str, origin: Origin) -> Path:
        with origin.blamed():
            if name == REQUIRED:
                raise InputError(f"{group} needs a choice. Add {group}=NAME.")
            name = coerce(name, str, group)
            if origin.file and name.startswith("${") and name.endswith("}"):
                raise InputError(f"defaults cannot hold the reference {shown(name)}. Write the name itself.")
            if group == "recipe":
                return find_recipe(name, origin.file, self.config_dirs)
            return find_choice(group, name, origin.file, self.config_dirs)


def _set_back_by(group: str, chosen: Sequence[Setting], origin: Origin) -> list[Removal]:
    """The keys that a choice sets back. That of a record format leaves the files and the tokenizer."""
    if group not in GROUPS:
        return []
    if group == "data" and chosen and all(setting.path[:2] == ("data", "fields") for setting in chosen):
        return [Removal(("data", "fields"), origin)]
    names = dict.fromkeys(key.split(".")[1] for key in KEYS if key.startswith(f"{group}."))
    return [Removal((group, name), origin) for name in names if name not in GROUPS[group]]


def _overrides_last(items: list[Any]) -> list[Any]:
    """Hydra wants the overrides at the end of a defaults list, and takes the first for each group."""
    overrides = [item for item in items if isinstance(item, dict) and "override /" in next(iter(item))]
    return [item for item in items if item not in overrides] + overrides[::-1]


def _as_trees(changes: Sequence[Change]) -> list[list[Change]]:
    """The changes, cut into as few configs as can hold them. One cannot both empty a mapping and fill it."""
    trees: list[list[Change]] = [[]]
    paths: set[tuple[str, ...]] = set()
    for change in changes:
        if paths.intersection(change.parents):
            trees.append([])
            paths.clear()
        trees[-1].append(change)
        paths.add(change.path)
    return trees


def _with_one_run_dir(changes: list[Change], is_sweep: bool) -> list[Change]:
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
