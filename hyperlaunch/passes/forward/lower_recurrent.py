"""Replace each op of a recurrent layer by the device's kernels.

    gated_delta_rule(q, k, v, log_decay, beta)          scan(unit(q), unit(k), v, log_decay, beta)
    ssd_scan(x, dt, log_decay, b, c)                    scan(c, b, x * dt, log_decay)
    causal_conv(x, weight)                              a sum of shifted copies of x

It comes after the passes that shard these ops or weigh their cost.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT, causal_conv
from hyperlaunch.graph.ir.step import StepGraph, value
from hyperlaunch.graph.lowering.recurrent import kernels
from hyperlaunch.graph.lowering.recurrent.convolution import convolve
from hyperlaunch.passes.base import GraphPass


class LowerRecurrent(GraphPass):
    name = "lower_recurrent"

    def run(self, step: StepGraph) -> str:
        nodes = [node for node in step.nodes() if node.target in RECURRENT]
        expander = NodeExpander(step)
        for node in nodes:
            expander.expand(node, partial(_lower, expander, node))
        return f"{len(nodes)} ops"


def _lower(expander: NodeExpander, node: Node, *args: Any) -> Tensor:
    *given, positions, has_branches, is_split = args
    assert not is_split
    target = expander.step.target
    if node.target is causal_conv:
        return expander.opaque(convolve, (*given, positions, has_branches), {}, lambda: value(node))
    if has_branches:
        if target.config.inductor.cuda_graphs and target.training:
            raise InputError(
                "inductor.cuda_graphs=true cannot replay recurrent layers over samples that share a prefix, "
                "since the host lists each batch's branches. Use inductor.cuda_graphs=false."
            )
        positions = expander.on_host(positions)
    has_fla = target.hardware.has("fla")
    kernel = kernels.choose(node.target, given, target.hardware.device, has_fla)
    arguments = tuple(kernel), *given, positions, has_branches
    return expander.opaque(kernels.SCANS[node.target], arguments, {}, lambda: value(node))
