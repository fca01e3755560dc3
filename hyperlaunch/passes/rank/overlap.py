"""Launch collectives early and wait for them late, by as much compute as their link time needs.

    block 0; launch; wait; block 1          launch; block 0; wait; block 1

A collective that leaves its block moves by whole blocks, so blocks stay one region each. What is held
early or late stays within `overlap.prefetch_mb`.

Bucketing and reordering in the graph follow SimpleFSDP (Zhang et al., 2024, arXiv:2411.00284).
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import getitem

from torch.fx import Graph, Node

from hyperlaunch.config.collectives import ToHost
from hyperlaunch.graph.analysis.cost import collective_seconds, compute_seconds
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.analysis.timeline import Timeline, wait_of
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph, label, value
from hyperlaunch.passes.base import GraphPass
from hyperlaunch.passes.rank.fill_waits import fill_waits

# Links are shared between gathers and reductions, and seldom reach their peak rate.
_MARGIN = 2.0


class Overlap(GraphPass):
    name = "overlap"
    requires = ("launch_and_wait",)

    def run(self, step: StepGraph) -> str:
        for graph in step.graphs:
            fill_waits(graph, step.target, "ep")
            fill_waits(graph, step.target, "tp")
        graphs = [graph for graph in step.graphs if graph.find_nodes(op="call_function", target=ops.launch)]
        counts = [_Scheduler(graph, step.target).run() for graph in graphs]
        moved, total = map(sum, zip((0, 0), *counts, strict=True))
        return f"{moved} of {total} collectives overlap compute"


def _seconds_of_each(nodes: list[Node], target: CompileSpec) -> Iterator[float]:
    """A copy of a node has the very same values, and is not costed again."""
    known: dict[tuple[int, ...], float] = {}
    for node in nodes:
        key = id(node.target), id(value(node)), *[id(value(source)) for source in node.all_input_nodes]
        if key not in known:
            known[key] = compute_seconds(node, target)
        yield known[key]


class _Scheduler:
    def __init__(self, graph: Graph, target: CompileSpec) -> None:
        self.target = target
        self.timeline = timeline = Timeline(graph)
        anchors = timeline.anchors
        self.clock = [0.0, *itertools.accumulate(_seconds_of_each(anchors, target))]
        self.num_compute_bound = [0, *itertools.accumulate(is_compute_bound(node) for node in anchors)]
        is_barrier = [effect(node) is Effect.BARRIER for node in anchors]
        self.boundaries = [
            slot
            for slot, node in enumerate(anchors)
            if slot == 0
            or is_barrier[slot]
            or is_barrier[slot - 1]
            or label(node).unit != label(anchors[slot - 1]).unit
        ]
        self.held = [0] * len(self.boundaries)  # extra bytes from each boundary to the next
        self.slots: dict[Node, int] = {}

    def run(self) -> tuple[int, int]:
        timeline = self.timeline
        is_needed = {
            x: effect(timeline.anchors[timeline.latest[x]]) is not Effect.BARRIER
            and not isinstance(x.args[0], ToHost)
            for x in timeline.launches
        }
        link_free = float("inf")
        for launch in reversed(timeline.launches):
            if is_needed[launch]:
                link_free = self._prefetch(launch, link_free)
        link_free = 0.0
        for launch in timeline.launches:
            if not is_needed[launch]:
                link_free = self._postpone(launch, link_free)
        at = timeline.apply(self.slots)
        return sum(at[x] < at[wait_of(x)] for x in is_needed), len(is_needed)

    def _prefetch(self, launch: Node, link_free: float) -> float:
        """For a result that compute reads. Gives the time by which earlier ones should be through."""
        timeline = self.timeline
        slot, earliest, latest = timeline.slot[launch], timeline.earliest[launch], timeline.latest[launch]
        here = bisect_right(self.boundaries, slot) - 1
        if self.boundaries[here] < earliest:
            # Made and used within a block: only a matmul in between is worth cutting a region for.
            if self.num_compute_bound[latest] > self.num_compute_bound[slot] and self._hold(
                launch, here, keep=False
            ):
                self.slots[wait_of(launch)] = latest
            return link_free
        begin = min(self.clock[slot], link_free) - self._seconds(launch)
        to = here
        while to and self.boundaries[to - 1] >= earliest and self.clock[self.boundaries[to]] > begin:
            if not self._hold(launch, to - 1):
                break
            to -= 1
        if to < here or self._hold(launch, here, keep=False):
            self.slots[launch] = self.boundaries[to]
            for source in launch.all_input_nodes:  # A gather may read a shard that comes from the host.
                if (
                    label(source).of_state
                    and source.target is getitem
                    and first_input(source).target is ops.wait
                ):
                    self.slots[first_input(source)] = self.boundaries[to]
        return max(begin, self.clock[self.boundaries[to]])

    def _postpone(self, launch: Node, link_free: float) -> float:
        """For a result that only the trainer reads. Gives the time at which it should be through."""
        timeline = self.timeline
        # It may have to follow another collective, whose wait has just moved.
        upstream = trace_back(launch.all_input_nodes, timeline.earliest.__contains__)[0]
        slot = max([timeline.slot[launch], *(self.slots.get(x, 0) for x in upstream)])
        end = max(self.clock[slot], link_free) + self._seconds(launch)
        to = bisect_left(self.boundaries, slot)
        while self.boundaries[to] < timeline.latest[launch] and self.clock[self.boundaries[to]] < end:
            if not self._hold(launch, to):
                break
            to += 1
        if self.target.config.overlap.prefetch_mb:
            self.slots[wait_of(launch)] = self.boundaries[to]
        return min(end, self.clock[self.boundaries[to]])

    def _seconds(self, launch: Node) -> float:
        collective, inputs = ops.launched(launch)
        return _MARGIN * collective_seconds(collective, [value(x) for x in inputs], self.target)

    def _hold(self, launch: Node, boundary: int, keep: bool = True) -> bool:
        """Whether the budget has room for this collective from this boundary to the next."""
        collective, inputs = ops.launched(launch)
        size = collective.num_bytes(self.target.mesh, [value(x) for x in inputs])
        has_room = self.held[boundary] + size <= self.target.config.overlap.prefetch_mb * 2**20
        self.held[boundary] += size * (has_room and keep)
        return has_room
