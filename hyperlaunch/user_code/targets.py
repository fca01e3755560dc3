"""Import the class that a `_target_` key names."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from hyperlaunch.errors import InputError, did_you_mean


def import_target(key: str, target: str, search_path: Sequence[str | Path] = ()) -> Any:
    """The object named `module.Name`, from the folders of `search_path` or else an installed package."""
    given, parts = f"{key}={target}", target.replace(":", ".").split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts) or "py" in parts[1:]:
        raise InputError(f"{given} is not a dotted name. For the class Net in my_file.py, use my_file.Net.")
    folders = [str(folder) for folder in search_path]
    invalidate_caches()
    _refuse_shadowed(given, parts[0], folders)
    # The user's folders come first only for this import. They stay at the end of the path for the
    # imports that the user's code makes later, where a file called `random.py` can hide nothing.
    sys.path[:0] = folders
    try:
        found: Any = _import(given, parts[0])
        if found is None:
            raise InputError(
                f"{given}: there is no module {parts[0]}. Put {parts[0]}.py in "
                f"{' or '.join(folders) or 'a folder on PYTHONPATH'}, or install its package."
            )
        for depth, name in enumerate(parts[1:], start=1):
            owner = ".".join(parts[:depth])
            with _faults_explained(given):  # Some packages import on first use.
                inner = getattr(found, name, None)
            if inner is None and hasattr(found, "__path__"):
                inner = _import(given, f"{owner}.{name}")
            if inner is None:
                raise InputError(f"{given}: {owner} has no {name}.{did_you_mean(name, dir(found))}")
            found = inner
        return found
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.path += [folder for folder in folders if folder not in sys.path]


def _refuse_shadowed(given: str, name: str, folders: list[str]) -> None:
    own, loaded = PathFinder.find_spec(name, folders), sys.modules.get(name)
    if own and own.origin and loaded:
        origin = getattr(loaded, "__file__", None)
        if origin is None or Path(origin).resolve() != Path(own.origin).resolve():
            raise InputError(f"{given}: Python already has a module called {name}. Rename {own.origin}.")


def _import(given: str, name: str) -> ModuleType | None:
    """The module, or None if there is none."""
    with _faults_explained(given):
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
    return None


@contextmanager
def _faults_explained(given: str) -> Iterator[None]:
    """Report a fault in the user's module with its line."""
    try:
        yield
    except SyntaxError as error:
        raise InputError(f"{given}: {error.filename}:{error.lineno}: {error.msg}") from error
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in frames if frame.name == "<module>"), frames[-1])
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            problem = 'it exits when imported. Put its script under `if __name__ == "__main__":`.'
        raise InputError(f"{given}: {frame.filename}:{frame.lineno}: {problem}") from error


def own_place(frames: Sequence[traceback.FrameSummary]) -> str:
    """The file and line of the last frame in the user's own code. Empty if there is none."""
    libraries = (
        sysconfig.get_path("purelib"),
        sysconfig.get_path("stdlib"),
        str(Path(__file__).parents[1]),
        "<",
    )
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else ""


def last_own_line(error: Exception, key: str) -> str:
    """The error, with the last line of the user's own code that led to it, or else the `key` to check."""
    place = own_place(traceback.extract_tb(error.__traceback__))
    text = f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"
    return f"{place}: {text}" if place else f"{text}. Check {key}."
