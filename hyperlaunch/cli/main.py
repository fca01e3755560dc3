"""The `hyperlaunch` command: dispatch, and the one place where an error becomes an exit status."""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from hyperlaunch.cli.commands import COMMANDS
from hyperlaunch.errors import HyperlaunchError, InputError, did_you_mean
from hyperlaunch.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """0: done. 1: the run failed. 2: bad input. 128 + N: stopped by signal N."""
    args = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="surrogateescape")  # A path need not be in the locale's encoding.
    return status_of(lambda: _dispatch(args))


def status_of(action: Callable[[], int]) -> int:
    """Run `action`. A failure that is not a bug is shown as one message."""
    try:
        status = action()
        sys.stdout.flush()
        return status
    except HyperlaunchError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # As under `| head`. Python flushes once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"{error.filename}: {error.strerror}." if error.filename else error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(args: list[str]) -> int:
    if "--version" in args:
        print(f"hyperlaunch {__version__}")
        return 0
    name, rest = _split_command(args)
    if not args or args == ["help"] or (name == "train" and {"-h", "--help"} & set(args)):
        from hyperlaunch.cli.describe import overview

        print(overview(with_keys=bool(args)))
        return 0
    if "--cfg" in rest and "OVERRIDES" in COMMANDS[name].usage:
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
    if misplaced := next((arg for arg in args if arg in COMMANDS), None):
        raise InputError(f"the command comes first. Use `hyperlaunch {misplaced} ...`.")
    return "train", args
