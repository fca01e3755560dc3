"""Let a weight's matmul add straight into the sum over micro-batches, with no gradient in between.

    accumulate(mm(a, b))          accumulate_product(a, b)

The matmul must write fp32, as it does in that precision or after `widen_products`.
"""

import torch

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.step import StepGraph, label
from hyperlaunch.graph.lowering.matmuls import wide_product
from hyperlaunch.passes.base import GraphPass


class FuseAccumulation(GraphPass):
    name = "fuse_accumulation"
    requires = ("fsdp",)

    def run(self, step: StepGraph) -> str:
        count = 0
        for node in step.nodes():
            product = first_input(node) if node.target is ops.accumulate else node
            is_product = (
                product.target in (torch.ops.aten.mm.default, wide_product) and len(product.users) == 1
            )
            if product is not node and is_product and label(product).phase == label(node).phase:
                node.replace_all_uses_with(step.insert(node, ops.accumulate_product, *product.args))
                node.graph.erase_node(node)
                node.graph.erase_node(product)
                count += 1
        return f"{count} matmuls add in place"
