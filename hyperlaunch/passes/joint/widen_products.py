"""On a GPU, let a weight's matmul write its gradient in fp32, with no kernel that only casts.

mm(a, b).float()          wide_product(a, b)
"""

import torch
from torch.fx import Node

from hyperlaunch.compat import CAST
from hyperlaunch.graph.analysis.saved import is_forward
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, value
from hyperlaunch.graph.lowering.matmuls import wide_product
from hyperlaunch.passes.base import GraphPass


class WidenProducts(GraphPass):
    name = "widen_products"
    requires = ("fsdp",)

    def run(self, step: StepGraph) -> str:
        if step.target.hardware.device != "cuda":
            return "CPUs have no such matmul"
        casts = list(filter(_widens_a_product, step.graph.find_nodes(op="call_function", target=CAST)))
        for cast in casts:
            product = first_input(cast)
            if product.target is ops.add_product:
                _widen_sum(step, product)
                cast.replace_all_uses_with(product)
            else:
                cast.replace_all_uses_with(step.insert(product, wide_product, *product.args))
            step.graph.erase_node(cast)
            if not product.users:
                step.graph.erase_node(product)
        return f"{len(casts)} matmuls write fp32"


def _widens_a_product(cast: Node) -> bool:
    product = first_input(cast)
    if is_forward(product) or product.target not in (torch.ops.aten.mm.default, ops.add_product):
        return False
    is_widening = value(product).itemsize == 2 and value(cast).dtype == torch.float32
    return is_widening and value(cast).is_contiguous() and len(product.users) == 1


def _widen_sum(step: StepGraph, last: Node) -> None:
    """Each chunk of the loss adds to the total of the one before."""
    node: Node | None = last
    while node is not None:
        call = named_arguments(ops.add_product, node.args, node.kwargs)
        call["is_wide"] = True
        node.args, node.kwargs = tuple(call.values()), {}
        node.meta["val"], node = step.infer(node), call["total"]
