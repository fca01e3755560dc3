"""The Python values that a user's object can reach: attributes, items, and the globals that its code names.

Whatever of these changes as the object is used is state that no checkpoint holds.
"""

import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

Route = tuple[
    str, ...
]  # the steps to a value, which read as Python does when joined: ("model", ".sizes", "[0]")

_MOST_ITEMS = 256  # A longer container is taken to hold data, and is not searched.
_MOST_STEPS = 8
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OUR_LIBRARIES = ("hyperlaunch", "torch", "transformers")


def package_of(x: Any) -> str:
    """Of a class, a function or a module."""
    name = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
    return str(name).partition(".")[0]


def is_of_library(x: Any) -> bool:
    """Whether a class or a function is one of ours, of torch or of `transformers`."""
    return package_of(x) in _OUR_LIBRARIES


class Reachable:
    """The search enters the user's objects, and those others for which `enters` is true."""

    def __init__(self, roots: Mapping[str, Any], enters: Callable[[Any], bool]) -> None:
        self._roots, self._enters = roots, enters
        kinds = {type(root) for root in roots.values()}
        # The user's package may be an installed one.
        self._own_packages = {package_of(kind) for kind in kinds} - {
            *_OUR_LIBRARIES,
            *sys.stdlib_module_names,
        }

    def __iter__(self) -> Iterator[tuple[Route, Any]]:
        """The nearest values come first."""
        pending: deque[tuple[Route, Any]] = deque(((name,), root) for name, root in self._roots.items())
        seen = {}  # by id. It keeps each value alive, so that no other takes its id.
        while pending:
            route, value = pending.popleft()
            yield route, value
            if id(value) not in seen and len(route) < _MOST_STEPS:
                seen[id(value)] = value
                pending += [((*route, step), part) for step, part in self._parts(value).items()]

    def at(self, route: Route) -> Any:
        """What is there now, or None."""
        value = self._roots[route[0]]
        for step in route[1:]:
            value = self._parts(value).get(step)
        return value

    def put(self, route: Route, value: Any) -> None:
        """Set an attribute, or a variable that a function names."""
        holder, step = self.at(route[:-1]), route[-1]
        if step.startswith("."):
            setattr(holder, step[1:], value)
        elif (name := step.removeprefix(" -> ")) in holder.__code__.co_freevars:
            holder.__closure__[holder.__code__.co_freevars.index(name)].cell_contents = value
        else:
            holder.__globals__[name] = value

    def is_users(self, x: Any) -> bool:
        """Of a class, a function or a module."""
        package = package_of(x)
        if package in self._own_packages or package == "__main__":
            return True
        if package in _OUR_LIBRARIES or package in sys.stdlib_module_names:
            return False
        return not (getattr(sys.modules.get(package), "__file__", None) or "").startswith(_INSTALLED)

    def has_attributes(self, value: Any) -> bool:
        """Whether the search goes on in `vars(value)`."""
        if isinstance(value, type | ModuleType):
            return self.is_users(value)
        is_entered = isinstance(value, SimpleNamespace | Namespace) or self._enters(value)
        return (is_entered or self.is_users(type(value))) and hasattr(value, "__dict__")

    def _parts(self, value: Any) -> dict[str, Any]:
        if value is None or isinstance(value, int | float | str):
            return {}
        if isinstance(value, dict | list | tuple | deque):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            numbered = enumerate(items) if len(value) <= _MOST_ITEMS else ()
            return {
                f"[{key!r}]" if isinstance(key, int | str) else f"[key {at}]": x for at, (key, x) in numbered
            }
        if isinstance(value, MethodType):
            return {".__self__": value.__self__, ".__func__": value.__func__}
        if isinstance(value, staticmethod | classmethod):
            return {".__func__": value.__func__}
        if isinstance(value, partial):
            return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
        if isinstance(value, FunctionType):
            return _variables(value) if self.is_users(value) else {}
        if not self.has_attributes(value):
            return {}
        parts = {f".{name}": part for name, part in vars(value).items()}
        parts.pop(".__builtins__", None)
        classes = [] if isinstance(value, type) else filter(self.is_users, type(value).__mro__)
        return parts | {f" -> {kind.__name__}": kind for kind in classes}


def _variables(function: FunctionType) -> dict[str, Any]:
    """Those that outlive a call."""
    code, known = function.__code__, function.__globals__
    variables = {name: known[name] for name in _names(code) if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    variables["defaults"] = function.__defaults__
    return {f" -> {name}": value for name, value in variables.items()}


def _names(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each)]
    return [*code.co_names, *inner]


def name_of(route: Route) -> str:
    """As the user's code spells it."""
    return "".join(route).rpartition(" -> ")[2]
