"""Resolve a command line into a `Run`: defaults, then recipes, parents first, then overrides."""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperlaunch.config.from_environment import require_variables
from hyperlaunch.config.overrides import SEARCH_PATH, config_dirs_of, parse_value, split_override
from hyperlaunch.config.places import find_recipe, group_files, is_group
from hyperlaunch.config.replaced import without_replaced_keys
from hyperlaunch.config.schema.model import SHAPE_KEYS
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.table import GROUPS, KEYS, run_from_tree
from hyperlaunch.config.settings import VARS, Choice, Entry, Origin, Setting, expand, removal, texts
from hyperlaunch.config.store import Store
from hyperlaunch.config.values import coerce, shown
from hyperlaunch.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from hyperlaunch.config.interpolation import Interpolation


def compose(overrides: Sequence[str]) -> Run:
    """The run that `hyperlaunch OVERRIDES` describes."""
    return _complete(compose_over(Store(config_dirs_of(overrides)), [], overrides))


def compose_sweep(combinations: Iterable[Sequence[str]]) -> Iterator[Run]:
    """The runs of a sweep, one at a time. They take `hydra.sweep.dir`, and all see the same time."""
    cache: dict[str, Any] = {}
    for overrides in combinations:
        yield _complete(compose_over(Store(config_dirs_of(overrides), is_sweep=True), [], overrides, cache))


def _complete(run: Run) -> Run:
    """A run folder's config, as a recipe, needs the variables that the first recipe needed."""
    require_variables(run, "")
    return run


def compose_over(
    store: Store, defaults: list[str], overrides: Sequence[str], cache: dict[str, Any] | None = None
) -> Run:
    """The run that the overrides make of `defaults`, which are configs that have been read already."""
    primary, label = _add_command_line(store, defaults, overrides)
    settings, interpolation = _merge(store, primary, {} if cache is None else cache)
    hardware = {setting.key.name: setting for setting in settings if setting.path[0] == "hardware"}
    _check_chosen(hardware)
    tree = interpolation.tree()
    _check_typed_vars(overrides, store.settings())
    folders = [*store.search_path, *map(str, store.config_dirs), str(Path.cwd())]
    try:
        run = run_from_tree(
            tree if hardware else tree | {"hardware": None},
            search_path=tuple(dict.fromkeys(folders)),
            references=tuple(interpolation.references),
        )
    except InputError as error:
        raise _origin_of(str(error), settings).error(error) from None
    if run.run.dir:
        return run
    # The random part keeps two launches within one second apart.
    folder = Path.cwd() / "runs" / f"{label[:64]}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return replace(run, run=replace(run.run, dir=str(folder)), dir_is_generated=True)


def environment_variables(overrides: Sequence[str]) -> list[str]:
    """The names that the run reads through `${oc.env:NAME}`."""
    store = Store(config_dirs_of(overrides))
    primary, _ = _add_command_line(store, [], overrides)
    _, interpolation = _merge(store, primary, {})
    interpolation.tree()
    return sorted(interpolation.environment_variables)


def config_files(overrides: Sequence[str]) -> list[Path]:
    """The recipes, and the files of config groups, that the run reads."""
    store = Store(config_dirs_of(overrides))
    _add_command_line(store, [], overrides)
    return list(dict.fromkeys(store.files))


def _add_command_line(store: Store, defaults: list[str], overrides: Sequence[str]) -> tuple[str, str]:
    """Store the command line as Hydra's primary config. Returns it, and the name of the last recipe."""
    label, recipes, entries = "run", list(defaults), list[Entry]()
    for name, text in map(split_override, overrides):
        is_own_group = name not in KEYS and name not in GROUPS and is_group(name, store.config_dirs)
        if name == SEARCH_PATH:
            continue
        if not text:
            entries += [Choice(name, None, Origin())] if is_own_group else removal(name)
        elif name == "recipe":
            file = find_recipe(coerce(parse_value(name, text), str, name), None, store.config_dirs)
            recipes.append(store.add_recipe(file))
            label = file.stem
        elif is_own_group and not text.startswith("{"):
            entries.append(Choice(name, parse_value("recipe", text), Origin()))
        else:
            entries += expand(name, parse_value(name, text), Origin())
    return store.add(entries, recipes), label


def _merge(store: Store, primary: str, cache: dict[str, Any]) -> tuple[list[Setting], "Interpolation"]:
    # Hydra takes longer to import than all the rest. The ranks do not need it, nor do most refusals.
    from hyperlaunch.config.interpolation import Interpolation
    from hyperlaunch.config.merge import merge

    settings = without_replaced_keys(_without_replaced_shape(merge(store, primary)))
    return settings, Interpolation(settings, cache)


def _check_typed_vars(overrides: Sequence[str], settings: list[Setting]) -> None:
    """The schema cannot tell that the name of one of the user's own values is mistyped."""
    declared = [setting.key.name for setting in settings if setting.origin.file and setting.path[0] == VARS]
    references = " ".join(text for setting in settings if setting.pending for text in texts(setting.value))
    for override in overrides:
        name = split_override(override)[0]
        if not override.startswith(f"{VARS}.") or any(f"{key}.".startswith(f"{name}.") for key in declared):
            continue
        if not re.search(rf"\b{re.escape(name.rpartition('.')[2])}\b", references):
            raise InputError(
                f"{shown(name)} is in no recipe, and nothing refers to it.{did_you_mean(name, declared)} "
                f"To add it all the same, write +{shown(override)}."
            )


def _without_replaced_shape(settings: list[Setting]) -> list[Setting]:
    """A pretrained model or a class replaces the shape of earlier layers. A later one would be ignored."""
    sources = [s for s in settings if s.key.name in ("model.pretrained", "model._target_") and s.value]
    if not sources:
        return settings
    source, shape = sources[0], [s for s in settings if s.path[0] == "model" and s.path[1] in SHAPE_KEYS]
    for setting in shape:
        is_later = settings.index(setting) > settings.index(source)
        if (is_later or setting.origin.file == source.origin.file) and not setting.origin.literal:
            raise setting.origin.error(
                f"{setting.key.name} shapes a built-in model and has no effect with {source.key.name}. "
                "Remove it, or choose a built-in model with model=NAME. A class reads model.args."
            )
    return [setting for setting in settings if setting not in shape or setting.origin.literal]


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
