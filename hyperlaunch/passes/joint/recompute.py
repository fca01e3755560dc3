"""Tag what the policy and the budget do not keep, then repeat every tagged node where backward needs it.

    h = f(x); ...; dx = g(h)          h = f(x); ...; dx = g(f(x))

Random ops are pure functions here, so they repeat their numbers. One that draws from torch's generator is
never repeated.

Keeping only each block's input is from Chen et al. (2016, arXiv:1604.06174), and choosing what to keep by
its cost is selective recomputation (Korthikanti et al., 2022, arXiv:2205.05198).
"""

import heapq
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.cost import collective_seconds, compute_seconds
from hyperlaunch.graph.analysis.saved import (
    is_forward,
    is_recomputed,
    is_weight,
    leaves_its_unit,
    may_recompute,
    saved_values,
    trace_back,
)
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, remove_dead
from hyperlaunch.graph.ir.op_table import is_compute_bound
from hyperlaunch.graph.ir.schedules import actions_of, most_in_flight
from hyperlaunch.graph.ir.step import StepGraph, label, num_bytes, relabel, stretches, value
from hyperlaunch.passes.base import GraphPass


class Recompute(GraphPass):
    name = "recompute"
    requires = ("fsdp",)

    def run(self, step: StepGraph) -> str:
        config = step.target.config.recompute
        if config.policy != "none":
            for node in step.nodes():
                if _is_candidate(node) and (config.policy == "full" or not _is_worth_keeping(node)):
                    relabel(node, recompute=True)
        if config.budget_mb is not None and step.target.training:
            for stage, actions in enumerate(actions_of(step.target)):
                _fit(step, stage, most_in_flight(actions) / step.target.config.pp.chunks, config.budget_mb)
        kept = _activation_bytes(saved_values(step.nodes()))
        count = _repeat_in_backward(step)
        return f"{count} ops repeated; {kept / 2**20:.1f} MiB kept for each micro-batch"


def _is_candidate(node: Node) -> bool:
    return may_recompute(node) and not is_weight(node) and not leaves_its_unit(node)


def _is_worth_keeping(node: Node) -> bool:
    """Matmuls and attention; and a reduction, which stands for the matmul whose terms it sums."""
    if node.target is operator.getitem:
        return _is_worth_keeping(first_input(node))
    if node.target in ops.COLLECTIVES:
        return not ops.collective_of(node).is_gather
    return is_compute_bound(node)


def _activation_bytes(saved: list[Node]) -> int:
    return sum(num_bytes(node) for node in saved if not is_weight(node))


def _fit(step: StepGraph, stage: int, num_in_flight: float, budget_mb: float) -> None:
    runs = [
        run
        for run in stretches(step.graph)
        if is_forward(run[0]) and label(run[0]).virtual_stage % step.target.mesh.pp == stage
    ]
    kept = _activation_bytes(saved_values(itertools.chain(*runs))) * num_in_flight
    offers = heapq.merge(*(_offers(step, run) for run in runs), key=lambda offer: offer[0])
    while kept > budget_mb * 2**20:
        offer = next(offers, None)
        if offer is None:
            raise InputError(
                f"recompute.budget_mb={budget_mb:g} is less than the {kept / 2**20:.2f} MiB "
                "that stay when all else is recomputed. Use that much, or a smaller train.micro_batch_size."
            )
        for node in offer[2]:
            relabel(node, recompute=True)
        kept -= offer[1] * num_in_flight


def _offers(step: StepGraph, run: list[Node]) -> Iterator[tuple[float, int, list[Node]]]:
    """A block's kept values, the cheapest first: seconds for a byte, bytes, and the nodes to tag.

    Each offer is worked out after the one before it has been taken.
    """
    while True:
        saved, offers = set(saved_values(run)), []
        for node in run:
            if node in saved and _is_candidate(node):
                chain, sources = _chain(node, saved - {node})
                added = [
                    n
                    for n in sources
                    if n not in saved and is_forward(n) and label(n).unit == label(node).unit
                ]
                gain = num_bytes(node) - _activation_bytes(added)
                if gain > 0:
                    offers.append(
                        (sum(_seconds(step, n) for n in chain if not is_recomputed(n)) / gain, gain, chain)
                    )
        if not offers:
            return
        yield min(offers, key=lambda offer: offer[0])


def _chain(node: Node, kept: set[Node]) -> tuple[list[Node], list[Node]]:
    return trace_back([node], lambda link: link not in kept and (is_recomputed(link) or _is_candidate(link)))


def _to_repeat(reader: Node, copies: dict[Node, Node]) -> list[Node]:
    return trace_back(reader.all_input_nodes, lambda node: node not in copies and is_recomputed(node))[0]


def _copy(node: Node, copies: dict[Node, Node]) -> Node:
    return node.graph.node_copy(node, lambda source: copies.get(source, source))


def _seconds(step: StepGraph, node: Node) -> float:
    if effect(node) is Effect.COLLECTIVE:
        return collective_seconds(ops.collective_of(node), [value(first_input(node))], step.target)
    return compute_seconds(node, step.target)


def _repeat_in_backward(step: StepGraph) -> int:
    """Each backward block gets its own copies. Parameters' gathers go to its start, the rest to first use."""
    graph, count = step.graph, 0
    order = {node: index for index, node in enumerate(graph.nodes)}
    for run in stretches(graph):
        if is_forward(run[0]):
            continue
        copies: dict[Node, Node] = {}
        start, here = run[0], label(run[0])
        for reader in run:
            for node in sorted(_to_repeat(reader, copies), key=order.__getitem__):
                is_gather = effect(node) is Effect.COLLECTIVE and is_weight(node)
                with graph.inserting_before(start if is_gather else reader):
                    copy = copies[node] = _copy(node, copies)
                if reader is start and not is_gather:
                    start = copy
                copy.meta["label"] = replace(
                    label(node),
                    unit=here.unit,
                    block=here.block,
                    phase=here.phase,
                    virtual_stage=here.virtual_stage,
                )
                count += effect(node) is not Effect.VIEW
            for node in reader.all_input_nodes:
                if node in copies:
                    reader.replace_input_with(node, copies[node])
    remove_dead(graph, also=(Effect.COLLECTIVE,))
    return count
