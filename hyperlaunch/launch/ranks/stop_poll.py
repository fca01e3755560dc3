"""Ranks get a signal at different moments, and must stop at the same step."""

import math
import time

from hyperlaunch.distributed.device import peak_memory_bytes
from hyperlaunch.distributed.world import World
from hyperlaunch.launch.ranks.supervisor import Supervisor

_SECONDS_BETWEEN_POLLS = 0.25
_MAX_CALLS_BETWEEN_POLLS = 16


class StopPoll:
    """Every rank calls `beat` at the same boundaries.

    A poll is a collective on the host, which would show in a step of milliseconds. So fast steps share one,
    and the ranks work out the boundary of the next from the pace that they report in this one.
    """

    def __init__(self, world: World, supervisor: Supervisor) -> None:
        self.world, self.supervisor = world, supervisor
        self.signal: int | None = None
        self._peak_memory_bytes = 0  # of any rank, at the last poll
        self._interval = self._calls_left = 1
        self._polled_at = -math.inf

    def highest_memory_bytes(self) -> int:
        return max(self._peak_memory_bytes, peak_memory_bytes(self.world.device))

    def beat(self) -> None:
        self.supervisor.beat()
        self._calls_left -= 1
        if self._calls_left <= 0:
            self.poll()

    def poll(self) -> None:
        pace = min((time.monotonic() - self._polled_at) / self._interval, _SECONDS_BETWEEN_POLLS)
        mine = [self.supervisor.stop_signal or 0, peak_memory_bytes(self.world.device), pace]
        signal, self._peak_memory_bytes, pace = map(max, zip(*self.world.gather(mine), strict=True))
        self.signal = signal or None
        if self.world.size > 1:
            self._interval = min(int(_SECONDS_BETWEEN_POLLS / max(pace, 1e-6)), _MAX_CALLS_BETWEEN_POLLS)
        self._calls_left, self._polled_at = self._interval, time.monotonic()
