"""The rules that every graph keeps, whichever pass wrote it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.step import StepGraph, When, label, value

# A node may read what was made as early in the step as itself, or earlier.
_ORDER = {When.FIRST: 0, When.EVERY: 1, When.LAST: 2}


def complete(step: StepGraph) -> None:
    """Give nodes that a pass added with plain FX calls their value, and the label of their first reader."""
    for node in step.nodes():
        if "val" not in node.meta:
            node.meta["val"] = step.infer(node)
    for node in reversed(list(step.nodes())):
        if "label" not in node.meta:
            node.meta["label"] = label(next(iter(node.users), node.next))


def results(step: StepGraph) -> Counter[str]:
    """How many terms the step gives for each gradient, and for its loss."""
    gradients = [str(node.args[1]) for node in _calls(step, ops.set_gradient)]
    return Counter(gradients + ["the loss"] * len(_calls(step, ops.add_loss)))


def _calls(step: StepGraph, op: Any) -> list[Node]:
    return [x for graph in step.graphs for x in graph.find_nodes(op="call_function", target=op, sort=False)]


def faults(step: StepGraph, results_before: Counter[str]) -> Iterator[str]:
    for graph in step.graphs:
        yield from _faults(graph)
    left = results(step)
    for name in sorted(results_before - left):
        yield f"{'a term of ' if left[name] else ''}the result for {name} is gone"
    for node in _calls(step, ops.set_gradient):
        if node.args[1] not in step.state:
            yield f"it sets a gradient for {node.args[1]}, which is no parameter"
        else:
            spec, shape = step.state[str(node.args[1])], tuple(value(node.args[0]).shape)
            if label(node).virtual_stage % step.target.mesh.pp not in spec.stages:
                yield f"the gradient of {node.args[1]} is set on a stage that does not hold it"
            if shape != spec.local_shape(step.target.mesh):
                yield f"the gradient of {node.args[1]} has shape {list(shape)}, which is not its shard's"


def _faults(graph: Graph) -> Iterator[str]:
    defined: dict[Node, int] = {}  # with how late in the step each is made
    for node in graph.nodes:
        op, target = node.op, node.target
        order = 0 if op == "placeholder" else _ORDER[label(node).when]
        if op not in ("placeholder", "call_function", "output"):
            yield f"{node.name} is a {node.op} node, and only call_function nodes can run"
        for source in node.all_input_nodes:
            if source not in defined:
                yield f"{node.name} reads {source.name} before it is made"
            elif defined[source] > order:
                yield f"{node.name} runs in micro-batches in which {source.name} does not"
        if target is ops.launch and [user.target for user in node.users] != [ops.wait]:
            yield f"{node.name} needs exactly one wait"
        if target is ops.wait and first_input(node).target is not ops.launch:
            yield f"{node.name} waits for something that is no launch"
        defined[node] = order
