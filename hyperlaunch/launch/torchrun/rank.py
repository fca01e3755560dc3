"""One of torchrun's processes, as one rank.

    the first rank of each node                        the node's other ranks
    reads the recipe, and checks it                    import
    locks the folder (rank 0), or waits for that
    prepares the model's files and the data
    hands the settled job to its node                  take it from there
    trains                                             train

So the first rank does what a launcher does before its ranks start. What a launcher does later is left to the
`watcher`, and restarts to torchrun.
"""

import faulthandler
import json
import os
import pkgutil
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch.distributed import PrefixStore

from hyperlaunch.config.stored import to_ranks
from hyperlaunch.errors import InputError
from hyperlaunch.launch import network
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.ranks.imports import INDUCTOR_CACHE, import_shared
from hyperlaunch.launch.ranks.process import open_log
from hyperlaunch.launch.ranks.processes import NodeLaunch, Preflight
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.launch.ranks.work import join_world, run_entry, stop_on, take_assignment
from hyperlaunch.launch.run_dir import join_folder, remove_scratch, scratch_folder, take_folder
from hyperlaunch.launch.torchrun.attempt import Attempt
from hyperlaunch.launch.torchrun.place import Place
from hyperlaunch.launch.torchrun.watcher import Watcher


@cache
def this_rank() -> "TorchrunRank":
    return TorchrunRank(Place.from_environment())


class TorchrunRank:
    def __init__(self, place: Place) -> None:
        self._place, self._supervisor = place, Supervisor()
        self._first_environment = dict(os.environ)
        self._attempt = Attempt(place)
        self._watcher = Watcher(place, self._attempt.store, self._supervisor)

    def run(self, command: Callable[[], int], likely_entry: str) -> int:
        """`command` comes to `lead` by way of `launch`. Only the first rank of a node calls it."""
        place, watcher = self._place, self._watcher
        stop_on(self._supervisor, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
        faulthandler.enable()
        watcher.is_preparing = place.local_rank == 0
        watcher.start()
        try:
            place.check_regular()
            return command() if place.local_rank == 0 else self._follow(likely_entry)
        except BaseException as error:
            if watcher.logs:
                with suppress(OSError):
                    traceback.print_exc()
            watcher.fail(error)

    def lead(self, node: NodeLaunch, preflight: Preflight | None, own_folder: bool) -> int:
        watcher = self._watcher
        watcher.timeout_s = node.config.timeout_s
        self._open_folder(node, own_folder)
        if preflight:
            node.job = preflight(node.job, self._place.size) or node.job
        if INDUCTOR_CACHE not in self._first_environment:  # torch's default, as in `import_shared`
            os.environ.pop(INDUCTOR_CACHE, None)
        watcher.is_preparing = False
        environment = {
            name: value for name, value in os.environ.items() if self._first_environment.get(name) != value
        }
        assignment = {
            "entry": node.entry,
            "device": node.device,
            "environment": environment | network.socket_settings(self._own_address()),
            "logs": str(node.logs),
            "saves": own_folder,
            "timeout_s": node.config.timeout_s,
            **to_ranks(node.job),
        }
        # It may hold secrets, so it stays in this machine's memory, where only this user can open it.
        with open(os.memfd_create("assignment"), "w") as file:
            json.dump(assignment, file)
            file.flush()
            self._attempt.store.set(f"assignment/{self._place.node}", f"{os.getpid()} {file.fileno()}")
            return self._work(assignment)

    def _follow(self, likely_entry: str) -> int:
        with self._supervisor.busy("starting"):
            import_shared(likely_entry)
        pid, descriptor = map(int, self._attempt.wait_for(f"assignment/{self._place.node}").split())
        return self._work(json.loads(Path(f"/proc/{pid}/fd/{descriptor}").read_text()))

    def _work(self, assignment: dict[str, Any]) -> int:
        rank, supervisor, watcher = self._place.rank, self._supervisor, self._watcher
        watcher.timeout_s, watcher.saves = assignment["timeout_s"], assignment["saves"]
        log, console_fd = Path(assignment["logs"], f"rank{rank}.log"), os.dup(1)
        open_log(log, rank, os.getpid()).close()
        assignment = assignment | {"log": str(log)}
        take_assignment(assignment)
        watcher.logs = log.parent
        with supervisor.busy("starting"):
            import_shared(assignment["entry"])
            entry = pkgutil.resolve_name(assignment["entry"])
        self._attempt.barrier("ready")  # Another node may prepare for long, and gloo would wait in deafness.
        with supervisor.busy("starting"):
            job, world = join_world(
                assignment, supervisor, console_fd, PrefixStore("ranks", self._attempt.store)
            )
        status = run_entry(entry, job, world, supervisor)
        watcher.finish(status)  # Before the return frees the process groups, which may take long.
        return status

    def _open_folder(self, node: NodeLaunch, own_folder: bool) -> None:
        watcher, own = self._watcher, {"The command": node.entry, "launch.device": node.device}
        if not own_folder:
            watcher.held.enter_context(scratch_folder(node))
        watcher.held.callback(lambda: remove_scratch(node, watcher.result.message))
        if self._place.node == 0:
            if own_folder:
                self._keep_generated_folder(node)
                watcher.held.enter_context(take_folder(node))
            self._attempt.store.set("first_node", json.dumps(own | {"run_dir": node.job.recipe.run.dir}))
            return
        watcher.is_preparing = False
        first = json.loads(self._attempt.wait_for("first_node"))
        watcher.is_preparing = True
        for name, ours in own.items():
            if first[name] != ours:
                raise InputError(
                    f"The nodes differ. {name} is {first[name]} on node 0 and {ours} on "
                    f"{socket.gethostname()}. Give every node the same command."
                )
        if node.job.recipe.dir_is_generated:
            node.job = node.job.in_folder(first["run_dir"]).with_sections(dir_is_generated=False)
        if own_folder:
            watcher.held.enter_context(join_folder(node))

    def _keep_generated_folder(self, node: NodeLaunch) -> None:
        """A restart runs the same command again, which has then made up another name."""
        if not node.job.recipe.dir_is_generated:
            return
        drawn = node.job.recipe.run.dir
        kept = self._attempt.lasting.compare_set("run_dir", "", drawn).decode()
        if kept != drawn:
            node.job = node.job.in_folder(kept).with_sections(dir_is_generated=False)
        elif self._place.num_restarts:
            say(
                "torchrun has restarted, and its store knows no folder of an earlier start, so the run "
                "begins in a new one. With a run.dir it always resumes."
            )

    def _own_address(self) -> str:
        """That of the route to the first node, which may know itself only as loopback, and asks another."""
        if self._place.num_nodes == 1:
            return network.LOOPBACK
        own = network.address_towards(network.resolve(os.environ["MASTER_ADDR"]))
        self._attempt.store.set(f"address/{self._place.node}", own)
        if not network.is_loopback(own):
            return own
        others = (self._attempt.wait_for(f"address/{node}") for node in range(self._place.num_nodes))
        return network.address_towards(next((x for x in others if not network.is_loopback(x)), own))
