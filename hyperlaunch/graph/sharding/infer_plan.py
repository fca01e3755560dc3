"""Find a parallel plan in a model's graph.

A block's *stream* is whatever its input reaches without passing a projection. A projection that reads no
stream and writes into the block's output is a `row`. The projections that feed it are its `column`s. The
table that the tokens index, and the projection that gives the logits, are the `vocabulary`.
"""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from torch.fx import Node

from hyperlaunch.graph.analysis.loss_terms import logits_of
from hyperlaunch.graph.analysis.saved import leaves_its_unit
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input, op_name
from hyperlaunch.graph.ir.step import StepGraph, label, state_name
from hyperlaunch.graph.sharding.projections import projection_of

_STREAM = ""  # stands among the names of weights


def infer_plan(step: StepGraph) -> dict[str, str]:
    """Patterns of module paths with their styles, as `tp.plan` takes them."""
    styles = _styles_of_weights(step)
    weighted = {path: owned["weight"] for path, owned in step.modules.items() if "weight" in owned}
    plan = {}
    for path, name in weighted.items():
        pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", path, count=1)
        if name in styles and pattern not in plan:
            are_alike = {styles.get(x) for other, x in weighted.items() if fnmatchcase(other, pattern)}
            plan[pattern if len(are_alike) == 1 else path] = styles[name]
    return plan


def _widened_weight(node: Node) -> str | None:
    """That of a linear layer which has appended columns to it, as an output layer with trained rows has."""
    weight: Any = node.args[1] if op_name(node) == "linear" else None
    return (
        state_name(weight.args[0][0])
        if weight and weight.op == "call_function" and op_name(weight) == "cat"
        else None
    )


def _styles_of_weights(step: StepGraph) -> dict[str, str]:
    # An adapter's factors count as the weight beside them.
    weight_beside = {
        name: owned["weight"]
        for owned in step.modules.values()
        if "weight" in owned
        for name in owned.values()
    }
    styles: dict[str, str] = {}
    sources: dict[Node, set[str]] = {}  # for each value of the tokens: the nearest projections behind it
    feeding: dict[str, set[str]] = defaultdict(set)
    widths: dict[str, int] = {}
    rows: list[str] = []

    def read_by(reader: Node, x: Node) -> set[str]:
        crosses = label(x).unit != label(reader).unit and label(reader).block
        return {_STREAM} if crosses and x in sources else sources.get(x, set())

    for node in step.graph.nodes:
        if step.is_model_input(node):
            sources[node] = {_STREAM}
        if not any(x in sources for x in node.all_input_nodes):
            continue
        if (projection := projection_of(node)) and (name := weight_beside.get(projection.weight)):
            sources[node] = {name}
            if projection.weight == name:
                feeding[name] |= read_by(node, projection.input)
                widths[name] = step.state[name].shape[projection.output_dim]
        elif name := _widened_weight(node):
            sources[node] = {name}
        else:
            sources[node] = set().union(*(read_by(node, x) for x in node.all_input_nodes))
        if node.target is ops.attend and _STREAM not in read_by(node, first_input(node)):
            sources[node] -= {_STREAM}  # keys and values may come from an earlier block
        if op_name(node) == "embedding" and (name := state_name(first_input(node))):
            styles[name] = "vocabulary"
        if label(node).block and leaves_its_unit(node):
            rows += sorted(sources[node] - {_STREAM})
    for logits in logits_of(step.graph):
        if len(heads := sources.get(logits, set())) == 1:
            styles |= dict.fromkeys(heads - {_STREAM}, "vocabulary")
    for row in rows:
        if feeding[row] and _STREAM not in feeding[row] and styles.setdefault(row, "row") == "row":
            for column in feeding[row]:
                if widths.get(column, 1) % step.target.mesh.tp == 0:  # else it is whole, as a narrow gate is
                    styles.setdefault(column, "column")
    return styles
