"""Decide from the nodes' statuses whether a round is over."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hyperlaunch.launch.ranks.processes import Clock
from hyperlaunch.launch.ranks.round_result import SETTLE_S, RankState, RoundResult, judge, lost_node


@dataclass(frozen=True)
class NodeStatus:
    name: str
    has_endpoint: bool
    stop_signal: int | None
    written_at: float
    """By the node's own clock. Other nodes only look at whether it changes."""
    ranks: list[RankState]
    """Empty before they run, and on a node that stands by."""


class NodeMonitor:
    """The newest status of each node that this one watches, and how long ago it changed."""

    def __init__(
        self,
        statuses: Mapping[int, NodeStatus],
        num_working: int,
        fewest_nodes: int,
        rank_timeout_s: float,
        node_timeout_s: float,
    ) -> None:
        self._statuses = dict(statuses)
        self._num_working, self._fewest_nodes = num_working, fewest_nodes
        self._rank_timeout_s, self._node_timeout_s = rank_timeout_s, node_timeout_s
        self._ages_s = dict.fromkeys(statuses, 0.0)
        self._clock = Clock()

    def update(self, statuses: Mapping[int, NodeStatus]) -> None:
        elapsed_s = self._clock.lap()
        for index, status in statuses.items():
            is_new = status.written_at != self._statuses[index].written_at
            self._ages_s[index] = 0.0 if is_new else self._ages_s[index] + elapsed_s
            self._statuses[index] = status

    def find_lost_node(self, a_rank_is_cut_off: bool = False) -> RoundResult | None:
        """Once a rank has lost a connection, a short silence is proof enough."""
        age_s, name = self._quietest()
        limit_s = SETTLE_S if a_rank_is_cut_off else self._node_timeout_s
        return lost_node(name) if age_s > limit_s else None

    def reason_to_stop(self, node_is_joining: bool) -> int | None:
        """The signal to give this node's ranks, on behalf of another node or of one that wants to join."""
        signals = (status.stop_signal for status in self._statuses.values() if status.stop_signal)
        return next(signals, signal.SIGUSR1 if node_is_joining else None)

    def judge(self, own: NodeStatus, node_is_joining: bool) -> RoundResult | None:
        """For node 0, which watches all the others."""
        nodes = [own, *self._statuses.values()]
        if any(not node.ranks for node in nodes[: self._num_working]):
            return self.find_lost_node()
        ranks = [state for node in nodes for state in node.ranks]
        result = judge(ranks, self._rank_timeout_s, self._quietest())
        if result is None:
            return self.find_lost_node()
        return self._after_stop(result, nodes, node_is_joining) if result.stopped else result

    def _after_stop(self, result: RoundResult, nodes: list[NodeStatus], node_is_joining: bool) -> RoundResult:
        """The ranks have saved. Another round follows if the run can go on with the nodes that remain."""
        leaving = [node for node in nodes if node.stop_signal]
        if not leaving:
            return replace(result, message="A node is joining.", again=True) if node_is_joining else result
        if len(nodes) - len(leaving) < self._fewest_nodes or any(node.has_endpoint for node in leaving):
            return result
        names = ", ".join(node.name for node in leaving)
        return replace(result, message=f"Going on without {names}.", again=True)

    def _quietest(self) -> tuple[float, str]:
        """The age of the oldest status of a working node, and that node's name."""
        working = (index for index in self._statuses if index < self._num_working)
        ages = ((self._ages_s[index], self._statuses[index].name) for index in working)
        return max(ages, default=(0.0, ""))
