"""Refuse an op that is only fast when compiled, where no region will be."""

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.effects import op_name
from hyperlaunch.graph.ir.step import StepGraph, where
from hyperlaunch.passes.base import GraphPass


class CheckRegions(GraphPass):
    name = "check_regions"

    def run(self, step: StepGraph) -> str:
        for node in step.nodes():
            if op_name(node) == "flex_attention":
                raise InputError(
                    f"{where(node)}: FlexAttention lies outside any compiled region, since a region holds "
                    "no functions, so it would run unfused and hold every score. Use "
                    "scaled_dot_product_attention: packed documents then get a fused kernel on GPUs."
                )
        return "no op needs a region"
