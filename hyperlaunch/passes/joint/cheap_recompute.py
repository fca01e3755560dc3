"""Tag the pointwise results that backward can recompute inside its own fused kernels, rather than keep.

a = silu(g); y = a * u; ...; du = dy * a          ...; du = dy * silu(g)     (g is kept anyway)
"""

from torch.fx import Node

from hyperlaunch.graph.analysis.saved import (
    is_forward,
    is_recomputed,
    is_weight,
    leaves_its_unit,
    saved_values,
    trace_back,
)
from hyperlaunch.graph.ir.effects import Effect, effect
from hyperlaunch.graph.ir.op_table import is_compute_bound, is_pointwise
from hyperlaunch.graph.ir.step import StepGraph, When, label, num_bytes, relabel
from hyperlaunch.passes.base import GraphPass


class CheapRecompute(GraphPass):
    name = "cheap_recompute"
    requires = ("differentiate",)

    def run(self, step: StepGraph) -> str:
        saved = set(saved_values(step.nodes()))
        spared = 0
        for node in step.nodes():
            if node not in saved or not _is_cheap(node) or _feeds_backward_matmul(node):
                continue
            saved.remove(node)
            chain, sources = trace_back(
                [node], lambda n: n not in saved and (is_recomputed(n) or _is_cheap(n))
            )
            added = [source for source in sources if is_forward(source) and source not in saved]
            gain = num_bytes(node) - sum(num_bytes(source) for source in added if not is_weight(source))
            if gain <= 0:
                saved.add(node)
                continue
            for link in chain:
                relabel(link, recompute=True)
            saved.update(added)
            spared += gain
        return f"{spared / 2**20:.1f} MiB less kept for backward"


def _is_cheap(node: Node) -> bool:
    is_plain = is_forward(node) and effect(node) is Effect.PURE and label(node).when is When.EVERY
    return is_plain and is_pointwise(node) and not is_weight(node) and not leaves_its_unit(node)


def _feeds_backward_matmul(node: Node) -> bool:
    """A matmul needs its operand in memory, so recomputing that would cost a kernel."""
    return any(
        _feeds_backward_matmul(user)
        if effect(user) is Effect.VIEW
        else is_compute_bound(user) and not is_forward(user)
        for user in node.users
    )
