"""Group compute into regions for Inductor. Equal regions, as in repeated blocks, are compiled once.

    a = f(x); b = g(a); launch(b)          b = region(R, [x])[0]; launch(b)

A region takes and gives whole buffers. Views are repeated inside each region that reads them.
"""

import hashlib
from collections.abc import Container, Iterable
from operator import getitem
from typing import Any

from torch.fx import Graph, Node, map_arg

from hyperlaunch.compat import QuickGraph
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
        regions, count = _Regions(), 0
        for graph in step.graphs:
            for members in _runs(graph, step.target):
                _outline(members, regions)
                count += 1
            remove_dead(graph)
            restore_order(graph)
        return f"{count} regions, {len(regions.by_digest)} distinct"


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


class _Regions:
    """Builds one body for all runs that do the same to inputs of the same layout."""

    def __init__(self) -> None:
        self.by_digest: dict[str, Region] = {}
        self._by_outline: dict[tuple[Any, ...], Region] = {}

    def of(self, members: list[Node], inside: set[Node], outputs: list[Node]) -> tuple[Region, list[Node]]:
        """The region, and its inputs."""
        names: dict[Node, str] = {}
        inputs: dict[Node, None] = {}
        outline: list[Any] = []

        def visit(node: Node) -> str:
            if node not in names:
                if node in inside or effect(node) is Effect.VIEW:
                    outline.append((node.target, repr(map_arg((node.args, node.kwargs), visit))))
                else:
                    inputs[node] = None
                    outline.append((value(node).dtype, value(node).shape, value(node).stride()))
                names[node] = f"%{len(names)}"
            return names[node]

        for node in members:
            visit(node)
        key = (*outline, *map(visit, outputs))
        if (region := self._by_outline.get(key)) is None:
            region = _build(names, inputs, outputs)
            region = self._by_outline[key] = self.by_digest.setdefault(region.digest, region)
        return region, list(inputs)


def _build(nodes: Iterable[Node], inputs: Container[Node], outputs: list[Node]) -> Region:
    body, text = QuickGraph(), []
    copies: dict[Node, Node] = {}
    placeholders: list[Node] = []
    for node in nodes:
        if node in inputs:
            with body.inserting_after(placeholders[-1]) if placeholders else body.inserting_before(None):
                copy = body.placeholder(f"input_{len(placeholders)}")
            placeholders.append(copy)
            text.append((str(value(node).dtype), value(node).shape, value(node).stride()))
        else:
            target: Any = node.target
            copy = body.call_function(target, *map_arg((node.args, node.kwargs), copies.__getitem__))
            text.append((str(target), copy.args, copy.kwargs))
        copy.meta.update(val=value(node), label=label(node))
        copies[node] = copy
    body.output([copies[node] for node in outputs])
    return Region(hashlib.sha256(repr((text, body.output_node().args)).encode()).hexdigest(), body)


def _outline(members: list[Node], regions: _Regions) -> None:
    inside = set(members)

    def escapes(node: Node) -> bool:
        for user in node.users:
            if user not in inside and (effect(user) is not Effect.VIEW or escapes(user)):
                return True
        return False

    outputs = list(filter(escapes, members))
    region, inputs = regions.of(members, inside, outputs)
    last = next(node for node in reversed(members) if node.target is not getitem)
    graph, at = last.graph, label(last)
    with graph.inserting_before(last):
        call = graph.call_function(ops.region, (region, inputs))  # type: ignore[arg-type]
        call.meta.update(val=tuple(map(value, outputs)), label=at)
        for index, node in enumerate(outputs):
            item = graph.call_function(getitem, (call, index))
            item.meta.update(val=value(node), label=at)
            node.replace_all_uses_with(item, lambda user: user not in inside)
