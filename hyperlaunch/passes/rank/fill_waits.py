"""Put a block's independent matmuls between its launches and their waits. `overlap` does this first.

    shared expert; launch(tokens); wait; experts          launch(tokens); shared expert; wait; experts

Along `tp` they are those of the weights' gradients. They are shared out over the block's waits, by the time
that each collective needs.
"""

from torch.fx import Graph, Node

from hyperlaunch.graph.analysis.cost import collective_seconds, compute_seconds
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.analysis.timeline import wait_of
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.step import CompileSpec, label, stretches, value

_FIXED = (Effect.BARRIER, Effect.RANDOM, Effect.MESSAGE)


def fill_waits(graph: Graph, target: CompileSpec, axis: str) -> None:
    """For the collectives of activations along `axis`."""
    for run in stretches(graph) if target.mesh.size([axis]) > 1 else ():
        launches = [
            node for node in run if node.target is ops.launch and ops.launched(node)[0].axes == (axis,)
        ]
        launches = [node for node in launches if not label(node).of_state]
        members = set(run) if launches else ()
        if not (launches := [node for node in launches if wait_of(node) in members]):
            continue
        first, last = run.index(launches[0]), run.index(wait_of(launches[-1]))
        fixed = [index for index, node in enumerate(run) if effect(node) in _FIXED]
        if any(first < index < last for index in fixed):
            continue
        start = max((index + 1 for index in fixed if index < first), default=0)
        part = run[start : min((index for index in fixed if index > last), default=len(run))]
        end = part[-1].next
        for node in _Order(part, launches, target).nodes():
            end.prepend(node)


class _Order:
    def __init__(self, part: list[Node], launches: list[Node], target: CompileSpec) -> None:
        self._part, self._launches, self._target = part, launches, target
        self._place = {node: index for index, node in enumerate(part)}
        self._done: dict[Node, None] = {}
        self._waits = {wait_of(launch) for launch in launches}
        self._leading = set(self._needed_by(list(self._waits)))

    def nodes(self) -> list[Node]:
        free = [node for node in self._part if node not in self._leading and is_compute_bound(node)]
        fillers = [node for node in free if not self._waits <= set(self._needed_by([node]))]
        spare_s = {node: compute_seconds(node, self._target) for node in fillers}
        wanted_s = {launch: self._seconds(launch) for launch in self._launches}
        share = min(sum(spare_s.values()) / sum(wanted_s.values()), 1.0)
        held = set(fillers)
        for node in self._part:
            if self._waits and (node in held or not held.isdisjoint(node.all_input_nodes)):
                held.add(node)
                continue
            if node in self._waits:
                self._start_all_that_can()
                now_s = sum(wanted_s.pop(launch) for launch in list(wanted_s) if launch in self._done)
                self._fill(spare_s, share * now_s, share * sum(wanted_s.values()))
                self._waits.remove(node)
            self._emit(node)
        for node in self._part:
            self._emit(node)
        return list(self._done)

    def _fill(self, spare_s: dict[Node, float], now_s: float, later_s: float) -> None:
        """Take the matmuls that can run, while each hides more now than the later waits then miss."""
        for node, seconds in list(spare_s.items()):
            if not self._waits.isdisjoint(self._needed_by([node])):
                continue
            missed_s = min(later_s - (sum(spare_s.values()) - seconds), seconds)
            if min(now_s, seconds) <= max(missed_s, 0):
                return
            self._emit(node)
            now_s -= spare_s.pop(node)

    def _start_all_that_can(self) -> None:
        for launch in self._launches:
            needed = self._needed_by([launch])
            if needed and not any(x.target is ops.wait or is_compute_bound(x) for x in needed):
                self._emit(launch)

    def _seconds(self, launch: Node) -> float:
        collective, inputs = ops.launched(launch)
        return collective_seconds(collective, [value(x) for x in inputs], self._target)

    def _needed_by(self, nodes: list[Node]) -> list[Node]:
        return trace_back(nodes, lambda node: node in self._place and node not in self._done)[0]

    def _emit(self, node: Node) -> None:
        if any(x in self._place and x not in self._done for x in node.all_input_nodes):
            self._done |= dict.fromkeys(sorted(self._needed_by([node]), key=self._place.__getitem__))
        self._done[node] = None
