"""Replay the ranks' communication under NCCL's rules.

An operation completes only when it is the oldest open one of its group on every member. So a send blocks
its group until the receive is posted, and nothing is matched by tag. NCCL does not promise that
two groups' kernels run at once. So with `in_launch_order`, an operation also starts only after the rank's
previous one has completed, whatever its group.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Event(NamedTuple):
    """A rank starts the operation numbered `number`, or with `waits` it waits for that one."""

    number: int
    waits: bool = False
    group: str = ""
    members: tuple[int, ...] = ()
    signature: str = ""  # what every member must ask for
    action: str = ""


def find_fault(programs: Mapping[int, Sequence[Event]], in_launch_order: bool = False) -> str | None:
    """The first mismatch or deadlock among these ranks. Members that are not listed are taken to agree."""
    queues: dict[tuple[str, tuple[int, ...], int], deque[Event]] = defaultdict(deque)
    open_events: dict[int, dict[int, Event]] = {rank: {} for rank in programs}
    done = dict.fromkeys(programs, 0)

    def obstacle(rank: int) -> Event | None:
        event = programs[rank][done[rank]]
        if event.waits:
            return open_events[rank].get(event.number)
        return next(iter(open_events[rank].values()), None) if in_launch_order else None

    moved = True
    while moved:
        moved = False
        for rank, events in programs.items():
            while done[rank] < len(events) and not obstacle(rank):
                event = events[done[rank]]
                done[rank] += 1
                moved = True
                if event.waits:
                    continue
                open_events[rank][event.number] = event
                queues[event.group, event.members, rank].append(event)
                lines = {r: queues[event.group, event.members, r] for r in event.members if r in programs}
                if all(lines.values()):
                    heads = {member: line.popleft() for member, line in lines.items()}
                    for member, head in heads.items():
                        if head.signature != heads[rank].signature:
                            return f"Mismatch: {_told(rank, heads[rank])} meets {_told(member, head)}."
                        del open_events[member][head.number]
    stuck = [
        _told(rank, blocking)
        for rank, events in programs.items()
        if done[rank] < len(events) and (blocking := obstacle(rank))
    ]
    if stuck:
        return f"Deadlock: nothing answers {'; nor '.join(stuck)}."
    unmatched = [_told(rank, event) for rank, left in open_events.items() for event in left.values()]
    return f"Unmatched: nothing answers {unmatched[0]}." if unmatched else None


def _told(rank: int, event: Event) -> str:
    return f"rank {rank}'s {event.signature} in the {event.action}"
