"""Resolve a command line into a `Run`: defaults, then recipes, parents first, then overrides."""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperlaunch.config.model import SHAPE_KEYS
from hyperlaunch.config.overrides import parse_value, split_override
from hyperlaunch.config.places import find_recipe, group_files
from hyperlaunch.config.recipes import MAX_RECIPES, Layers, chosen_settings
from hyperlaunch.config.run import Run
from hyperlaunch.config.schema import GROUPS, run_from_tree
from hyperlaunch.config.settings import Choice, Origin, Setting, expand, texts
from hyperlaunch.config.values import coerce
from hyperlaunch.errors import InputError

_FIELDS = ("data", "fields")


def compose(overrides: Sequence[str]) -> Run:
    """The run that `hyperlaunch OVERRIDES` describes."""
    return compose_over(Layers(), overrides)


def compose_over(layers: Layers, overrides: Sequence[str]) -> Run:
    """The same, on top of layers that have been read already."""
    label = _add_overrides(layers, overrides)
    settings = _without_replaced_shape(_in_force(layers.entries))
    run = _build(settings, tuple(dict.fromkeys([*layers.search_path, str(Path.cwd())])))
    if run.run.dir:
        return run
    # The random part keeps two launches within one second apart.
    folder = Path.cwd() / "runs" / f"{label[:64]}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return replace(run, run=replace(run.run, dir=str(folder)), dir_is_generated=True)


def environment_variables(overrides: Sequence[str]) -> list[str]:
    """The names that the run reads through `${oc.env:NAME}`."""
    _add_overrides(layers := Layers(), overrides)
    pending = (text for s in _in_force(layers.entries) if s.pending for text in texts(s.value))
    return sorted({name for text in pending for name in re.findall(r"\$\{oc\.env:[\s'\"]*(\w+)", text)})


def _add_overrides(layers: Layers, overrides: Sequence[str]) -> str:
    """Returns a label for the run: the name of its last recipe."""
    label, typed = "run", list[Choice | Setting]()
    for name, text in map(split_override, overrides):
        value = parse_value(name, text)
        if name != "recipe":
            typed += expand(name, value, Origin())
            continue
        if layers.num_recipes >= MAX_RECIPES:
            raise InputError(f"there are more recipes than the limit of {MAX_RECIPES}. Merge some.")
        file = find_recipe(coerce(value, str, name))
        layers.add_recipe(file)
        label = file.stem
    layers.add(typed)
    return label


def _in_force(entries: list[Choice | Setting]) -> list[Setting]:
    """The settings that no later setting or choice has replaced."""
    settings: dict[tuple[str, ...], Setting] = {}
    for entry in entries:
        added = list(chosen_settings(entry)) if isinstance(entry, Choice) else [entry]
        if isinstance(entry, Choice):
            settings = {path: s for path, s in settings.items() if not _replaces(entry.group, added, path)}
        for setting in added:
            size = len(setting.path)
            if isinstance(setting.value, dict) or setting.pending:  # `{}` empties a mapping.
                settings = {path: s for path, s in settings.items() if path[:size] != setting.path}
            for length in (size - 1, size):
                settings.pop(setting.path[:length], None)
            settings[setting.path] = setting
    return list(settings.values())


def _replaces(group: str, chosen: list[Setting], path: tuple[str, ...]) -> bool:
    """Whether a choice undoes an earlier setting. One of a record format leaves the files and tokenizer."""
    if all(setting.path[:2] == _FIELDS for setting in chosen) and group == "data":
        return path[:2] == _FIELDS
    return path[0] == group and path[1] not in GROUPS[group]


def _without_replaced_shape(settings: list[Setting]) -> list[Setting]:
    """A pretrained model or a class replaces the shape of earlier layers. A later one would be ignored."""
    sources = [s for s in settings if s.key.name in ("model.pretrained", "model._target_") and s.value]
    if not sources:
        return settings
    source, shape = sources[0], [s for s in settings if s.path[0] == "model" and s.path[1] in SHAPE_KEYS]
    for setting in shape:
        is_later = setting.origin.file == source.origin.file or settings.index(setting) > settings.index(
            source
        )
        if is_later and not setting.origin.literal:
            raise setting.origin.error(
                f"{setting.key.name} shapes a built-in model and has no effect with {source.key.name}. "
                "Remove it, or choose a built-in model with model=NAME. A class reads model.args."
            )
    return [setting for setting in settings if setting not in shape or setting.origin.literal]


def _build(settings: list[Setting], search_path: tuple[str, ...]) -> Run:
    # Hydra takes longer to import than all the rest, and most mistakes have been refused by now.
    from hyperlaunch.config.merge import merge

    hardware = {setting.key.name: setting for setting in settings if setting.path[0] == "hardware"}
    _check_chosen(hardware)
    tree: dict[str, Any] = merge(settings)
    try:
        return run_from_tree(tree if hardware else tree | {"hardware": None}, search_path=search_path)
    except InputError as error:
        raise _origin_of(str(error), settings).error(error) from None


def _check_chosen(hardware: dict[str, Setting]) -> None:
    """The keys of `hardware` default to a CPU's figures, which must not pass for those of a GPU."""
    named, gpus = hardware.get("hardware.name"), set(group_files("hardware")) - {"cpu"}
    if hardware and named is None:
        name, setting = next(iter(hardware.items()))
        raise setting.origin.error(
            f"{name} changes the chosen hardware, and none is chosen. Add hardware=NAME."
        )
    if named and "hardware.device" not in hardware and str(named.value) in gpus:
        raise named.origin.error(
            f"hardware.name={named.value} is only a label, and the other figures would be a CPU's. "
            f"Choose hardware={named.value}, and set keys on top of it."
        )


def _origin_of(message: str, settings: list[Setting]) -> Origin:
    """Where the keys that a section refused were last set."""
    named = re.findall(r"\w+(?:\.\w+)+", message.partition(". ")[0])
    for setting in reversed(settings):
        if any(f"{setting.key.name}.".startswith(f"{name}.") for name in named):
            return setting.origin
    return Origin()
