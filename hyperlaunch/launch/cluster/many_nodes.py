"""Several launchers, which meet through torchrun's c10d rendezvous.

During a round every node posts its ranks' states. Node 0 judges them, and the others watch node 0.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from torch.distributed.elastic import rendezvous as c10d

from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch import network
from hyperlaunch.launch.cluster.endpoint import Endpoint, StoreLost, within
from hyperlaunch.launch.cluster.node_monitor import NodeMonitor, Post
from hyperlaunch.launch.cluster.round_store import RoundStore
from hyperlaunch.launch.nodes import Nodes, RoundMissed, Seat, serve_store
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.ranks.processes import Job, RankProcesses
from hyperlaunch.launch.ranks.round_result import RoundResult, lost_node
from hyperlaunch.version import __version__

_POST_EVERY_S = 0.25


class ManyNodes(Nodes):
    def __init__(self, job: Job, endpoint: Endpoint) -> None:
        super().__init__(job)
        self.endpoint, self._connected = endpoint, False
        # Without it, the rendezvous opens a store for the ranks on every interface.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Work of any length before the first round. The others wait for as long as it shows life."""
        self._connect()
        done = threading.Event()

        def show_life() -> None:
            with suppress(StoreLost):
                while not done.wait(0.5):
                    RoundStore(self.endpoint).count("preparing", 1)

        threading.Thread(target=show_life, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def next_handler(self) -> c10d.RendezvousHandler:
        if not self._connected:
            self._connect()
        with self._leaving_round_if_lost():
            if final := self._catch_up():
                self._board.count("heard", 1)
                raise RoundMissed(final)
            self._handler = self._board.rendezvous(self.job)
        return self._handler

    def meet(self, rendezvous: Callable[[], None]) -> None:
        with self._leaving_round_if_lost():
            self._board.arrive([self._name, self.endpoint.own_address])
            say(f"Meeting the other nodes at {self.endpoint}.")
            while not self._try_to_meet(rendezvous):
                say("Waiting for a node that is still preparing its model or data.")
            within(self.endpoint.patience_s, self._handler.shutdown)  # Whoever comes later must knock.

    def take_seat(self, index: int, num_nodes: int) -> Seat:
        board, address, patience_s = self._board, self.endpoint.own_address, self.endpoint.patience_s
        num_working = max(count for count in self.job.node_counts if count <= num_nodes)
        self._index, self._posted_at = index, 0.0
        self._watched = range(1, num_nodes) if index == 0 else range(1)
        with self._leaving_round_if_lost():
            if network.is_loopback(address):  # All that the endpoint's machine may know of its own name.
                others = (other for _, other in board.arrivals() if not network.is_loopback(other))
                address = network.address_towards(next(others, address))
            board.write(f"node {index}", Post(self._name, self.endpoint.is_here, None, 0.0, []))
            if index == 0:
                self._ranks_store = serve_store(network.listen(address), address, patience_s)
                board.write("start", {"address": address, "port": self._ranks_store.port, "size": num_nodes})
            (start,) = board.wait_for(["start"])
            self._panel = NodeMonitor(self.job, num_working, self._read_posts(), patience_s)
        task = f"Rank 0, on {start['address']}, shows the progress." if index else "It has rank 0."
        if index >= num_working:
            task = f"It stands by: the layout works on {num_working} of them."
        say(f"This is node {index + 1} of {num_nodes}. {task}")
        return Seat(address, num_working, start["address"], start["port"])

    def judge(self, crew: RankProcesses, stop_signal: int | None) -> RoundResult | None:
        states, now = crew.watch(), time.monotonic()
        if now < self._posted_at + _POST_EVERY_S:
            return None
        self._posted_at = now
        post = Post(self._name, self.endpoint.is_here, stop_signal, now, [asdict(state) for state in states])
        try:
            self._board.write(f"node {self._index}", post)
            if verdict := self._board.verdict():
                return verdict
            self._panel.hear(self._read_posts())
            if self._index:
                return self._panel.missing(suspicious=any(state.end == "cut_off" for state in states))
            knocked = self._board.count("knocks") > 0
        except StoreLost:
            return self._lose_endpoint()
        if stop := self._panel.reason_to_stop(knocked):
            crew.ask_to_stop(stop)
        return self._panel.judge(post, knocked)

    def agree(self, verdict: RoundResult) -> RoundResult:
        try:
            if self._connected:
                verdict = self._board.propose(verdict)
                self._board.count("heard", 1)
        except StoreLost:
            self._connected = False
        return verdict

    def leave(self, reason: RoundResult | None) -> None:
        """The launcher's last act. `reason` is for nodes that would otherwise wait for this one."""

        def tell(reason: RoundResult) -> None:
            # A newcomer's bad input is no reason to end a run that has begun.
            refused = reason.status == InputError.exit_status and not self.endpoint.is_here
            if self._catch_up() or self._board.read("start") or (refused and self._board.number):
                return
            self.agree(replace(reason, message=f"The node {self._name} left. {reason.message}", detail=""))
            self._turn_away_latecomers()

        def part() -> None:
            if reason:
                tell(reason)
            while self.endpoint.is_here and self._board.count("heard") < self._board.count("arrivals"):
                time.sleep(0.05)  # The store ends with this process.

        if self._connected:
            with suppress(StoreLost, c10d.RendezvousError):
                within(3, part)

    def _connect(self) -> None:
        job, launch = self.job, self.job.run.launch
        # What the launchers must share. The ranks compare the rest of the config, and the data.
        mine = {
            "The version of hyperlaunch": __version__,
            "The command": job.entry,
            "launch.device": job.device,
            "launch.nproc_per_node": job.num_local_ranks,
            "launch.nnodes": launch.nnodes,
            "launch.max_restarts": launch.max_restarts,
            "launch.timeout_s": launch.timeout_s,
            "The set of node counts that the layout and the batch allow": list(job.node_counts),
        }
        host = self.endpoint.connect({"settings": mine, "dir": job.run.run.dir})
        self._board, self._connected = RoundStore(self.endpoint), True
        self._name = f"{socket.gethostname()} ({self.endpoint.own_address})"
        for name, value in mine.items():
            if (theirs := host["settings"].get(name)) != value:
                raise InputError(
                    f"The nodes differ. {name} is {theirs} at {self.endpoint} and {value} on {self._name}. "
                    "Give every node the same command."
                )
        if job.run.dir_is_generated:
            job.run = replace(job.run, run=replace(job.run.run, dir=host["dir"]), dir_is_generated=False)

    def _catch_up(self) -> RoundResult | None:
        """Go to the first round that is not over. Returns the last verdict if there is no such round."""
        while (verdict := self._board.verdict()) and verdict.again:
            self._board = self._board.next()
        return verdict

    def _try_to_meet(self, rendezvous: Callable[[], None]) -> bool:
        signs_of_life = RoundStore(self.endpoint).count("preparing")
        try:
            within(self.timeout_s + self.endpoint.patience_s, rendezvous)
        except (c10d.RendezvousClosedError, c10d.RendezvousGracefulExitError):
            raise RoundMissed(self._wait_for_next_round()) from None
        except c10d.RendezvousTimeoutError:
            if verdict := self._board.verdict():
                raise RoundMissed(self.agree(verdict)) from None
            if RoundStore(self.endpoint).count("preparing") != signs_of_life:
                return False
            names = [name for name, _ in self._board.arrivals()]
            raise HyperlaunchError(
                f"Only {len(names)} of {self.job.node_counts[0]} nodes came to {self.endpoint} within "
                f"{self.timeout_s:g} s (launch.timeout_s): {', '.join(names)}. Start the same command on "
                "the others, or let fewer do with a range in launch.nnodes."
            ) from None
        return True

    def _wait_for_next_round(self) -> RoundResult:
        """A round with room makes way. A full one may have just lost the node that this one replaces."""
        board, most = self._board, self.job.node_counts[-1]
        deadline = time.monotonic() + self.timeout_s + self.endpoint.patience_s
        while not (verdict := board.verdict()):
            if (start := board.read("start")) and start["size"] < most:
                board.count("knocks", 1)
            elif time.monotonic() > deadline:
                raise InputError(
                    f"The run at {self.endpoint} has all its {most} nodes already. "
                    "Give another launch its own port in launch.rdzv_endpoint, and its own run.dir."
                )
            time.sleep(_POST_EVERY_S)
        board.count("heard", 1)
        return RoundResult(0, again=True) if verdict.again else verdict

    @contextmanager
    def _leaving_round_if_lost(self) -> Iterator[None]:
        try:
            yield
        except (StoreLost, c10d.RendezvousError):
            verdict = self.agree(RoundResult(1, "A node was lost while the nodes were meeting.", again=True))
            if not self._connected:
                raise RoundMissed(self._lose_endpoint()) from None
            with suppress(StoreLost, c10d.RendezvousError):
                self._turn_away_latecomers()
            raise RoundMissed(verdict) from None

    def _turn_away_latecomers(self) -> None:
        within(self.endpoint.patience_s, self._board.rendezvous(self.job).shutdown)

    def _lose_endpoint(self) -> RoundResult:
        self._connected = False
        return lost_node(f"at {self.endpoint}")

    def _read_posts(self) -> dict[int, Post]:
        posts = self._board.wait_for(f"node {index}" for index in self._watched)
        return {index: Post(*post) for index, post in zip(self._watched, posts, strict=True)}
