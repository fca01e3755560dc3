"""Run rounds on several nodes, whose launchers meet, watch each other and agree on how each round ended.

A round is one start of all ranks. The launchers talk only through the store at `launch.rdzv_endpoint`, in
which each round has its own keys. It takes four steps:

             every node                                    node 0
    meet     joins the rendezvous, and gets its number
    start    waits for the start                           opens the ranks' store, and announces the start
    watch    writes its status, and reads node 0's         reads every status, and judges the round
    agree    proposes a result, and adopts the first one

The result says whether another round follows. A node that comes late waits for that, and may ask for it.
Node 0 is the endpoint's node, which hosts the store and holds the run's lock.
Both stores lie behind a `gate`, which lets only the nodes of this launch through.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousHandler

from hyperlaunch.errors import InputError
from hyperlaunch.launch import network
from hyperlaunch.launch.cluster.endpoint import Endpoint, StoreLost, within
from hyperlaunch.launch.cluster.gate import Gate, Tunnel
from hyperlaunch.launch.cluster.handshake import check_same_launch, describe_launch
from hyperlaunch.launch.cluster.node_monitor import NodeMonitor, NodeStatus
from hyperlaunch.launch.cluster.rendezvous import Rendezvous
from hyperlaunch.launch.cluster.round_store import RoundStart, RoundStore
from hyperlaunch.launch.cluster.secret import secret_folder
from hyperlaunch.launch.nodes import Nodes, RoundMissed, RoundSetup, serve_store
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.ranks.processes import NodeLaunch, RankProcesses
from hyperlaunch.launch.ranks.round_result import RankState, RoundResult, lost_node

_STATUS_EVERY_S = 0.25
_LEAVING_S = 3.0


class ManyNodes(Nodes):
    _store: RoundStore  # from connecting on
    _rendezvous: Rendezvous  # from `next_rendezvous` on
    # From `start_round` on:
    _index: int
    _watched: Sequence[int]
    _monitor: NodeMonitor
    _status_written_at: float

    def __init__(self, node: NodeLaunch, endpoint: Endpoint) -> None:
        super().__init__(node.config.timeout_s)
        self._node, self._endpoint = node, endpoint
        self._connected = False
        self._round_relays = ExitStack()
        # Without it, the rendezvous opens a store for the ranks on every interface.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Work of any length before the first round. The others wait for as long as its heartbeat goes on."""
        self._connect()
        store, done = self._store, threading.Event()

        def beat() -> None:
            with suppress(StoreLost):
                while not done.wait(0.5):
                    store.beat_while_preparing()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def next_rendezvous(self) -> RendezvousHandler:
        if not self._connected:
            self._connect()
        with self._ending_round_if_lost():
            if final := self._skip_finished_rounds():
                self._store.acknowledge()
                raise RoundMissed(final)
            self._rendezvous = self._open_rendezvous()
        return self._rendezvous.handler

    def meet(self, join: Callable[[], None]) -> None:
        with self._ending_round_if_lost():
            self._store.arrive(self._endpoint.own_name, self._endpoint.own_address)
            say(f"Meeting the other nodes at {self._endpoint}.")
            self._rendezvous.meet(join)

    def start_round(self, index: int, num_nodes: int) -> RoundSetup:
        num_working = max(count for count in self._node.node_counts if count <= num_nodes)
        answer_s = self._endpoint.answer_timeout_s
        self._index, self._status_written_at = index, 0.0
        self._watched = range(1, num_nodes) if index == 0 else [0]
        secret = self._endpoint.secret
        self._round_relays.close()
        with self._ending_round_if_lost():
            address = self._address_for_ranks()
            self._store.write_status(index, self._status(None, []))
            if index == 0:
                self._ranks_store = serve_store(answer_s)
                gate = Gate(network.listen(address), self._ranks_store.port, secret)
                self._round_relays.callback(gate.close)
                self._store.announce_start(RoundStart(address, gate.port, num_nodes))
            start = self._store.wait_for_start()
            statuses = self._store.read_statuses(self._watched)
        fewest_nodes = self._node.node_counts[0]
        self._monitor = NodeMonitor(statuses, num_working, fewest_nodes, self.timeout_s, answer_s)
        say(f"This is node {index + 1} of {num_nodes}. {_describe_role(index, num_working, start)}")
        tunnel = Tunnel(start.address, start.port, secret)
        self._round_relays.callback(tunnel.close)
        return RoundSetup(address, num_working, tunnel.port)

    def watch(self, ranks: RankProcesses, stop_signal: int | None) -> RoundResult | None:
        own = self._status(stop_signal, ranks.watch())
        if own.written_at < self._status_written_at + _STATUS_EVERY_S:
            return None
        self._status_written_at = own.written_at
        try:
            self._store.write_status(self._index, own)
            if result := self._store.result():
                return result
            self._monitor.update(self._store.read_statuses(self._watched))
            if self._index > 0:
                return self._monitor.find_lost_node(any(state.end == "cut_off" for state in own.ranks))
            node_is_joining = self._store.has_join_request()
        except StoreLost:
            return self._lose_endpoint()
        if stop := self._monitor.reason_to_stop(node_is_joining):
            ranks.ask_to_stop(stop)
        return self._monitor.judge(own, node_is_joining)

    def agree(self, result: RoundResult) -> RoundResult:
        try:
            if self._connected:
                result = self._store.propose(result)
                self._store.acknowledge()
        except StoreLost:
            self._connected = False
        return result

    def leave(self, reason: RoundResult | None) -> None:
        """The launcher's last act. `reason` is for nodes that would otherwise wait for this one."""

        def tell_the_others() -> None:
            if reason:
                self._cancel_next_round(reason)
            # The store ends with the endpoint's launcher, so that one leaves last.
            while self._endpoint.is_here and not self._store.all_have_acknowledged():
                time.sleep(0.05)

        if self._connected:
            with suppress(StoreLost, RendezvousError):
                within(_LEAVING_S, tell_the_others)
        self._round_relays.close()
        self._endpoint.close()

    def _connect(self) -> None:
        node = self._node
        own = describe_launch(node)
        hosts = self._endpoint.connect(own, secret_folder(node.job, has_run_folder=node.scratch is None))
        self._store, self._connected = RoundStore(self._endpoint), True
        check_same_launch(own, hosts, self._endpoint)
        if node.job.recipe.dir_is_generated:
            node.job = node.job.in_folder(hosts["run_dir"]).with_sections(dir_is_generated=False)

    def _open_rendezvous(self) -> Rendezvous:
        return Rendezvous(self._endpoint, self._store, self._node.node_counts, self.timeout_s)

    def _skip_finished_rounds(self) -> RoundResult | None:
        """Go to the first round that is not over. If the run is over, return its last result."""
        while (result := self._store.result()) and result.again:
            self._store = self._store.next()
        return result

    def _address_for_ranks(self) -> str:
        """The endpoint's machine may know its own name only as loopback. It then goes by another node's."""
        address = self._endpoint.own_address
        if not network.is_loopback(address):
            return address
        others = (other for _, other in self._store.arrivals() if not network.is_loopback(other))
        return network.address_towards(next(others, address))

    def _status(self, stop_signal: int | None, ranks: list[RankState]) -> NodeStatus:
        return NodeStatus(
            self._endpoint.own_name, self._endpoint.is_here, stop_signal, time.monotonic(), ranks
        )

    def _cancel_next_round(self, reason: RoundResult) -> None:
        if self._skip_finished_rounds() or self._store.start():
            return
        # A newcomer's bad input is no reason to end a run that has begun.
        is_refused = reason.status == InputError.exit_status and not self._endpoint.is_here
        if is_refused and self._store.number > 0:
            return
        self.agree(
            replace(reason, message=f"The node {self._endpoint.own_name} left. {reason.message}", detail="")
        )
        self._open_rendezvous().close()

    @contextmanager
    def _ending_round_if_lost(self) -> Iterator[None]:
        """A node or the store may go away before the ranks run. The round then fails for all nodes."""
        try:
            yield
        except (StoreLost, RendezvousError):
            result = self.agree(RoundResult(1, "A node was lost while the nodes were meeting.", again=True))
            if not self._connected:
                raise RoundMissed(self._lose_endpoint()) from None
            with suppress(StoreLost, RendezvousError):
                self._open_rendezvous().close()
            raise RoundMissed(result) from None

    def _lose_endpoint(self) -> RoundResult:
        self._connected = False
        return lost_node(f"at {self._endpoint}")


def _describe_role(index: int, num_working: int, start: RoundStart) -> str:
    if index >= num_working:
        return f"It stands by: the layout works on {num_working} of them."
    if index > 0:
        return f"Rank 0, on {start.address}, shows the progress."
    return "It has rank 0."
