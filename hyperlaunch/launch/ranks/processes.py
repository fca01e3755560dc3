"""The ranks of this node."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from shutil import get_terminal_size

from hyperlaunch.config.job import Job
from hyperlaunch.config.schema.launch import LaunchConfig
from hyperlaunch.config.stored import to_ranks
from hyperlaunch.launch.machine import count_cores
from hyperlaunch.launch.ranks.forking import adopt_orphans
from hyperlaunch.launch.ranks.process import RankProcess
from hyperlaunch.launch.ranks.round_result import RankState

Preflight = Callable[[Job, int], Job | None]
"""It may return the job with what it has settled, such as a hub model's commit."""


@dataclass
class NodeLaunch:
    """What one launch starts on this node."""

    job: Job
    entry: str
    device: str
    num_local_ranks: int
    node_counts: Sequence[int]
    """The numbers of nodes, within `launch.nnodes`, on which the layout works."""
    scratch: Path | None = None
    """The folder for the logs of a job that has no run folder on a disk."""
    saves: bool = True
    lock: int | None = None
    """The descriptor that holds the run folder's lock. The ranks keep it open too."""

    @property
    def config(self) -> LaunchConfig:
        return self.job.recipe.launch

    @property
    def logs(self) -> Path:
        return self.scratch or Path(self.job.recipe.run.dir, "logs")


class Clock:
    """Time that passed under watch. A job that was suspended as a whole has not been silent."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def lap(self) -> float:
        before, self._last = self._last, time.monotonic()
        return min(self._last - before, 1.0)


class RankProcesses:
    def __init__(self, node: NodeLaunch) -> None:
        self.node = node
        self._clock = Clock()
        self.processes: list[RankProcess] = []
        self._asked_to_stop = False

    def start_together(self) -> None:
        """Begin the imports, in one process if it can fork the others. `start` must follow."""
        if self.node.num_local_ranks > 1 and adopt_orphans(True):
            self.processes = [RankProcess() for _ in range(self.node.num_local_ranks)]
            self._start(0, self.processes[1:])
        elif self.node.num_local_ranks <= count_cores():  # More would starve a quick refusal.
            self.start()

    def import_ahead(self, modules: Sequence[str]) -> None:
        for process in self.processes:
            process.channel.send({"imports": modules})

    def start(self) -> None:
        """Have processes ready for the next round."""
        self._asked_to_stop = False
        for local_rank, process in enumerate(self.processes):
            process.adopt(self.node.config.timeout_s)
            if not process.has_started:
                process.close()
                self.processes[local_rank] = RankProcess()
                self._start(local_rank)
        adopt_orphans(False)
        for local_rank in range(len(self.processes), self.node.num_local_ranks):
            self.processes.append(RankProcess())
            self._start(local_rank)

    def _start(self, local_rank: int, to_fork: Sequence[RankProcess] = ()) -> None:
        node, held = self.node, () if self.node.lock is None else (self.node.lock,)
        self.processes[local_rank].start(node.entry, _environment(node, local_rank), held, to_fork)

    def assign(self, first_rank: int, environment: Mapping[str, str]) -> None:
        node = self.node
        for rank, process in enumerate(self.processes, first_rank):
            own = {**environment, "RANK": str(rank)}
            assignment = {"environment": own, "device": node.device, **to_ranks(node.job)}
            process.assign(rank, node.logs / f"rank{rank}.log", node.saves, assignment)
        self._clock.lap()

    def watch(self) -> list[RankState]:
        """The ranks' states, as soon as one of them has news."""
        channels = [process.channel.fileno() for process in self.processes if process.channel.is_open]
        wait(channels, 0.05)  # Unlike `select`, it takes descriptors beyond 1,023.
        elapsed_s = self._clock.lap()
        return [process.poll(elapsed_s) for process in self.processes]

    def ask_to_stop(self, number: int = signal.SIGUSR1) -> None:
        if not self._asked_to_stop:
            self._asked_to_stop = True
            for process in self.processes:
                process.channel.send({"stop": int(number)})

    def log_stacks(self) -> None:
        if sum(process.log_stacks() for process in self.processes):
            time.sleep(0.1)

    def close(self) -> None:
        while self.processes:
            process = self.processes.pop(0)
            process.adopt(1.0)  # The first rank has ended by now, and may just have forked this one.
            process.close()
        adopt_orphans(False)


def _environment(node: NodeLaunch, local_rank: int) -> dict[str, str]:
    """What a rank must know before its imports. The user's own settings win over the defaults."""
    defaults: dict[str, object] = {
        "OMP_NUM_THREADS": max(1, count_cores() // node.num_local_ranks),
        "COLUMNS": get_terminal_size().columns,  # A rank's own streams are no terminal.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    place = {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": node.num_local_ranks,
    }
    if node.config.rdzv_endpoint is None:
        place |= {"RANK": local_rank, "WORLD_SIZE": node.num_local_ranks}
    return {name: str(value) for name, value in {**defaults, **os.environ, **place}.items()}
