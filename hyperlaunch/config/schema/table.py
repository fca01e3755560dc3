"""The keys of a run as one flat table, and a `Run` as the tree that a recipe spells."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard, get_args, get_origin, get_type_hints

from hyperlaunch.config.schema.keys import Key, OnResume, Section, keys_of, plain, unknown_key
from hyperlaunch.config.schema.pass_config import PassConfig
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.values import without_none


def is_section(kind: Any) -> TypeGuard[type[Section]]:
    return isinstance(kind, type) and issubclass(kind, Section)


def item_kind(kind: Any) -> Any:
    """What a list or a mapping holds. For any other type, that type."""
    kind = without_none(kind)
    return get_args(kind)[0 if get_origin(kind) is tuple else 1] if get_origin(kind) else kind


def _leaves(section: type[Section]) -> Iterator[Key]:
    for key in keys_of(section).values():
        yield from _leaves(key.kind) if is_section(key.kind) else (key,)


_FIELDS = {name: kind for name, hint in get_type_hints(Run).items() if is_section(kind := without_none(hint))}
KEYS: dict[str, Key] = {key.name: key for section in _FIELDS.values() for key in _leaves(section)}
SECTIONS = tuple(dict.fromkeys(name.rpartition(".")[0] for name in KEYS if "." in name))

# `GROUP=NAME` replaces what earlier layers set in that section, but for the keys listed here, which
# mean the same whatever is chosen.
GROUPS: dict[str, tuple[str, ...]] = {
    "model": ("freeze", "quantize"),
    "objective": (),
    "data": (),
    "optimizer": ("lr", "weight_decay", "groups", "state_dtype"),
    "hardware": (),
}


def on_resume(name: str) -> OnResume:
    """Of a key, or of an entry of a key that is a mapping."""
    holders = (key for key in KEYS.values() if f"{name}.".startswith(f"{key.name}."))
    return next((key.on_resume for key in holders), OnResume.ACCEPT)


def run_to_tree(run: Run) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name in _FIELDS:
        section = plain(getattr(run, name))
        tree |= section if name == "pass_config" else {name: section}
    return tree


def run_from_tree(tree: Mapping[str, Any], **others: Any) -> Run:
    """A checked `Run`. Keys that the tree lacks take their defaults."""
    passes = {name: value for name, value in tree.items() if name in keys_of(PassConfig)}
    sections: dict[str, Any] = {"pass_config": PassConfig.from_plain(passes)}
    for name, value in tree.items():
        if name in passes:
            continue
        if name not in _FIELDS or name == "pass_config":
            raise unknown_key(name, SECTIONS)
        if value is not None:
            sections[name] = _FIELDS[name].from_plain(value)
    return Run(**sections, **others)
