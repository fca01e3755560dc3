"""torchrun's elastic agent, for one round. It meets the other nodes and numbers the ranks.

Its processes and its restarts are ours: torchrun's own orphan their ranks on SIGKILL, give them 30 s to
save, blame the first rank to exit, and restart on a store that holds stale keys.
"""

import signal
import sys
from dataclasses import replace
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from hyperlaunch.launch.network import LOOPBACK, socket_settings
from hyperlaunch.launch.nodes import Nodes
from hyperlaunch.launch.notices import say
from hyperlaunch.launch.ranks.processes import RankProcesses
from hyperlaunch.launch.ranks.round_result import RoundResult, signal_name, stopped_by
from hyperlaunch.launch.signals import StopSignals


class Agent(SimpleElasticAgent):
    result: RoundResult

    def __init__(self, ranks: RankProcesses, nodes: Nodes, signals: StopSignals, num_restarts: int) -> None:
        spec = WorkerSpec(
            role="rank",
            local_world_size=ranks.node.num_local_ranks,
            rdzv_handler=nodes.next_rendezvous(),
            entrypoint=sys.executable,
            max_restarts=0,
            monitor_interval=0.001,
        )
        super().__init__(spec)
        self.ranks, self.nodes, self.signals, self.num_restarts = ranks, nodes, signals, num_restarts

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        rendezvous = super()._rendezvous
        self.nodes.meet(lambda: rendezvous(worker_group))

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        ranks, index = self.ranks, worker_group.group_rank or 0
        setup = self.nodes.start_round(index, worker_group.group_world_size or 1)
        if index >= setup.num_working:
            ranks.close()
            return {}
        environment = {
            "WORLD_SIZE": setup.num_working * ranks.node.num_local_ranks,
            "GROUP_RANK": index,
            "GROUP_WORLD_SIZE": setup.num_working,
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": setup.store_port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": self.num_restarts,
            "TORCHELASTIC_RUN_ID": worker_group.spec.rdzv_handler.get_run_id(),
            **socket_settings(setup.own_address),
        }
        first_rank = worker_group.workers[0].global_rank
        ranks.assign(first_rank, {name: str(value) for name, value in environment.items()})
        return {local_rank: process.pid for local_rank, process in enumerate(ranks.processes)}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        with self.signals.deferred():
            self.result = self.nodes.agree(self._limit_restarts(self._wait_for_result()))
            if self.result.failed:
                self.ranks.log_stacks()
            self.ranks.close()
        if self.result.status:
            return RunResult(WorkerState.FAILED)
        return_values = {worker.global_rank: None for worker in worker_group.workers}
        return RunResult(WorkerState.SUCCEEDED, return_values=return_values)

    def _wait_for_result(self) -> RoundResult:
        signals, told = self.signals, False
        while True:
            if signals.received and not told:
                told = True
                self.ranks.ask_to_stop(signals.received)
                hurry = " Press Ctrl-C again to stop at once." * (signals.received == signal.SIGINT)
                say(f"{signal_name(signals.received)}: stopping at the next step boundary.{hurry}")
            if signals.received and signals.insisted:
                return replace(stopped_by(signals.received), message="Stopped at once, without saving.")
            if result := self.nodes.watch(self.ranks, signals.received):
                return result

    def _limit_restarts(self, result: RoundResult) -> RoundResult:
        limit = self.ranks.node.config.max_restarts
        return replace(result, again=False) if result.failed and self.num_restarts >= limit else result

    def _exit_barrier(self) -> None:
        """`Nodes.agree` is the barrier, after a failure too."""

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        self.ranks.close()

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self.ranks.close()
