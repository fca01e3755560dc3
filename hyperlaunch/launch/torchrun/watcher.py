"""A thread in each of torchrun's ranks, which does a launcher's watching.

progress    a counter, to which each rank adds while it works. If it stands still, the run hangs.
state/N     where rank N stands, written once the counter has stood still for a while
ending      the first cause of a failure. One rank of each node prints it, and all exit.
"""

import faulthandler
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil
from torch.distributed import Store

from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.cluster.endpoint import StoreLost, within
from hyperlaunch.launch.notices import restore_terminal, say
from hyperlaunch.launch.ranks.activity import MainThread, ProcessActivity
from hyperlaunch.launch.ranks.diagnosis import describe_error, in_collective, main_stack, own_line
from hyperlaunch.launch.ranks.processes import Clock
from hyperlaunch.launch.ranks.round_result import (
    SETTLE_S,
    RankState,
    RoundResult,
    judge,
    signal_name,
    stopped_by,
)
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.launch.torchrun.attempt import wait_until
from hyperlaunch.launch.torchrun.place import Place

T = TypeVar("T")
_LOOK_EVERY_S = 0.5
_ANSWER_S = 60.0
_WITHOUT_STORE_S = 10.0
"""The store ends with the first node's ranks, and the others may need a moment longer."""


class Watcher(threading.Thread):
    def __init__(self, place: Place, store: Store, supervisor: Supervisor) -> None:
        super().__init__(name="watcher", daemon=True)
        self.timeout_s = LaunchConfig().timeout_s
        self.is_preparing = False
        """The rank does the launcher's checks and downloads, which may take any time."""
        self.saves = False
        self.logs: Path | None = None
        self.held = ExitStack()
        """What the rank gives back when it ends, in whichever thread that is."""
        self.result = RoundResult(0)
        self._place, self._supervisor = place, supervisor
        # The main thread's connection is blocked while gloo waits on it.
        self._store: Store = store.clone()  # type: ignore[attr-defined]
        self._store.set(f"state/{place.rank}", "{}")
        self._terminal = open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace")  # noqa: SIM115
        self._parent = os.getppid()
        self._main_thread, self._activity = MainThread(), ProcessActivity(os.getpid())
        self._signs: tuple[int, ...] = ()
        self._finished = threading.Event()
        self._ending = threading.RLock()  # Whoever takes it ends the process, and so never frees it.

    def run(self) -> None:
        clock, progress, idle_s, without_store_s, has_told = Clock(), -1, 0.0, 0.0, False
        while not self._finished.wait(_LOOK_EVERY_S):
            elapsed_s, has_worked, stop = clock.lap(), self._has_worked(), self._supervisor.stop_signal
            if stop and not (self.saves and self._supervisor.num_beats):
                self.leave(stopped_by(stop))
            if stop and not has_told and self._place.local_rank == 0:
                has_told = True
                self.say(f"{signal_name(stop)}: stopping at the next step boundary.")
            if not stop and os.getppid() != self._parent:
                self.leave(RoundResult(1, "torchrun has ended, and its ranks end with it."))
            idle_s = 0.0 if has_worked else idle_s + elapsed_s
            try:
                if self._has_ending():
                    self.leave(None)
                before, progress = progress, self._add("progress", int(has_worked))
                if progress != before:
                    idle_s = 0.0
                elif idle_s > self.timeout_s / 2:
                    self._look_for_hang(progress, idle_s)
            except StoreLost:
                without_store_s += elapsed_s
                if idle_s > self.timeout_s if stop else without_store_s > _WITHOUT_STORE_S:
                    self.leave(None)

    def fail(self, error: BaseException) -> NoReturn:
        """For an error of the main thread."""
        end, rank = describe_error(error), self._place.rank
        log = f"\nIts log: {self.logs / f'rank{rank}.log'}" if self.logs else ""
        if isinstance(error, HyperlaunchError) and end["end"] == "refused":
            self.leave(RoundResult(error.exit_status, _in_torchruns_words(str(error))))
        if end["end"] == "crashed":
            self.leave(RoundResult(1, f"Rank {rank} {end['message']}{log}", end["detail"]))
        with suppress(TimeoutError, StoreLost):
            wait_until(self._has_ending, SETTLE_S)
        lost = f"Rank {rank} has lost another rank. The torchrun of that one's node says how it ended."
        self.leave(RoundResult(1, lost + log))

    def finish(self, status: int) -> None:
        """The rank's work is over, and it returns from its command."""
        self._ending.acquire()
        self._finished.set()
        self.join(SETTLE_S)  # A thread that is inside torch when Python exits can abort the process.
        self.held.close()
        if status > 128 and self._place.local_rank == 0:
            self.say(stopped_by(status - 128).message)

    def leave(self, own: RoundResult | None) -> NoReturn:
        """End this rank, and have all others end. A clean exit would wait for threads that wait for them."""
        self._ending.acquire()
        try:
            self.result = self._announce(own)
            if self.logs and self.result.failed:
                faulthandler.dump_traceback()
            self.held.close()
        finally:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            os._exit(self.result.status or 1)

    def say(self, text: str) -> None:
        with redirect_stderr(self._terminal):
            say(text)

    def _announce(self, own: RoundResult | None) -> RoundResult:
        """Agree on the first cause, and show it once on each node."""
        place, result, speaks = self._place, own, self._place.local_rank == 0
        with suppress(StoreLost):
            if own:
                proposal = json.dumps([place.node, socket.gethostname(), asdict(own)])
                self._ask(lambda store: store.compare_set("ending", "", proposal))
            if self._has_ending():
                node, host, fields = json.loads(self._ask(lambda store: store.get("ending")))
                result = RoundResult(**fields)
                if node != place.node:
                    result = replace(result, message=f"Node {node} ({host}): {result.message}")
            speaks = self._add(f"told/{place.node}", 1) == 1
        result = result or RoundResult(1, "The first node's torchrun has ended, or cannot be reached.")
        if speaks:
            with redirect_stdout(self._terminal):
                restore_terminal()
            self.say(result.detail + result.message)
        with suppress(TimeoutError, StoreLost):  # The store may end with this node.
            self._add("num_told", int(speaks))
            wait_until(lambda: self._add("num_told", 0) == place.num_nodes, SETTLE_S)
        return result

    def _has_worked(self) -> bool:
        """Since the last call, by the signs that a launcher goes by."""
        self._main_thread.look(main_stack())
        is_busy = self._supervisor.is_busy
        before = self._signs
        self._signs = (self._supervisor.num_beats, is_busy, self._main_thread.num_moves if is_busy else 0)
        if self.is_preparing or self._signs != before:
            return True
        return is_busy and self._activity.has_worked(count_own_time=False)

    def _look_for_hang(self, progress: int, idle_s: float) -> None:
        place, stack = self._place, main_stack()
        own = json.dumps({"progress": progress, "waiting": in_collective(stack), "where": own_line(stack)})
        self._ask(lambda store: store.set(f"state/{place.rank}", own))
        # One rank of each node judges, unless that is the one which is frozen.
        if idle_s < self.timeout_s + (SETTLE_S if place.local_rank else _LOOK_EVERY_S):
            return
        keys, states = [f"state/{rank}" for rank in range(place.size)], []
        for rank, text in enumerate(self._ask(lambda store: store.multi_get(keys))):
            said, log = json.loads(text), str(self.logs / f"rank{rank}.log" if self.logs else "none yet")
            if said.pop("progress", None) == progress:
                states.append(RankState(rank, log, idle_s, **said))
            else:
                states.append(RankState(rank, log, idle_s, unheard_s=idle_s))
        self.leave(judge(states, self.timeout_s))

    def _has_ending(self) -> bool:
        return self._ask(lambda store: store.check(["ending"]))

    def _add(self, key: str, amount: int) -> int:
        return self._ask(lambda store: store.add(key, amount))

    def _ask(self, call: Callable[[Store], T]) -> T:
        return within(_ANSWER_S, lambda: call(self._store))


def _in_torchruns_words(message: str) -> str:
    if "torchrun" in message or not any(key in message for key in ("launch.nproc_per_node", "launch.nnodes")):
        return message
    return f"{message} Under torchrun, its --nproc-per-node and --nnodes set these keys."
