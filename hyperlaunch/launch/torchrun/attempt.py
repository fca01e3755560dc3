"""The part of torchrun's store that belongs to one start of the ranks.

torchrun keeps its store when it restarts them, so gloo would find the addresses of dead ranks there. Its
count of restarts differs between nodes, and so cannot name an attempt. Rank 0 draws a name, and hands it out:

    each other rank                      rank 0
    takes the next ticket                answers each ticket with the name, until all ranks are there
    waits for that ticket's answer

The store has no authentication, so it carries no recipe and no secret.
"""

import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.torchrun.place import Place

_MEETING_S = LaunchConfig().timeout_s  # No recipe has been read yet.
_PATIENCE = timedelta(hours=24)  # The watcher tells a slow rank from a silent one.


class Attempt:
    def __init__(self, place: Place) -> None:
        self._place = place
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        try:
            whole, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=_MEETING_S)))
            self.lasting = dist.PrefixStore(f"hyperlaunch/{os.environ['TORCHELASTIC_RUN_ID']}", whole)
            """Its keys outlive a restart."""
            name = self._hand_out_name() if place.rank == 0 else self._ask_for_name()
        except (dist.DistError, TimeoutError):
            raise HyperlaunchError(
                f"Rank {place.rank} could not meet the others at torchrun's store, {address}. Check that "
                "every node runs this command, and can reach that address."
            ) from None
        whole.set_timeout(_PATIENCE)
        self.store = dist.PrefixStore(name, self.lasting)

    def wait_for(self, key: str) -> str:
        wait_until(lambda: self.store.check([key]))
        return self.store.get(key).decode()

    def barrier(self, key: str) -> None:
        self.store.add(key, 1)
        wait_until(lambda: self.store.add(key, 0) == self._place.size)

    def _hand_out_name(self) -> str:
        store, name, num_answered = self.lasting, secrets.token_hex(8), 0

        def all_have_come() -> bool:
            nonlocal num_answered
            num_tickets = store.add("tickets", 0)
            for ticket in range(num_answered + 1, num_tickets + 1):
                store.set(f"answer/{ticket}", name)
            num_answered = num_tickets
            return store.add(f"{name}/here", 0) == self._place.size - 1

        wait_until(all_have_come, _MEETING_S)
        return name

    def _ask_for_name(self) -> str:
        store = self.lasting
        key = f"answer/{store.add('tickets', 1)}"
        wait_until(lambda: store.check([key]), _MEETING_S)
        name = store.get(key).decode()
        store.add(f"{name}/here", 1)
        return name


def wait_until(condition: Callable[[], bool], limit_s: float = float("inf")) -> None:
    """The store's own waiting is deaf to signals."""
    started = time.monotonic()
    while not condition():
        waited_s = time.monotonic() - started
        if waited_s > limit_s:
            raise TimeoutError
        time.sleep(min(0.01 + waited_s / 20, 0.25))
