"""Replace each attention by the kernel that suits it and the device, and by what it exchanges along `cp`.

    attend(q, k, v, causal)                        sdpa(q, k, v, is_causal=True)
    attend(q, k, v, window, positions)             packed_attention(q, k, v, ends of the documents)
    attend(q, k, v, soft cap)                      flex_attention(q, k, v, visible blocks)
    attend(q, k, v, part of the sequence)          any of those, on all_gather(k), all_gather(v)

It comes after the passes that shard attention or weigh its cost, which read the one op.
"""

from collections import Counter
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.ir.folded import num_alike
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import StepGraph
from hyperlaunch.graph.lowering.attention.exchange import Exchange
from hyperlaunch.graph.lowering.attention.kernels import KernelChooser, LocalAttention, Results
from hyperlaunch.passes.base import GraphPass


class LowerAttention(GraphPass):
    name = "lower_attention"

    def run(self, step: StepGraph) -> str:
        expander = NodeExpander(step)
        kernels = KernelChooser(expander)
        exchange = Exchange(expander, kernels)

        def lower(node: Node, q: Tensor, k: Tensor, v: Tensor, name: str, *rest: Any) -> Results:
            attention, (operands, sinks, positions) = Attention.named(name), rest
            needs_sums = any(item.users and item.args[1] == 1 for item in node.users)
            query, key, value = (x.transpose(1, 2) for x in (q, k, v))
            given = LocalAttention(attention, query, key, value, list(operands), sinks, positions, needs_sums)
            output, sums = (exchange if attention.is_split else kernels)(given)
            return output.transpose(1, 2), sums

        modes = Counter[str]()
        for node in step.graph.find_nodes(op="call_function", target=ops.attend):
            expander.expand(node, partial(lower, node))
            modes.update({mode: count * num_alike(step, node) for mode, count in exchange.counts.items()})
            exchange.counts.clear()
        step.cp_modes = _listed(modes)
        along_cp = f"; along cp: {step.cp_modes}" if step.cp_modes else ""
        return f"kernels: {_listed(kernels.counts) or 'none'}{along_cp}"


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.items())
