"""Leave the middle of each repeat out of the graph that passes work on.

    block 0; block 1; block 2; ...; block 30; block 31          block 0; block 1; block 30; block 31

Two periods stay, with their neighbours. If both come out of the passes alike, so would those between them,
and `unfold` writes these as copies.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from hyperlaunch.compat import QuickGraph
from hyperlaunch.graph.ir.folded import FoldedStep
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.passes.folding.repeats import Period, Repeat


def fold(step: StepGraph, repeats: Sequence[Repeat]) -> FoldedStep:
    """A step of its own, so that `step` can still be lowered whole."""
    left_out = [block for repeat in repeats for period in repeat[1:-1] for block in period]
    names = {name for block in left_out for name in block.names}
    paths = {path for block in left_out for path in block.modules}
    stand_ins: dict[Node, Node] = {}  # for each node that is left out, the one of the first period
    for first, *between, _ in repeats:
        for period in between:
            stand_ins |= zip(_nodes(period), _nodes(first), strict=True)

    graph, copies = QuickGraph(), dict[Node, Node]()
    for node in step.graph.nodes:
        if node not in stand_ins and not (node.op == "placeholder" and node.meta["input"].name in names):
            copies[node] = graph.node_copy(node, lambda source: copies[stand_ins.get(source, source)])
    return replace(
        FoldedStep(**vars(step)),
        graphs=[graph],
        state={name: replace(spec) for name, spec in step.state.items() if name not in names},
        modules={path: owned for path, owned in step.modules.items() if path not in paths},
        joined=list(step.joined),
        constants=dict(step.constants),
        stands_for={unit: len(each) - 1 for each in repeats for block in each[0] for unit in block.units},
    )


def _nodes(period: Period) -> list[Node]:
    return [node for block in period for node in block.nodes]
