"""A graph as fixed compute, with communication that may float between the steps of it.

Slot i lies just before anchor i. Nothing floats across a barrier, so nothing that floats can see a
mutation happen at another time than it did.
"""

import operator
from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from hyperlaunch.compat import CAST
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.step import When, label, reorder


class Timeline:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.anchors: list[Node] = []
        self.floating: list[Node] = []
        self.slot: dict[Node, int] = {}
        self.earliest: dict[Node, int] = {}  # of each floating node
        self.latest: dict[Node, int] = {}
        self.depth: dict[Node, int] = {}  # how many launches lie on the floating path to it
        fence, others = 0, []  # the nodes that float, and the barriers
        for node in graph.nodes:
            kind = effect(node)
            if kind is Effect.INPUT:
                continue
            self.slot[node] = len(self.anchors)
            if self._floats(node, kind):
                sources = [source for source in node.all_input_nodes if source.op != "placeholder"]
                self.floating.append(node)
                self.earliest[node] = max([fence, *(self.earliest.get(x, self.slot[x] + 1) for x in sources)])
                self.depth[node] = max([0, *(self.depth.get(x, 0) for x in sources)]) + (
                    kind is Effect.LAUNCH
                )
                others.append(node)
            else:
                self.anchors.append(node)
                if kind is Effect.BARRIER:
                    fence = len(self.anchors)
                    others.append(node)
        for node in reversed(others):
            if node in self.earliest:
                self.latest[node] = min([fence, *(self.latest.get(x, self.slot[x]) for x in node.users)])
            else:
                fence = self.slot[node]

    def _floats(self, node: Node, kind: Effect) -> bool:
        """Communication, and what only passes its results on to the trainer."""
        if kind is Effect.LAUNCH or kind is Effect.WAIT:
            return True
        sources = node.all_input_nodes
        if self.earliest.keys().isdisjoint(sources):
            return False
        follows = all(source in self.earliest or source.op == "placeholder" for source in sources)
        if node.target is operator.getitem:
            return first_input(node).target is ops.wait
        return follows and (
            node.target in (ops.accumulate, ops.set_gradient)
            or label(node).when is When.LAST
            or _passes_on(node)
        )

    @property
    def launches(self) -> list[Node]:
        return [node for node in self.floating if node.target is ops.launch]

    def apply(self, slots: Mapping[Node, int]) -> dict[Node, int]:
        """Move floating nodes to these slots. What they read comes along, and what reads them follows.

        Gives the slot that each then has.
        """
        at: dict[Node, int] = {}
        for node in self.floating:
            sources = [at[source] for source in node.all_input_nodes if source in at]
            is_follower = node.target not in (ops.launch, ops.wait)
            wanted = slots.get(node, self.earliest[node] if is_follower else self.slot[node])
            at[node] = min(max([wanted, self.earliest[node], *sources]), self.latest[node])
        by_slot: list[list[Node]] = [[] for _ in self.anchors]
        # Within a slot, start what can be started before waiting for anything.
        for node in sorted(
            self.floating, key=lambda node: node.target is not ops.launch or self.depth[node] > 1
        ):
            by_slot[at[node]].append(node)
        order: dict[Node, None] = {}

        def emit(node: Node) -> None:
            for source in node.all_input_nodes:
                if source in at and source not in order:
                    emit(source)
            order[node] = None

        for anchor, floating in zip(self.anchors, by_slot, strict=True):
            for node in (*floating, anchor):
                emit(node)
        reorder(self.graph, list(order)[:-1])
        return at


def _passes_on(node: Node) -> bool:
    """A cast or a section of a reduced gradient."""
    if node.target not in (CAST, torch.ops.aten.slice.Tensor) or not label(node).of_state:
        return False
    return all(user.target in (ops.accumulate, ops.set_gradient) or _passes_on(user) for user in node.users)


def wait_of(launch: Node) -> Node:
    (wait,) = launch.users
    return wait
