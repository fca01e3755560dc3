"""Have OmegaConf resolve the `${references}` of a run.

A reference gets the finished value of the key that it names: in that key's type, and with a path made
absolute from that key's own file. So each text is resolved once and replaced by its result. Until then it
stands in the config as a call of the resolver `hyperlaunch.wait`, which tells us that it is needed first.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from omegaconf.resolvers import oc

from hyperlaunch.config.from_environment import is_withheld
from hyperlaunch.config.schema.keys import plain
from hyperlaunch.config.schema.run import Reference
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.config.settings import REQUIRED, VARS, Setting, escaped, nested, texts
from hyperlaunch.config.values import shown
from hyperlaunch.config.yaml_file import MAX_BYTES, MAX_VALUES
from hyperlaunch.errors import InputError, did_you_mean

MAX_REFERENCES = 100
_WAIT = "hyperlaunch.wait"


@dataclass(frozen=True, eq=False)
class _Text:
    """Text that holds references. It is a setting's value, or an item in it."""

    setting: Setting
    path: tuple[str | int, ...]
    text: str

    def error(self, problem: str) -> InputError:
        return self.setting.origin.error(f"{self.setting.key.name}={shown(self.text)}{problem}")


class Interpolation:
    """`cache` is OmegaConf's cache of resolvers. Runs that share it see the same `${now:...}`."""

    def __init__(self, settings: Sequence[Setting], cache: dict[str, Any]) -> None:
        self.environment_variables: set[str] = set()
        self.references = [setting.unset for setting in settings if setting.unset]
        self._settings, self._cache = settings, cache
        self._waiting: dict[int, _Text] = {}
        self._stack: list[int] = []
        self._settled: list[Setting] = []  # each after those that it refers to
        self._variables_read: set[str] = set()
        self._num_values = 0

    def tree(self) -> dict[str, Any]:
        """The value of every key: its setting, or else its default."""
        _check(self._settings)
        values = [(tuple(name.split(".")), plain(key.default)) for name, key in KEYS.items()]
        values += [(setting.path, setting.value) for setting in self._settings if not setting.pending]
        tree = nested(values)
        if pending := [setting for setting in self._settings if setting.pending]:
            finished = [(path, escaped(value)) for path, value in values]
            waiting = [(s.path, self._postponed(s, s.path, s.value)) for s in pending]
            tree = self._resolve_all(OmegaConf.create(nested(finished + waiting)))
        return {name: value for name, value in tree.items() if name != VARS}

    def _postponed(self, setting: Setting, path: tuple[str | int, ...], value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._postponed(setting, (*path, name), item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._postponed(setting, (*path, index), item) for index, item in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value
        number = len(self._waiting)
        self._waiting[number] = _Text(setting, path, value)
        return f"${{{_WAIT}:{number}}}"

    def _resolve_all(self, config: Any) -> Any:
        OmegaConf.set_cache(config, OmegaConf.get_cache(config) | self._cache)
        with self._resolvers():
            while self._waiting:
                # Items first: a list that is put into text shows its items as they stand.
                self._stack = self._stack or [max(self._waiting, key=lambda n: len(self._waiting[n].path))]
                self._resolve(config, self._stack[-1])
            tree = OmegaConf.to_container(config, resolve=True)
            self._cache |= OmegaConf.get_cache(config)
            if self._variables_read:
                self._find_references(config, tree)
        return tree

    def _find_references(self, config: Any, tree: Any) -> None:
        """Resolve each setting again, to see which variables it reads.

        One that is withheld stays as it was written, so those that refer to it read its variables too.
        """
        all_variables, found = self._variables_read, {}
        for setting in self._settled:
            value = _get(tree, setting.path)
            self._variables_read = set()
            _put(config, setting.path, setting.value)
            try:
                _get(config, setting.path)
            except (OmegaConfBaseException, RecursionError):  # It needs another key in its finished form.
                self._variables_read = set(all_variables)
            if self._variables_read and is_withheld(setting, value, tree):
                folder = str(setting.origin.folder) if setting.key.path else None
                variables = tuple(sorted(self._variables_read))
                found[setting.path] = Reference(".".join(setting.path), setting.value, variables, folder)
            else:
                _put(config, setting.path, escaped(value))
        of_keys = [reference for path, reference in found.items() if path[0] != VARS]
        self.references += of_keys
        if any(VARS in text for reference in of_keys for text in texts(reference.written)):
            for path in (setting.path for setting in self._settings if setting.path[0] == VARS):
                self.references.append(found.get(path) or Reference(".".join(path), _get(tree, path), ()))

    def _resolve(self, config: Any, number: int) -> None:
        """Finish the text on top of the stack, or leave a text that it needs on top of it."""
        text, depth = self._waiting[number], len(self._stack)
        try:
            _put(config, text.path, text.text)
            value = _get(config, text.path)
        except (OmegaConfBaseException, RecursionError) as error:
            if len(self._stack) == depth:
                raise text.error(self._explain(error)) from None
            if self._stack[-1] in self._stack[:-1]:
                circle = self._stack[self._stack.index(self._stack[-1]) :]
                raise text.error(_circle([self._waiting[n].setting.key.name for n in circle])) from None
            _put(config, text.path, f"${{{_WAIT}:{number}}}")
            return
        self._num_values += _size(value)
        if self._num_values > MAX_VALUES or sum(map(len, texts(value))) > MAX_BYTES:
            raise text.error(f" grows past the limit of {MAX_VALUES} values or {MAX_BYTES // 1024} KiB.")
        del self._waiting[self._stack.pop()]
        _put(config, text.path, escaped(value))
        setting = text.setting
        if not any(other.setting is setting for other in self._waiting.values()):
            whole = value if text.path == setting.path else _get(config, setting.path)
            _put(config, setting.path, escaped(setting.settle(whole)))
            self._settled.append(setting)

    def _explain(self, error: Exception) -> str:
        problem = str(error).strip().partition("\n")[0].split("resolving interpolation: ")[-1].strip('"')
        if unknown := re.search(r"Interpolation key '\.*(.*)' not found", problem):
            known = [*KEYS, *(setting.key.name for setting in self._settings)]
            return f" refers to no key.{did_you_mean(unknown[1], known)}"
        if isinstance(error, RecursionError) or re.search("Recursive|parent node", problem):
            return _circle([self._waiting[self._stack[-1]].setting.key.name] * 2)
        if isinstance(error, GrammarParseError):
            return (
                ": a reference is ${section.key} or ${resolver:argument}, with quotes around an argument "
                "that holds ~, =, a bracket or a letter such as é. For a plain ${, write \\${."
            )
        if "HydraConfig" in problem:
            return ": ${hydra:...} does not exist here. For the working folder, use ${oc.env:PWD}."
        return f": {shown(problem).rstrip('.')}."

    @contextmanager
    def _resolvers(self) -> Iterator[None]:
        def wait(number: int) -> None:
            self._stack.append(number)
            raise LookupError(number)

        def env(name: str, *default: Any) -> str | None:
            self.environment_variables.add(name)
            if name in os.environ:
                self._variables_read.add(name)
            return oc.env(name, *default)

        OmegaConf.register_new_resolver(_WAIT, wait, replace=True)
        OmegaConf.register_new_resolver("oc.env", env, replace=True)
        try:
            yield
        finally:
            OmegaConf.clear_resolver(_WAIT)
            OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def _circle(names: list[str]) -> str:
    return f": {' -> '.join(names)} is a circle, where each refers to a key itself. Give one a plain value."


def _get(config: Any, path: Sequence[str | int]) -> Any:
    for name in path:
        config = config[name]
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


def _put(config: Any, path: Sequence[str | int], value: Any) -> None:
    for name in path[:-1]:
        config = config[name]
    config[path[-1]] = None  # Or OmegaConf would resolve the old value, to see what kind it is.
    config[path[-1]] = value


def _size(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_size, items))


def _check(settings: Sequence[Setting]) -> None:
    num_values = num_references = 0
    for setting in settings:
        name = setting.key.name
        num_values += _size(setting.value)
        num_references += sum(text.count("${") for text in texts(setting.value))
        if num_values > MAX_VALUES:
            raise setting.origin.error(f"{name} passes the limit of {MAX_VALUES} values in all.")
        if num_references > MAX_REFERENCES:
            raise setting.origin.error(f"{name} passes the limit of {MAX_REFERENCES} references.")
        if setting.pending and REQUIRED in texts(setting.value):
            raise setting.origin.error(f"{name} needs a value. Add {name}=...")
