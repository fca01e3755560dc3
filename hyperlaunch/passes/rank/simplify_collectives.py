"""Drop collectives whose result is known without asking another rank.

    y = all_reduce(x, group of one)          y = x
    y = all_reduce(replicated x, sum, n)     y = x * n
    y = all_reduce(replicated x, max)        y = x
    y = own_rows(all_reduce(x, sum))         y = reduce_scatter(x)

A reduction over several axes keeps only those along which its operand differs.
"""

from functools import cache

import torch
from torch.fx import Graph, Node

from hyperlaunch.compat import CAST
from hyperlaunch.config.schema.pass_config import AXES
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, remove_dead
from hyperlaunch.graph.ir.step import Input, InputKind, StepGraph, value
from hyperlaunch.passes.base import GraphPass


class SimplifyCollectives(GraphPass):
    name = "simplify_collectives"
    requires = ("differentiate",)

    def run(self, step: StepGraph) -> str:
        before = _count(step)
        for graph in step.graphs:
            differing = differing_axes(step, graph)
            for node in list(graph.nodes):
                if effect(node) is Effect.COLLECTIVE or node.target in (ops.own_rows, ops.spread_rows):
                    simpler = _simplify(step, node, differing)
                    if simpler is not node:
                        differing.setdefault(simpler, differing[node])
                        node.replace_all_uses_with(simpler)
                        graph.erase_node(node)
            remove_dead(graph, also=(Effect.COLLECTIVE,))
        return f"{before} collectives to {_count(step)}"


def _count(step: StepGraph) -> int:
    return sum(effect(node) is Effect.COLLECTIVE for node in step.nodes())


def differing_axes(step: StepGraph, graph: Graph) -> dict[Node, frozenset[str]]:
    """For each value, the axes along which ranks may hold different numbers. It is replicated on the rest."""
    differing: dict[Node, frozenset[str]] = {}
    for node in graph.nodes:
        axes, kind = frozenset().union(*map(differing.__getitem__, node.all_input_nodes)), effect(node)
        if node.op == "placeholder":
            axes = frozenset(_axes_that_split(step, node.meta["input"]))
        elif kind is Effect.COLLECTIVE:
            axes = ops.collective_of(node).differing_axes(axes)
        elif node.target in (ops.own_rows, ops.spread_rows):
            axes |= set(ops.axes_of(node.args[1]))
        elif kind is Effect.BARRIER and node.op != "output" and node.target is not ops.pause:
            # It may have written anything into any value, through an alias.
            return dict.fromkeys(graph.nodes, frozenset(AXES))
        elif kind in (Effect.RANDOM, Effect.MESSAGE) or _is_unset(node.target):
            axes = frozenset(AXES)
        differing[node] = axes
    return differing


@cache
def _is_unset(op: object) -> bool:
    return "empty" in str(op)


def _axes_that_split(step: StepGraph, source: Input) -> tuple[str, ...]:
    if source.kind is InputKind.STATE:
        return step.state[source.name].split_axes
    if source.kind is InputKind.CONSTANT:
        return step.constants[source.name].axes
    return step.target.mesh.batch_axes


def _simplify(step: StepGraph, node: Node, differing: dict[Node, frozenset[str]]) -> Node:
    mesh, x = step.target.mesh, first_input(node)
    axes = [axis for axis in ops.axes_of(str(node.args[1])) if mesh.size([axis]) > 1]
    if not axes:
        dtype = value(node).dtype
        return x if dtype == value(x).dtype else step.insert(node, CAST, x, dtype=dtype)
    node.update_arg(1, "+".join(axes))
    needed = [axis for axis in axes if axis in differing[x]]
    if node.target is ops.own_rows:
        is_sum = x.target is ops.all_reduce and x.args[1:] == (*node.args[1:], "sum") and len(x.users) == 1
        return step.insert(node, ops.reduce_scatter, x.args[0], *node.args[1:]) if is_sum else node
    if node.target is ops.permute:
        return node if needed and node.args[3] % mesh.size(axes) else x  # type: ignore[operator]
    if node.target is ops.all_reduce and needed != axes:
        if needed:
            x = step.insert(node, ops.all_reduce, x, "+".join(needed), mesh.size(needed), node.args[3])
        if node.args[3] != "sum":
            return x
    elif node.target is ops.reduce_scatter and not needed and not any(node.args[3:]):  # in one section
        x = step.insert(node, ops.own_rows, x, *node.args[1:3])
    else:
        return node
    return step.insert(node, torch.ops.aten.mul.Tensor, x, mesh.size(axes) // mesh.size(needed))
