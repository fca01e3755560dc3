"""What a step may stop keeping for backward, and the time that each saving costs."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch.fx import Node

from hyperlaunch.graph.analysis.cost import collective_seconds, compute_seconds
from hyperlaunch.graph.analysis.saved import (
    gathers_a_weight,
    is_forward,
    is_recomputed,
    is_weight,
    leaves_its_unit,
    may_recompute,
    saved_values,
    trace_back,
)
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.step import CompileSpec, label, num_bytes, value

_HIDDEN_COST = 0.05  # of its time, for a gather beside compute: its kernel takes some of the device


class Saving(NamedTuple):
    """To free `num_bytes` of a rank's memory, compute `nodes` again."""

    price: float  # seconds in each micro-batch, for each byte
    num_bytes: float
    nodes: list[Node]


def is_candidate(node: Node) -> bool:
    return may_recompute(node) and not is_weight(node) and not leaves_its_unit(node)


def activation_bytes(saved: list[Node]) -> int:
    return sum(num_bytes(node) for node in saved if not is_weight(node))


def of_activations(block: list[Node], num_in_flight: float, target: CompileSpec) -> Iterator[Saving]:
    """A block's kept values, the cheapest first. Each is worked out after the one before has been taken."""
    candidates = {node: None for node in block if is_candidate(node)}
    seconds = {node: _seconds(node, target) for node in candidates}

    def may_repeat(kept: set[Node], node: Node) -> bool:
        return node not in kept and (node in candidates or is_recomputed(node))

    while True:
        saved, savings = set(saved_values(block)), []
        for node in filter(saved.__contains__, candidates):
            chain, sources = trace_back([node], partial(may_repeat, saved - {node}))
            unit = label(node).unit
            added = [x for x in sources if x not in saved and is_forward(x) and label(x).unit == unit]
            if (size := num_in_flight * (num_bytes(node) - activation_bytes(added))) > 0:
                further_s = sum(seconds[x] for x in chain if not is_recomputed(x))
                savings.append(Saving(further_s / size, size, chain))
        if not savings:
            return
        yield min(savings, key=operator.attrgetter("price"))


def of_weights(run: list[Node], is_at_an_edge: bool, target: CompileSpec) -> Saving | None:
    """That of gathering a stretch's weights for each use. At a virtual stage's edge, nothing hides it."""
    gathers = [x for x in run if gathers_a_weight(x) and label(x).recompute and _takes_memory(x)]
    if not gathers:
        return None
    size, gather_s = sum(map(num_bytes, gathers)), sum(_seconds(x, target) for x in gathers)
    beside_s = sum(compute_seconds(node, target) for node in run if node not in gathers)
    is_hidden = target.hardware.device == "cuda" and not is_at_an_edge and all(map(_is_sent, gathers))
    exposed_s = max(gather_s - beside_s, _HIDDEN_COST * gather_s) if is_hidden else gather_s
    return Saving(exposed_s * (2 - 1 / target.num_micro_batches) / size, size, gathers)


def _is_sent(gather: Node) -> bool:
    return gather.target is ops.all_gather and bool(gather.args[2] != 1)


def _takes_memory(gather: Node) -> bool:
    return _is_sent(gather) or bool(value(gather).dtype != value(first_input(gather)).dtype)


def _seconds(node: Node, target: CompileSpec) -> float:
    if effect(node) is Effect.COLLECTIVE:
        return collective_seconds(ops.collective_of(node), [value(first_input(node))], target)
    return compute_seconds(node, target)
