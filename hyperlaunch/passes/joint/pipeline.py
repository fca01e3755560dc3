"""Cut the step into a graph for each piece, joined by messages, with a pause before each later phase.

    piece 0:  forward; send; pause; receive; backward
    piece 1:  receive; forward; pause; backward; send

Under zero_bubble the matmuls that only make weight gradients follow the last send, after another pause.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from operator import getitem

from torch.fx import Graph, Node

from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.collectives import Message
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, is_heavy, remove_dead
from hyperlaunch.graph.ir.step import Label, StepGraph, label, relabel, reorder, value
from hyperlaunch.passes.base import GraphPass


class Pipeline(GraphPass):
    name = "pipeline"
    requires = ("place_stages", "recompute")

    def run(self, step: StepGraph) -> str:
        pp, whole = step.target.config.pp, step.graph
        order = {node: index for index, node in enumerate(whole.nodes)}
        owned: dict[tuple[int, str], list[Node]] = defaultdict(list)
        crossings: dict[tuple[int, str], list[Node]] = defaultdict(list)
        for node in whole.nodes:
            if node.op == "call_function":
                (crossings if node.target is ops.handoff else owned)[
                    label(node).piece, label(node).phase
                ].append(node)
        step.graphs = [_Piece(step, piece, order).build(owned, crossings) for piece in range(pp.num_pieces)]
        if pp.schedule == "zero_bubble" and step.target.training:
            for graph in step.graphs:
                _defer_weight_gradients(graph)
        return f"{pp.num_pieces} pieces on {pp.stages} stages, {pp.schedule}"


class _Piece:
    def __init__(self, step: StepGraph, piece: int, order: dict[Node, int]) -> None:
        self.step, self.piece, self.order = step, piece, order
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}

    def build(
        self, owned: dict[tuple[int, str], list[Node]], crossings: dict[tuple[int, str], list[Node]]
    ) -> Graph:
        piece = self.piece
        for phase in ("forward", "backward") if self.step.target.training else ("forward",):
            # The handoffs into piece i, and their gradients out of it, are labelled i.
            ahead = 1 if phase == "forward" else -1
            arriving, leaving = (crossings[piece + i, phase] for i in (0, 1)[::ahead])
            nodes = owned[piece, phase]
            at = label(nodes[0]) if nodes else Label(piece=piece, phase=phase)
            at = replace(at, when="every")
            if phase == "backward":
                self._add(ops.pause, (phase,), None, at)
            if arriving:
                message = self._message(phase, piece - ahead, piece)
                received = self._add(ops.receive, (message,), tuple(map(value, arriving)), at)
                for index, node in enumerate(arriving):
                    self.copies[node] = self._add(getitem, (received, index), value(node), at)
            self._copy([*nodes, *map(first_input, leaving)], at)
            if leaving:
                sent = [self.copies[first_input(node)] for node in leaving]
                at = replace(label(nodes[-1]), when="every") if nodes else at
                self._add(ops.send, (self._message(phase, piece, piece + ahead), sent), None, at)
        self.graph.output(()).meta.update(val=None, label=at)
        remove_dead(self.graph)
        return self.graph

    def _message(self, direction: str, source: int, destination: int) -> Message:
        num_stages = self.step.target.mesh.pp
        return Message(direction, source % num_stages, destination % num_stages)

    def _add(self, target: object, args: tuple[object, ...], result: object, at: Label) -> Node:
        node = self.graph.call_function(target, args)  # type: ignore[arg-type]
        node.meta.update(val=result, label=at)
        return node

    def _copy(self, nodes: list[Node], at: Label) -> None:
        """With them come the earlier pieces' nodes that they read: those depend on no parameter."""
        for node in sorted(trace_back(nodes, lambda n: n not in self.copies)[0], key=self.order.__getitem__):
            with self.graph.inserting_before(None) if node.op == "placeholder" else nullcontext():
                self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
            if node.op != "placeholder" and label(node).piece != self.piece:
                relabel(self.copies[node], piece=self.piece, phase=at.phase)


def _defer_weight_gradients(graph: Graph) -> None:
    backward = [
        node for node in graph.nodes if node.op == "call_function" and label(node).phase == "backward"
    ]
    urgent: set[Node] = set()  # leads to a message or to a matmul; the loss's chunks must not pile up either
    for node in reversed(backward):
        is_needed_now = effect(node) is Effect.MESSAGE or node.target in (ops.add_product, ops.add_loss)
        if is_needed_now or any(user in urgent or is_heavy(user) for user in node.users):
            urgent.add(node)
    deferred: dict[Node, None] = {}
    for node in backward:
        # Small gradients wait too, so that they share the matrices' buckets.
        is_small = effect(node) in (Effect.ACCUMULATE, Effect.COLLECTIVE) and value(node).dim() < 2
        if node not in urgent and (
            is_heavy(node) or is_small or any(x in deferred for x in node.all_input_nodes)
        ):
            deferred[node] = None
    at = replace(label(next(iter(deferred), backward[0])), when="every", phase="weights")
    with graph.inserting_before(graph.output_node()):
        graph.call_function(ops.pause, ("weights",)).meta.update(val=None, label=at)
    reorder(graph, list(deferred))
    for node in deferred:
        relabel(node, phase="weights")
