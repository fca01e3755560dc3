"""Cut the step into a graph for each virtual stage. Messages join them, and a pause opens each later phase.

    first:  forward; send; pause; receive; backward
    last:   receive; forward; pause; backward; send

Under zero_bubble the matmuls that only make weight gradients follow the last send, after another pause.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from operator import getitem

from torch.fx import Graph, Node

from hyperlaunch.compat import QuickGraph
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, remove_dead
from hyperlaunch.graph.ir.messages import Message
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.step import Label, Phase, StepGraph, When, label, relabel, reorder, value
from hyperlaunch.passes.base import GraphPass

# The calls of each virtual stage and phase.
_Calls = dict[tuple[int, Phase], list[Node]]


class Pipeline(GraphPass):
    name = "pipeline"
    requires = ("place_stages", "recompute")

    def run(self, step: StepGraph) -> str:
        pp, whole = step.target.config.pp, step.graph
        order = {node: index for index, node in enumerate(whole.nodes)}
        owned: _Calls = defaultdict(list)
        handoffs: _Calls = defaultdict(list)
        for node in whole.nodes:
            if node.op == "call_function":
                calls = handoffs if node.target is ops.handoff else owned
                calls[label(node).virtual_stage, label(node).phase].append(node)
        builders = [_VirtualStage(step, index, order) for index in range(pp.num_virtual_stages)]
        step.graphs = [builder.build(owned, handoffs) for builder in builders]
        if pp.schedule == "zero_bubble" and step.target.training:
            for graph in step.graphs:
                _defer_weight_gradients(graph)
        return f"{pp.num_virtual_stages} virtual stages on {pp.stages} stages, {pp.schedule}"


class _VirtualStage:
    def __init__(self, step: StepGraph, index: int, order: dict[Node, int]) -> None:
        self.step, self.index, self.order = step, index, order
        self.graph: Graph = QuickGraph()
        self.copies: dict[Node, Node] = {}

    def build(self, owned: _Calls, handoffs: _Calls) -> Graph:
        index = self.index
        for phase in (Phase.FORWARD, Phase.BACKWARD) if self.step.target.training else (Phase.FORWARD,):
            # The handoffs into virtual stage i, and their gradients out of it, are labelled i.
            arriving, leaving, ahead = handoffs[index, phase], handoffs[index + 1, phase], 1
            if phase is Phase.BACKWARD:
                arriving, leaving, ahead = leaving, arriving, -1
            nodes = owned[index, phase]
            at = label(nodes[0]) if nodes else Label(virtual_stage=index, phase=phase)
            at = replace(at, when=When.EVERY)
            if phase is Phase.BACKWARD:
                self._add(ops.pause, (phase,), None, at)
            if arriving:
                message = self._message(phase, index - ahead, index)
                received = self._add(ops.receive, (message,), tuple(map(value, arriving)), at)
                for place, node in enumerate(arriving):
                    self.copies[node] = self._add(getitem, (received, place), value(node), at)
            self._copy([*nodes, *map(first_input, leaving)], at)
            if leaving:
                sent = [self.copies[first_input(node)] for node in leaving]
                at = replace(label(nodes[-1]), when=When.EVERY) if nodes else at
                self._add(ops.send, (self._message(phase, index, index + ahead), sent), None, at)
        self.graph.output(()).meta.update(val=None, label=at)
        remove_dead(self.graph)
        return self.graph

    def _message(self, direction: Phase, source: int, destination: int) -> Message:
        num_stages = self.step.target.mesh.pp
        return Message(direction, source % num_stages, destination % num_stages)

    def _add(self, target: object, args: tuple[object, ...], result: object, at: Label) -> Node:
        node = self.graph.call_function(target, args)  # type: ignore[arg-type]
        node.meta.update(val=result, label=at)
        return node

    def _copy(self, nodes: list[Node], at: Label) -> None:
        """With them come the earlier virtual stages' nodes that they read: those depend on no parameter."""
        for node in sorted(trace_back(nodes, lambda n: n not in self.copies)[0], key=self.order.__getitem__):
            with self.graph.inserting_before(None) if node.op == "placeholder" else nullcontext():
                self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
            if node.op != "placeholder" and label(node).virtual_stage != self.index:
                relabel(self.copies[node], virtual_stage=self.index, phase=at.phase)


def _defer_weight_gradients(graph: Graph) -> None:
    backward = [
        node for node in graph.nodes if node.op == "call_function" and label(node).phase is Phase.BACKWARD
    ]
    urgent: set[Node] = set()  # leads to a message or to a matmul; the loss's chunks must not pile up either
    for node in reversed(backward):
        is_needed_now = effect(node) is Effect.MESSAGE or node.target in (ops.add_product, ops.add_loss)
        if is_needed_now or any(user in urgent or is_compute_bound(user) for user in node.users):
            urgent.add(node)
    deferred: dict[Node, None] = {}
    for node in backward:
        # Small gradients wait too, so that they share the matrices' buckets.
        is_small = effect(node) in (Effect.ACCUMULATE, Effect.COLLECTIVE) and value(node).dim() < 2
        if node not in urgent and (
            is_compute_bound(node) or is_small or any(x in deferred for x in node.all_input_nodes)
        ):
            deferred[node] = None
    at = replace(label(next(iter(deferred), backward[0])), when=When.EVERY, phase=Phase.WEIGHTS)
    with graph.inserting_before(graph.output_node()):
        graph.call_function(ops.pause, (Phase.WEIGHTS,)).meta.update(val=None, label=at)
    reorder(graph, list(deferred))
    for node in deferred:
        relabel(node, phase=Phase.WEIGHTS)
