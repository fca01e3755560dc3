"""Have Hydra compose the configs of a run.

The configs that Hydra gets hold the number of each setting in place of its value, so that every value of
the result still has its file and line. The runs of a sweep differ only in values, and compose once.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf

from hyperlaunch.config.settings import Change, Removal, Setting, nested
from hyperlaunch.config.store import STORE, Store
from hyperlaunch.errors import InputError


def merge(store: Store, primary: str) -> list[Setting]:
    """The settings in force, from the lowest layer to the command line."""
    nodes = {}
    for path, config in store.configs.items():
        numbers = [
            (change.path, f"{path}#{number}" if isinstance(change, Setting) else None)
            for number, change in enumerate(config.changes)
        ]
        # The keys of `order` pile up in the order in which Hydra merges the configs.
        nodes[path] = {"defaults": config.defaults, "keys": nested(numbers), "order": {path: None}}
    try:
        composed = _compose(json.dumps(nodes), primary.removeprefix("/"))
    except MissingConfigException as error:
        raise store.not_found[str(error.missing_cfg_file)] from None
    except HydraException as error:
        problem = " ".join(str(error).replace(f"{STORE}/", "").split())
        problem = re.sub(r"config\d+", lambda name: store.labels.get(name[0], "the command line"), problem)
        raise InputError(f"the defaults lists do not compose: {problem}") from None

    applied = {
        f"{path}#{number}": change
        for path in composed["order"]
        for number, change in enumerate(store.configs[path].changes)
    }
    _check_entries(applied.values())
    in_force = set(_leaves(composed["keys"]))
    return [change for name, change in applied.items() if name in in_force and isinstance(change, Setting)]


@lru_cache(maxsize=64)
def _compose(nodes_as_json: str, primary: str) -> Any:
    config_store = ConfigStore.instance()
    try:
        for path, node in json.loads(nodes_as_json).items():
            group, _, name = path.rpartition("/")
            config_store.store(name, node, group=group, package="_global_")
        with hydra.initialize(config_path=None, job_name=STORE, version_base="1.3"):
            return OmegaConf.to_container(hydra.compose(primary))
    finally:
        config_store.repo.pop(STORE, None)


def _leaves(tree: dict[str, Any]) -> Iterator[Any]:
    for value in tree.values():
        yield from _leaves(value) if isinstance(value, dict) else (value,)


def _check_entries(changes: Iterable[Change]) -> None:
    """Refuse a change to an entry of a mapping that would do nothing, or lose the other entries."""
    present: set[tuple[str, ...]] = set()
    references: dict[tuple[str, ...], Setting] = {}
    for change in changes:
        name = ".".join(change.path)
        if whole := next((references[path] for path in change.parents if path in references), None):
            raise change.origin.error(
                f"{name} is an entry of {whole.key.name}, which is set as a whole to {whole.value}. "
                "Change the entry there."
            )
        if isinstance(change, Removal) and change.is_entry and change.path not in present:
            raise change.origin.error(f"~{name} removes nothing: there is no such entry.")
        present.update([change.path, *change.parents])
        references = {path: s for path, s in references.items() if change.path not in (path, *s.parents)}
        if isinstance(change, Setting) and change.pending and "${" in change.value:
            references[change.path] = change
