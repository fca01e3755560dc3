"""Refuse a call of FlexAttention that would run unfused, and so hold every score."""

from hyperlaunch.compat import SAFE_SOFTMAX
from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.attention.written_out import FROM_FLEX, is_from_flex
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.step import StepGraph, where
from hyperlaunch.passes.base import GraphPass


class CheckRegions(GraphPass):
    name = "check_regions"

    def run(self, step: StepGraph) -> str:
        target, count = step.target, 0
        for node in filter(is_from_flex, step.nodes()):
            place = where(node).replace(FROM_FLEX, "")
            if node.target is SAFE_SOFTMAX:
                raise InputError(
                    f"{place}: this FlexAttention would run unfused and hold every score. Let its "
                    "score_mod use only ops that take each score alone, and leave max_scores unread."
                )
            if (
                node.target is ops.attend
                and target.hardware.device == "cuda"
                and not target.config.has_regions
            ):
                is_off = target.config.inductor.mode == "none"
                raise InputError(
                    f"{place}: FlexAttention lies outside any compiled region, so it would run unfused. "
                    + (
                        "Use inductor.mode=regional."
                        if is_off
                        else "Take regional_inductor out of passes.disable."
                    )
                )
            count += node.target is ops.attend
        return f"{count} calls of FlexAttention can be fused"
