"""Failures that reach the user as one message and an exit status, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HyperlaunchError(Exception):
    """The run failed for a reason that the message explains."""

    exit_status = 1
    is_between_steps = False
    """Whether every rank has raised it between the same two steps, so that the run can still save."""


class InputError(HyperlaunchError):
    """Bad input. The message names the key, file or line, and the fix."""

    exit_status = 2


class CannotCapture(InputError):
    """The model does what one graph cannot hold. The eager engine can train it."""


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no candidate is close."""
    matches = get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
