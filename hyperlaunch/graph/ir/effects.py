"""What a node does besides computing a value. Every pass that moves or drops nodes asks here."""

import operator
from enum import Enum
from typing import Any

import torch
from torch.fx import Node

from hyperlaunch.compat import UNSAFE_VIEW, HigherOrderOperator, OpOverload, schema
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.op_table import rule_of

aten = torch.ops.aten


class Effect(Enum):
    INPUT = "input"
    PURE = "pure"
    VIEW = "view"  # aliases its first argument, which stays in memory while the view does
    RANDOM = "random"  # draws from torch's generator: never repeated, never reordered
    COLLECTIVE = "collective"  # not yet split into launch and wait
    LAUNCH = "launch"
    WAIT = "wait"
    ACCUMULATE = "accumulate"  # has state of its own, which nothing else sees
    RESULT = "result"  # hands a value to the trainer
    MESSAGE = "message"
    BARRIER = "barrier"  # mutates, pauses, or does what we do not know


_KNOWN = {
    **dict.fromkeys(ops.COLLECTIVES, Effect.COLLECTIVE),
    ops.launch: Effect.LAUNCH,
    ops.wait: Effect.WAIT,
    ops.accumulate: Effect.ACCUMULATE,
    ops.accumulate_product: Effect.ACCUMULATE,
    ops.set_gradient: Effect.RESULT,
    ops.add_to_feed: Effect.RESULT,
    ops.add_loss: Effect.RESULT,
    ops.backward_from: Effect.RESULT,
    ops.send: Effect.MESSAGE,
    ops.receive: Effect.MESSAGE,
    ops.region: Effect.PURE,
    UNSAFE_VIEW: Effect.VIEW,
}
_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv, operator.neg}
_BY_ID: dict[int, tuple[Effect, Any]] = {}  # An op is slow to hash, and this is asked a million times.


def effect(node: Node) -> Effect:
    if node.op != "call_function":
        return Effect.INPUT if node.op == "placeholder" else Effect.BARRIER
    target = node.target
    if target is operator.getitem:
        return Effect.VIEW if effect(first_input(node)) is Effect.VIEW else Effect.PURE
    if (known := _BY_ID.get(id(target))) is None:
        known = _BY_ID[id(target)] = _effect_of(target), target
    return known[0]


def _effect_of(target: Any) -> Effect:
    if target in _KNOWN:
        return _KNOWN[target]
    if target in _ARITHMETIC or isinstance(target, HigherOrderOperator):
        return Effect.PURE
    if not isinstance(target, OpOverload) or schema(target).is_mutable or not schema(target).returns:
        return Effect.BARRIER
    if torch.Tag.nondeterministic_seeded in target.tags and not rule_of(target).random_only_for_dropout:
        return Effect.RANDOM
    return Effect.VIEW if target.is_view else Effect.PURE


def first_input(node: Node) -> Node:
    assert isinstance(node.args[0], Node)
    return node.args[0]


def base(node: Node) -> Node:
    """The node that owns the memory which `node` shows."""
    while effect(node) is Effect.VIEW:
        node = first_input(node)
    return node


def is_sole_use(node: Node) -> bool:
    """Nothing but this node's one user can see its memory, so that user may overwrite it."""
    while len(node.users) == 1 and effect(node) is Effect.VIEW:
        node = first_input(node)
    return len(node.users) == 1 and effect(node) is not Effect.INPUT


def op_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def is_ours(node: Node) -> bool:
    """An op of `ops`, which the runtime runs and no compiler sees."""
    target = node.target
    if isinstance(target, OpOverload):
        return target.namespace == "hyperlaunch"
    return getattr(target, "__module__", None) == ops.__name__


def remove_dead(graph: torch.fx.Graph, also: tuple[Effect, ...] = ()) -> int:
    """Erase the nodes without effect whose results nothing reads, and count them."""
    count, removable = 0, (Effect.PURE, Effect.VIEW, *also)
    for node in reversed(graph.nodes):
        if not node.users and effect(node) in removable:
            graph.erase_node(node)
            count += 1
    return count
