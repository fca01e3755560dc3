"""Ranks sample by themselves, and then learn of each other's answers and errors. It needs no torch."""

from typing import TYPE_CHECKING, Any

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.ranks.supervisor import Stopped

if TYPE_CHECKING:
    from hyperlaunch.distributed.world import World


def gather_or_raise(world: "World", rows: list[Any], error: Exception | Stopped | None) -> list[Any]:
    """The rows of all ranks. If any has an error, all raise. Collective."""
    found = world.gather([rows, _describe(error)])
    problems = dict(problem for _, problem in reversed(found) if problem)  # of each kind, the first
    if "stopped" in problems:
        raise Stopped(problems["stopped"])
    if "crashed" in problems:
        if error is not None and not isinstance(error, HyperlaunchError):
            raise error
        # The launcher takes this for an echo, and reports the other rank's own error.
        raise ConnectionError("Another rank failed while it sampled.")
    if "refused" in problems:
        status, message = problems["refused"]
        refusal = (InputError if status == InputError.exit_status else HyperlaunchError)(message)
        refusal.is_between_steps = True  # A reward or the sampler has failed, and the steps so far are good.
        raise refusal
    return [row for own, _ in found for row in own]


def _describe(error: Exception | Stopped | None) -> tuple[str, Any] | None:
    if isinstance(error, Stopped):
        return "stopped", error.signal
    if isinstance(error, HyperlaunchError):
        return "refused", (error.exit_status, str(error))
    return None if error is None else ("crashed", None)
