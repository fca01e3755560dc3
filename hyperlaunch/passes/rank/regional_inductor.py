"""Group compute into regions for Inductor. Equal regions, as in repeated blocks, are compiled once.

    a = f(x); b = g(a); launch(b)          b = region(R, [x])[0]; launch(b)

A region takes and gives whole buffers. Views are repeated inside each region that reads them.
"""

import hashlib
from operator import getitem
from typing import Any

from torch.fx import Graph, Node, map_arg

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, is_ours, remove_dead
from hyperlaunch.graph.ir.op_table import rule_of
from hyperlaunch.graph.ir.regions import IN_REGIONS, Region
from hyperlaunch.graph.ir.step import CompileSpec, StepGraph, When, label, restore_order, value
from hyperlaunch.passes.base import GraphPass


class RegionalInductor(GraphPass):
    name = "regional_inductor"
    requires = ("launch_and_wait",)

    def run(self, step: StepGraph) -> str:
        known: dict[str, Region] = {}
        count = 0
        for graph in step.graphs:
            for members in _runs(graph, step.target):
                _outline(members, known)
                count += 1
            remove_dead(graph)
            restore_order(graph)
        return f"{count} regions, {len(known)} distinct"


def _stays_eager(node: Node, target: CompileSpec) -> bool:
    """On a GPU, Inductor would add an embedding's rows with atomics, in no fixed order. torch sorts them."""
    is_unordered = rule_of(node.target).compiles_to_atomics and target.hardware.device == "cuda"
    is_ours_alone = is_ours(node) and node.target not in IN_REGIONS
    return is_unordered or is_ours_alone or label(node).when is not When.EVERY


def _runs(graph: Graph, target: CompileSpec) -> list[list[Node]]:
    by_block = target.config.inductor.mode != "full"
    runs: list[list[Node]] = [[]]
    run_of: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        kind = effect(node)
        if kind in (Effect.VIEW, Effect.INPUT, Effect.RESULT):
            continue
        if node.target is getitem:
            run_of.get(first_input(node), []).append(node)
        elif kind is not Effect.PURE or _stays_eager(node, target):
            runs.append([])
        else:
            if by_block and runs[-1] and label(runs[-1][0]).unit != label(node).unit:
                runs.append([])
            run_of[node] = runs[-1]
            runs[-1].append(node)
    return [run for run in runs if _is_worth_compiling(run)]


def _is_worth_compiling(run: list[Node]) -> bool:
    """A lone op has nothing to fuse with, unless it is one that only Inductor has a kernel for."""
    calls = [node for node in run if node.target is not getitem]
    return len(calls) > 1 or any(node.target in IN_REGIONS for node in calls)


def _outline(members: list[Node], known: dict[str, Region]) -> None:
    inside, body = set(members), Graph()
    copies: dict[Node, Node] = {}
    inputs: list[Node] = []
    text = []

    def copy(node: Node) -> Node:
        if node not in copies:
            if node in inside or effect(node) is Effect.VIEW:
                target: Any = node.target
                copies[node] = body.call_function(target, *map_arg((node.args, node.kwargs), copy))
                text.append((str(target), copies[node].args, copies[node].kwargs))
            else:
                with body.inserting_after(copies[inputs[-1]]) if inputs else body.inserting_before(None):
                    copies[node] = body.placeholder(f"input_{len(inputs)}")
                inputs.append(node)
                text.append((str(value(node).dtype), value(node).shape, value(node).stride()))
            copies[node].meta.update(val=value(node), label=label(node))
        return copies[node]

    def escapes(node: Node) -> bool:
        return any(
            escapes(user) if effect(user) is Effect.VIEW else user not in inside for user in node.users
        )

    for node in members:
        copy(node)
    outputs = [node for node in members if escapes(node)]
    body.output([copies[node] for node in outputs])
    digest = hashlib.sha256(repr((text, body.output_node().args)).encode()).hexdigest()
    region = known.setdefault(digest, Region(digest, body))
    last = next(node for node in reversed(members) if node.target is not getitem)
    graph, at = last.graph, label(last)
    with graph.inserting_before(last):
        call = graph.call_function(ops.region, (region, inputs))  # type: ignore[arg-type]
        call.meta.update(val=tuple(map(value, outputs)), label=at)
        for index, node in enumerate(outputs):
            item = graph.call_function(getitem, (call, index))
            item.meta.update(val=value(node), label=at)
            node.replace_all_uses_with(item, lambda user: user not in inside)
