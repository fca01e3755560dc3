"""Keep each quantized weight packed, and expand it just before each use.

    y = f(w); ...; dx = g(w)          y = f(expand(packed w)); ...; dx = g(expand(packed w))

`fsdp` comes later, so shards and gathers hold the packed weight too.
"""

from dataclasses import replace

import numpy as np
import torch

from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import StepGraph, label, state_name, value
from hyperlaunch.graph.lowering.low_precision import expand_weight
from hyperlaunch.nn.quantized import TABLES
from hyperlaunch.passes.base import GraphPass


class Quantize(GraphPass):
    name = "quantize"
    requires = ("differentiate",)

    def run(self, step: StepGraph) -> str:
        if not any(spec.quantize for spec in step.state.values()):
            return "no weight is quantized"
        order, expander, count = (
            {node: index for index, node in enumerate(step.graph.nodes)},
            NodeExpander(step),
            0,
        )
        for node in step.graph.find_nodes(op="placeholder"):
            name = state_name(node)
            packing = step.state[name].packing(step.target.mesh) if name else None
            if packing is None or not node.users:
                continue
            with step.fake_mode:
                table = expander.node(expander.constant(np.array(TABLES[packing.kind], dtype=np.float32)))
            whole, users = value(node), sorted(node.users, key=order.__getitem__)
            node.meta["val"] = step.fake((*whole.shape[:-1], packing.num_words), torch.int32)
            at = replace(label(users[0]), recompute=True)
            expanded = step.insert(users[0], expand_weight, node, table, whole.dtype, *packing, at=at)
            for user in users:
                user.replace_input_with(node, expanded)
            count += 1
        return f"{count} weights are expanded where they are used"
