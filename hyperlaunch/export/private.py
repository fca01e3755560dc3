"""Keep what is private out of an export: secrets, and the places of files on this machine or in a bucket."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hyperlaunch.config.schema.data import looks_like_hub_id
from hyperlaunch.config.schema.keys import Key, Section, keys_of, plain
from hyperlaunch.config.schema.model import SHAPE_KEYS
from hyperlaunch.config.schema.run import Run
from hyperlaunch.config.schema.table import KEYS, item_kind, run_to_tree
from hyperlaunch.export.folder import write_json
from hyperlaunch.hub.model_files import is_hub_id, read_json
from hyperlaunch.models.pretrained.adapter_config import ADAPTER_CONFIG

WITHHELD = "(withheld)"
# These say where a run took place and what it showed there, and not what it learned.
_OF_THE_SITE = ("run.dir", "launch.", "log.", "profile.", "hardware.", "generation.server", "eval.prompts")
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}/?$")
_LIKE_A_PLACE = re.compile(r"^(/[^/]+/|~|[A-Za-z]:\\)|\w://")
_LIKE_A_SECRET = re.compile(r"secret|passw|credential|auth|(^|_)(token|key|pin)$", re.IGNORECASE)
# `transformers` has stored the arguments of `from_pretrained` in the files that an export inherits.
_OF_LOADING = re.compile(r"_?name_or_path|\w+_(file|dir|path)")
_TOKENS = ("token", "use_auth_token")


def hub_id(name: str) -> str | None:
    """That of a model which a run names by it, or by its folder in the hub's cache."""
    if cached := _IN_HUB_CACHE.search(name):
        return f"{cached[1]}/{cached[2]}"
    return name if is_hub_id(name) else None


def public_name(place: str) -> str:
    """A hub id, or else the last part of a path or a URL. The dot keeps that from passing for an id."""
    if found := hub_id(place):
        return found
    if "://" in place:
        place = re.sub(r"[?#].*", "", place.partition("://")[2].rpartition("@")[2]).partition("/")[2]
    return f"./{os.path.basename(place.rstrip('/'))}"


def public_recipe(run: Run) -> dict[str, Any]:
    """The keys that differ from their defaults, as a recipe spells them."""
    recipe: dict[str, Any] = {}
    for key, value in _changed_keys(run):
        *sections, last = key.name.split(".")
        part = recipe
        for name in sections:
            part = part.setdefault(name, {})
        is_referred_to = any(f"{x.name}.".startswith(f"{key.name}.") for x in run.references if x.variables)
        part[last] = WITHHELD if is_referred_to and not key.path else _public(value, key)
    return recipe


def public_data_sets(run: Run) -> list[str]:
    return list(dict.fromkeys(filter(looks_like_hub_id, run.data.path)))


def _changed_keys(run: Run) -> Iterator[tuple[Key, Any]]:
    tree = run_to_tree(run)
    for name, key in KEYS.items():
        is_unused = not run.model.is_builtin and name.removeprefix("model.") in SHAPE_KEYS
        if is_unused or name.startswith(_OF_THE_SITE):
            continue
        value: Any = tree
        for part in name.split("."):
            value = value[part]
        if value != plain(key.default):
            yield key, value


def _public(value: Any, key: Key) -> Any:
    kind = item_kind(key.kind)
    if kind is Any:
        return _numbers_alone(value)
    if isinstance(value, list):
        return [_public(item, key) for item in value]
    if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Section):
        return {name: _public(item, keys_of(kind)[name]) for name, item in value.items()}
    if isinstance(value, str) and key.path:
        return public_name(value)
    return WITHHELD if isinstance(value, str) and _LIKE_A_PLACE.search(value) else value


def _numbers_alone(value: Any) -> Any:
    """Of arguments for the user's own code, any text may be a secret."""
    if isinstance(value, Mapping) and all(re.fullmatch(r"[\w.]+", name) for name in value):
        return {
            name: WITHHELD if _LIKE_A_SECRET.search(name) else _numbers_alone(x) for name, x in value.items()
        }
    if isinstance(value, list):
        return list(map(_numbers_alone, value))
    return value if isinstance(value, int | float | None) else WITHHELD


def clean_configs(folder: Path) -> None:
    """Rewrite those of an export that name a place or hold an access token. The others keep their bytes.

    PEFT finds an adapter's base by the folder that its config names, so only a push shortens that.
    """
    for file in (*folder.glob("*config.json"), *folder.glob("special_tokens_map.json")):
        content = read_json(file)
        if file.name != ADAPTER_CONFIG and (cleaned := _cleaned(content)) != content:
            write_json(file, cleaned)


def _cleaned(content: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for name, value in content.items():
        if isinstance(value, dict):
            cleaned[name] = _cleaned(value) if name != "label2id" else value
        elif not (isinstance(value, str) and _is_private(name, value)):
            cleaned[name] = value
    return cleaned


def _is_private(name: str, value: str) -> bool:
    return name in _TOKENS or bool(_OF_LOADING.fullmatch(name) and value and not is_hub_id(value))
