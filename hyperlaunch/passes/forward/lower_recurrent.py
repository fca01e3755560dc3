"""Replace each op of a recurrent layer by the device's kernels.

    gated_delta_rule(q, k, v, ..., positions)          a kernel that has a backward

It comes after the passes that shard these ops or weigh their cost.
"""

from functools import partial
from typing import Any

from torch import Tensor

from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.lowering.recurrent import kernels
from hyperlaunch.passes.base import GraphPass


class LowerRecurrent(GraphPass):
    name = "lower_recurrent"

    def run(self, step: StepGraph) -> str:
        nodes = [node for node in step.nodes() if node.target in RECURRENT]
        expander = NodeExpander(step)
        for node in nodes:
            expander.expand(node, partial(_lower, node.target))
        return f"{len(nodes)} ops"


def _lower(op: Any, *args: Any) -> Tensor:
    *given, is_split = args
    assert not is_split
    return kernels.run(op, *given)
