"""Replace each attention by the kernel that suits the device, with the masks or bounds that it needs.

    attend(q, k, v, positions)          packed_attention(q, k, v, ends of the documents)     GPU, bf16
    attend(q, k, v, positions)          sdpa(q, k, v, mask of the documents)                 otherwise
    sdpa(q, k, v, is_causal=True)       itself, or on a CPU one call for each band of queries

It comes after the passes that shard attention or weigh its cost, which read the one op.
"""

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.lowering.attention import SDPA, AttentionLowering
from hyperlaunch.passes.base import GraphPass


class LowerAttention(GraphPass):
    name = "lower_attention"

    def run(self, step: StepGraph) -> str:
        expander = NodeExpander(step)
        lowering = AttentionLowering(step.target, expander.on_host)
        calls = [node for node in step.nodes() if node.target in (ops.attend, SDPA)]
        for node in calls:
            expander.expand(node, lowering.sdpa if node.target is SDPA else lowering)
        return f"{len(calls)} attention ops"
