"""Decide from what the ranks report whether a round is over, and name the first cause.

A round is one start of all ranks. When one fails or hangs, its neighbours fail or hang too, often sooner.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

SETTLE_S = 3.0
"""How long a failure waits for news of an earlier one."""


@dataclass(frozen=True)
class RankState:
    """Times are ages, so that the clocks of different nodes need not agree."""

    rank: int
    log: str = ""
    idle_s: float = 0.0
    """Since it last finished a step, or was seen at long work."""
    unheard_s: float = 0.0
    """Since any sign of life."""
    waiting: bool = False
    """It stands in a collective."""
    where: str = ""
    may_be_killed: bool = False
    """It was asked to stop and has nothing to save."""
    end: str | None = None
    """done, stopped, refused (a HyperlaunchError), crashed, cut_off (crashed in a collective) or died."""
    ended_s: float = 0.0
    status: int = 0
    message: str = ""
    detail: str = ""


@dataclass(frozen=True)
class RoundResult:
    status: int
    """The launcher's exit status, if this round is the last."""
    message: str = ""
    detail: str = ""
    """A traceback, which is shown before the message."""
    again: bool = False
    """Another round follows."""

    @property
    def failed(self) -> bool:
        return 0 < self.status < 128

    @property
    def stopped(self) -> bool:
        """By a signal, whose number is `status - 128`."""
        return self.status > 128


def judge(
    ranks: Sequence[RankState], timeout_s: float, quietest_node: tuple[float, str] = (0.0, "")
) -> RoundResult | None:
    """None while the round goes on. `quietest_node` is the age and the sender of the oldest report."""
    failed = [state for state in ranks if state.end not in (None, "done", "stopped")]
    running = [state for state in ranks if state.end is None]
    if failed:
        # A death is noticed a little after the errors that it causes.
        cause = max(failed, key=lambda state: (state.end != "cut_off", state.ended_s + (state.end == "died")))
        if running and cause.end != "died" and max(state.ended_s for state in failed) < SETTLE_S:
            return None
        if cause.end == "cut_off" and quietest_node[0] > SETTLE_S / 2:
            return lost_node(quietest_node[1])
        return _blame(cause, ranks)
    if not running:
        status = max(state.status for state in ranks)
        return stopped_by(status - 128) if status else RoundResult(0)
    if all(state.may_be_killed for state in ranks):
        return stopped_by(max(state.status for state in ranks) - 128)
    unheard = [state for state in running if state.unheard_s > timeout_s]
    # An end is progress too: the ranks that waited long for this one need a moment to follow it.
    if unheard or all((state.ended_s if state.end else state.idle_s) > timeout_s for state in ranks):
        return _name_silent(running, unheard, timeout_s)
    return None


def stopped_by(number: int) -> RoundResult:
    return RoundResult(128 + number, f"Stopped by {signal_name(number)}.")


def lost_node(name: str) -> RoundResult:
    return RoundResult(1, f"The node {name} stopped answering.", again=True)


def describe_exit(code: int) -> str:
    """What to say of a process that ended with no word of its own."""
    if code == -signal.SIGKILL:
        return (
            "was killed by SIGKILL. If nobody sent that, the machine ran out of memory: "
            "lower train.micro_batch_size, or set recompute.policy=full."
        )
    if code == -signal.SIGBUS:
        return "was killed by SIGBUS. That often means /dev/shm is full: give a container a larger shm_size."
    return f"was killed by {signal_name(-code)}." if code < 0 else f"exited with status {code}."


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _blame(cause: RankState, ranks: Sequence[RankState]) -> RoundResult:
    if cause.end != "refused":
        return RoundResult(
            1, f"Rank {cause.rank} {cause.message}\nIts log: {cause.log}", cause.detail, again=True
        )
    unanimous = all(state.message == cause.message for state in ranks)
    return RoundResult(cause.status, cause.message if unanimous else f"Rank {cause.rank}: {cause.message}")


def _name_silent(running: list[RankState], unheard: list[RankState], timeout_s: float) -> RoundResult:
    limit = f"{timeout_s:g} s (launch.timeout_s)"
    frozen = unheard or [state for state in running if state.unheard_s > max(timeout_s / 2, 1)]
    suspects = frozen or [state for state in running if not state.waiting]
    if not suspects:
        message = f"Every rank has waited for the others for {limit}: a deadlock, or the network is down."
        return RoundResult(1, f"{message}\nRank {running[0].rank}'s log: {running[0].log}", again=True)
    # A rank that waits for its GPU stands in no collective. But those that wait all stand in one place.
    places = [state.where for state in suspects]
    silent = min(suspects, key=lambda state: (places.count(state.where), -state.idle_s))
    doing = "Its process is frozen or stopped." if frozen else f"It stands at {silent.where}."
    message = f"Rank {silent.rank} has been silent for {limit}. {doing}"
    if others := [str(state.rank) for state in suspects if state is not silent]:
        message += f" Ranks in no collective either: {', '.join(others[:8])}{', ...' * (len(others) > 8)}."
    return RoundResult(1, f"{message}\nIts log: {silent.log}", again=True)
