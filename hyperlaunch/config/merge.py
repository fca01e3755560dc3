"""Merge layers of settings with Hydra, and resolve their `${references}`."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, takewhile
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyperlaunch.config.keys import plain
from hyperlaunch.config.schema import KEYS
from hyperlaunch.config.settings import REQUIRED, Setting, escaped, texts
from hyperlaunch.config.values import shown
from hyperlaunch.config.yaml_file import MAX_VALUES
from hyperlaunch.errors import InputError, did_you_mean

MAX_REFERENCES = 100
_GROUP = "hyperlaunch"
_ESCAPED = re.compile(r"\\\\|\\\$\{")
_REFERENCE = re.compile(r"\$\{(?:(?:oc\.env|now):[^{}\[\]]*|(?P<key>[\w.]+))\}")


def merge(settings: Sequence[Setting]) -> dict[str, Any]:
    """The tree of all keys, with each at its last setting or else its default."""
    pending = [setting for setting in settings if setting.pending]
    _refuse_excess(settings)
    for setting in pending:
        _check_references(setting, pending)
    defaults = _tree([(tuple(name.split(".")), escaped(plain(key.default))) for name, key in KEYS.items()])
    layers = [
        (file, _tree([(s.path, s.value if s.pending else escaped(s.value)) for s in layer]))
        for file, layer in groupby(settings, key=lambda setting: setting.origin.file)
    ]
    of_files = [tree for _, tree in takewhile(lambda layer: layer[0], layers)]
    try:
        # As in Hydra, the command line goes on top. So the runs of a sweep or a search compose only once.
        composed = _compose(json.dumps([defaults, *of_files]))
        config: Any = OmegaConf.merge(composed, *(tree for _, tree in layers[len(of_files) :]))
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"the settings do not merge: {_first_line(error)}") from None
    # Those that name a key come last, so that they get its finished value.
    for setting in sorted(pending, key=lambda setting: any(map(_named_keys, texts(setting.value)))):
        *parents, last = setting.path
        holder = config
        for name in parents:
            holder = holder[name]
        try:
            value = holder[last]
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            problem = _first_line(error).split("resolving interpolation: ")[-1].strip('"')
            raise setting.origin.error(f"{setting.key.name}={shown(setting.value)}: {problem}.") from None
        holder[last] = None
        holder[last] = escaped(setting.settle(value))
    tree: Any = OmegaConf.to_container(config, resolve=True)
    return tree


@lru_cache(maxsize=16)
def _compose(layers_as_json: str) -> Any:
    """Hydra gets nodes and not files, so its rules on headers, extensions and encodings do not apply."""
    store, layers = ConfigStore.instance(), json.loads(layers_as_json)
    try:
        for number, layer in enumerate(layers):
            store.store(f"layer{number}", layer, group=_GROUP, package="_global_")
        order = [f"layer{number}" for number in range(len(layers))]
        store.store("run", {"defaults": [*order, "_self_"]}, group=_GROUP, package="_global_")
        with hydra.initialize(config_path=None, job_name=_GROUP, version_base="1.3"):
            config = hydra.compose(f"{_GROUP}/run")
    finally:
        store.repo.pop(_GROUP, None)
    OmegaConf.set_struct(config, False)
    return config


def _tree(values: list[tuple[tuple[str, ...], Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, last), value in values:
        holder = tree
        for name in parents:
            if not isinstance(holder.get(name), dict):
                holder[name] = {}
            holder = holder[name]
        holder[last] = value
    return tree


def _size(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_size, items))


def _refuse_excess(settings: Sequence[Setting]) -> None:
    num_values = num_references = 0
    for setting in settings:
        num_values += _size(setting.value)
        num_references += sum(text.count("${") for text in texts(setting.value))
        if num_values > MAX_VALUES:
            raise setting.origin.error(f"{setting.key.name} passes the limit of {MAX_VALUES} values in all.")
        if num_references > MAX_REFERENCES:
            raise setting.origin.error(f"{setting.key.name} passes the limit of {MAX_REFERENCES} references.")


def _check_references(setting: Setting, pending: list[Setting]) -> None:
    """A reference names a key that names no other, so references cannot loop or multiply."""
    given = f"{setting.key.name}={shown(setting.value)}"
    for text in texts(setting.value):
        if text == REQUIRED:
            raise setting.origin.error(f"{setting.key.name} needs a value. Add {setting.key.name}=...")
        if "${" in _REFERENCE.sub("", _ESCAPED.sub("", text)):
            raise setting.origin.error(
                f"{given}: a reference is ${{section.key}}, ${{oc.env:NAME}} or ${{now:%H%M}}. "
                "For a plain ${, write \\${."
            )
        for name in _named_keys(text):
            if name not in KEYS:
                raise setting.origin.error(f"{given} refers to no key.{did_you_mean(name, KEYS)}")
            others = (other for other in pending if f"{other.key.name}.".startswith(f"{name}."))
            if any(_named_keys(inner) for other in others for inner in texts(other.value)):
                raise setting.origin.error(f"{given}: {name} refers to a key itself. Name that key here.")


def _named_keys(text: str) -> list[str]:
    return [match["key"] for match in _REFERENCE.finditer(_ESCAPED.sub("", text)) if match["key"]]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
