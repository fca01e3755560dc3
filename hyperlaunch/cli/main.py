"""The `hyperlaunch` command, which hands its arguments to one of the commands."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise

from hyperlaunch.cli.commands import CFG_FLAGS, COMMANDS, CONFIG_DIR_FLAGS, CONFIG_NAME_FLAGS
from hyperlaunch.cli.status import status_of
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.launch.torchrun.place import Place, forget_place, is_child_of_rank, under_torchrun
from hyperlaunch.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """0: done. 1: the run failed. 2: bad input. 128 + N: stopped by signal N."""
    # torch's imports make a million objects that stay, which collections would walk often, and at the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    args = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A recipe's text need not be ASCII where the locale is, and a path need not be in any encoding.
        encoding = "utf-8" if sys.stdout.encoding == "ascii" else None
        sys.stdout.reconfigure(encoding=encoding, errors="surrogateescape")
    if not sys.stderr.isatty():  # In a log, each frame of a bar would be a line.
        for library in ("HF_HUB", "HF_DATASETS"):
            os.environ.setdefault(f"{library}_DISABLE_PROGRESS_BARS", "1")
    if is_child_of_rank():
        forget_place()
    return status_of(lambda: _dispatch_under_torchrun(args) if under_torchrun() else _dispatch(args))


def _dispatch_under_torchrun(args: list[str]) -> int:
    """torchrun has started the command once for each rank. One that needs no ranks runs only once."""
    place, name = Place.from_environment(), args[0] if args and args[0] in COMMANDS else "train"
    flags = {arg.partition("=")[0] for arg in args}
    only_prints = args in ([], ["help"]) or flags & {"--version", "-h", "--help", "--resolve", *CFG_FLAGS}
    if name in ("train", "eval", "verify") and not only_prints:
        from hyperlaunch.launch.torchrun.rank import this_rank

        return this_rank().run(lambda: _dispatch(args), likely_entry="hyperlaunch.train.trainer:train")
    forget_place()
    is_first = (place.local_rank if name == "doctor" else place.rank) == 0
    return _dispatch(args) if is_first else 0


def _dispatch(args: list[str]) -> int:
    if "--version" in args:
        print(f"hyperlaunch {__version__}")
        return 0
    name, rest = _split_command(args)
    if not args or args == ["help"] or (name == "train" and {"-h", "--help"} & set(args)):
        from hyperlaunch.cli.describe import overview

        print(overview())
        return 0
    flags = {arg.partition("=")[0] for arg in rest}
    if flags & {*CFG_FLAGS, "--resolve"} and "OVERRIDES" in COMMANDS[name].usage:
        from hyperlaunch.cli.describe import print_config

        return print_config(name, rest)
    module, _, function = COMMANDS[name].entry.partition(":")
    status: int = getattr(import_module(f"hyperlaunch.cli.{module}"), function)(rest)
    return status


def _split_command(args: list[str]) -> tuple[str, list[str]]:
    first = args[0] if args else "train"
    if first in COMMANDS:
        return first, args[1:]
    if first.isalpha() and first != "help":
        raise InputError(
            f"{first} is not a command.{did_you_mean(first.lower(), COMMANDS)} Use one of "
            f"{', '.join(COMMANDS)}; to train a recipe, use +recipe=NAME."
        )
    words = (arg for before, arg in pairwise(args) if before not in (*CONFIG_DIR_FLAGS, *CONFIG_NAME_FLAGS))
    if misplaced := next((word for word in words if word in COMMANDS), None):
        raise InputError(f"the command comes first. Use `hyperlaunch {misplaced} ...`.")
    return "train", args
