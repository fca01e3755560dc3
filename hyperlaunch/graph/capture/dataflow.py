"""Which values of a recorded graph follow from which others. The graph still has the model's in-place ops."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Node

from hyperlaunch.graph.capture.mutations import mutates
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.step import StepGraph, state_name, tensors, value


def _aliases(node: Node, passes: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """The node, and in turn each whose memory it shows or writes."""
    yield node
    while (effect(node) is Effect.VIEW or mutates(node)) and isinstance(node.args[0], Node) and passes(node):
        node = node.args[0]
        yield node


def owner(node: Node) -> Node:
    """The node that made the memory which `node` shows or writes."""
    return list(_aliases(node))[-1]


def reached(
    nodes: Iterable[Node], is_source: Callable[[Node], bool], passes: Callable[[Node], bool] = lambda _: True
) -> set[Node]:
    """The sources, and all that is computed from them by ops that `passes` is true for."""
    found: set[Node] = set()
    for node in nodes:
        shown = (x for each in node.all_input_nodes for x in _aliases(each, passes))
        if is_source(node) or (passes(node) and not found.isdisjoint(shown)):
            found.update(_aliases(node) if mutates(node) else [node])
    return found


def is_trainable(step: StepGraph, node: Node) -> bool:
    name = state_name(node)
    return name is not None and step.state[name].trainable


def with_gradient(step: StepGraph, nodes: Iterable[Node]) -> set[Node]:
    """Those that autograd would trace back to a trainable parameter."""

    def passes(node: Node) -> bool:
        is_continuous = any(x.is_floating_point() or x.is_complex() for x in tensors(value(node)))
        return is_continuous and node.target is not torch.ops.aten.detach.default

    return reached(nodes, lambda node: is_trainable(step, node), passes)
