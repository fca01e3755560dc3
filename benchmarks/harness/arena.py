"""Keep several contenders ready, each in ranks of its own, and let them take turns."""

import ctypes
import multiprocessing
import os
import re
import socket
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks.harness.contenders import Contender
from hyperlaunch.distributed.device import synchronize
from hyperlaunch.distributed.world import World
from hyperlaunch.graph.ir.garbage_collection import freeze_survivors
from tests.launch.namespaces import INTERFACE, Host

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NUM_RANKS = torch.cuda.device_count() if DEVICE == "cuda" else 2


@dataclass
class Team:
    """One contender's ranks, and what they have measured."""

    contender: Contender
    pipes: list[Connection]
    processes: list[Any]
    ready_s: float = 0.0  # from the start of the processes to the end of the first step
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def train(self, num_steps: int) -> list[float]:
        for pipe in self.pipes:
            pipe.send(num_steps)
        seconds, losses, peaks = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        self.losses += map(statistics.mean, zip(*losses, strict=True))
        self.peak_bytes = max(peaks)
        return max(seconds, key=sum)  # a job is as fast as its slowest rank, whether or not they meet

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def timing(self) -> str:
        """The median in ms, and the quartiles."""
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return f"{1e3 * self.median:,.0f} ({1e3 * low:,.0f} to {1e3 * high:,.0f})"


@contextmanager
def ready(
    contenders: Sequence[Contender], hosts: Sequence[Host] = (), fresh: bool = False
) -> Iterator[list[Team]]:
    """Start the teams in turn, up to their first step. `fresh` ranks import everything themselves."""
    context = multiprocessing.get_context("spawn" if fresh or DEVICE == "cuda" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", Contender.__module__])
    teams: list[Team] = []
    try:
        for contender in contenders:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            started, team = time.perf_counter(), Team(contender, [], [])
            teams.append(team)
            for rank in range(NUM_RANKS):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_rank, args=(contender, rank, port, hosts, dict(os.environ), theirs)
                )
                process.start()
                theirs.close()
                team.pipes.append(ours)
                team.processes.append(process)
            team.train(1)
            team.ready_s = time.perf_counter() - started
            print(f"{contender.name}: ready in {team.ready_s:.0f} s", file=sys.stderr)
        yield teams
    finally:
        for process in (process for team in teams for process in team.processes):
            process.kill()
            process.join()


def race(teams: Sequence[Team], rounds: int, steps: int) -> None:
    """Each round gives every team `steps` steps, so that a slow spell of the machine hits all alike."""
    for team in teams:
        team.seconds = []
        if len(team.losses) < 2:
            team.train(steps)  # buffers and caches settle
    for _ in range(rounds):
        for team in teams:
            team.seconds += team.train(steps)


def _rank(
    contender: Contender,
    rank: int,
    port: int,
    hosts: Sequence[Host],
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    os.environ.update(environment, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(1 if hosts else NUM_RANKS))
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE if hosts else "lo"
    if hosts and ctypes.CDLL(None).setns(os.open(f"/run/netns/{hosts[rank].namespace}", os.O_RDONLY), 0):
        raise OSError(f"cannot enter {hosts[rank].namespace}")
    torch.set_num_threads(max((psutil.cpu_count(logical=False) or 1) // NUM_RANKS, 1))
    address = hosts[0].address if hosts else "127.0.0.1"
    listening = {"master_listen_fd": socket.create_server((address, port)).detach()} if rank == 0 else {}
    store = dist.TCPStore(address, port, NUM_RANKS, rank == 0, **listening)
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", store=store, rank=rank, world_size=NUM_RANKS
    )
    world = World.join(DEVICE, 1800)  # which gives every contender the same allocator settings
    train, index = contender.build(world), 0
    while True:
        seconds, losses = [], []
        for _ in range(pipe.recv()):
            started, index = time.perf_counter(), index + 1
            losses.append(train(index))
            synchronize(world.device)
            seconds.append(time.perf_counter() - started)
        if index == 1:
            freeze_survivors()  # as hyperlaunch's trainer does
        pipe.send((seconds, [loss.item() for loss in losses], _peak_bytes()))


def _peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
