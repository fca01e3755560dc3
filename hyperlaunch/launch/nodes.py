"""The steps of a round in which a launcher depends on the other nodes, and their form on a single node.

`cluster/many_nodes.py` has their form on several.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from hyperlaunch.launch.network import LOOPBACK, listen
from hyperlaunch.launch.ranks.processes import RankProcesses
from hyperlaunch.launch.ranks.round_result import RoundResult, judge


@dataclass(frozen=True)
class RoundSetup:
    """What a node must know to start its ranks."""

    own_address: str
    num_working: int
    """The nodes that run ranks. The others stand by."""
    store_port: int
    """The port on loopback through which the ranks find each other."""


class RoundMissed(Exception):
    """The round began without this node, or ended before it began."""

    def __init__(self, result: RoundResult) -> None:
        self.result = result


def serve_store(timeout_s: float) -> TCPStore:
    """A store that listens on a free port of loopback, and nowhere else."""
    listener = listen(LOOPBACK)
    return TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


class Nodes:
    """One node, on loopback. Each round has a new store, since gloo would find the last round's keys."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s

    def next_rendezvous(self) -> RendezvousHandler:
        self._ranks_store = serve_store(60)
        return StaticTCPRendezvous(LOOPBACK, self._ranks_store.port, 0, 1, "hyperlaunch", 60)

    def meet(self, join: Callable[[], None]) -> None:
        """`join` enters the rendezvous, and returns when all nodes are in it."""
        join()

    def start_round(self, index: int, num_nodes: int) -> RoundSetup:
        """`index` is the number that the rendezvous gave this node."""
        return RoundSetup(LOOPBACK, 1, self._ranks_store.port)

    def watch(self, ranks: RankProcesses, stop_signal: int | None) -> RoundResult | None:
        """Watch the ranks for a moment. None while the round goes on."""
        return judge(ranks.watch(), self.timeout_s)

    def agree(self, result: RoundResult) -> RoundResult:
        """The result that all nodes act on."""
        return result
