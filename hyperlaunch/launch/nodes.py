"""How a launcher meets the others and agrees with them. On one node there are none."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from hyperlaunch.launch.network import LOOPBACK, listen
from hyperlaunch.launch.ranks.processes import Job, RankProcesses
from hyperlaunch.launch.ranks.round_result import RoundResult, judge


@dataclass(frozen=True)
class Seat:
    """This node's part in a round."""

    address: str
    num_working: int
    """The nodes that run ranks. The others stand by."""
    store_address: str
    store_port: int


class RoundMissed(Exception):
    """The round began without this node, or ended before it began."""

    def __init__(self, verdict: RoundResult) -> None:
        self.verdict = verdict


def serve_store(listener: socket.socket, address: str, timeout_s: float) -> TCPStore:
    """A store that takes over `listener`, and so listens nowhere else."""
    return TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


class Nodes:
    """One node, on loopback. Each round has a new store, since gloo would find the last round's keys."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.timeout_s = job.run.launch.timeout_s

    def next_handler(self) -> RendezvousHandler:
        self._ranks_store = serve_store(listen(LOOPBACK), LOOPBACK, 60)
        return StaticTCPRendezvous(LOOPBACK, self._ranks_store.port, 0, 1, "hyperlaunch", 60)

    def meet(self, rendezvous: Callable[[], None]) -> None:
        rendezvous()

    def take_seat(self, index: int, num_nodes: int) -> Seat:
        return Seat(LOOPBACK, 1, LOOPBACK, self._ranks_store.port)

    def judge(self, crew: RankProcesses, stop_signal: int | None) -> RoundResult | None:
        """Watch the ranks for a moment. None while the round goes on."""
        return judge(crew.watch(), self.timeout_s)

    def agree(self, verdict: RoundResult) -> RoundResult:
        """The verdict that all nodes act on."""
        return verdict
