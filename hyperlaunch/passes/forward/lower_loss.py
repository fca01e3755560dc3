"""Write out each term of the loss, and say where backward begins.

    add_loss(cross_entropy(logits, labels))       ...; add_loss(total); backward_from(logits, its gradient)
    add_loss(x)                                   add_loss(sum(x)); backward_from(sum(x) / tokens, 1)

The loss is the sum of all terms over the global batch, divided by its number of counted tokens. A cross
entropy is computed together with its gradient, in backward, so forward keeps neither that nor the logits.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.graph.analysis.loss_terms import CROSS_ENTROPIES, added_terms, is_whole_term
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.ir.step import Phase, StepGraph, When, reorder, state_name
from hyperlaunch.graph.lowering import loss
from hyperlaunch.passes.base import GraphPass


class LowerLoss(GraphPass):
    name = "lower_loss"

    def run(self, step: StepGraph) -> str:
        graph, lowering = step.graph, _LossLowering(step)
        entropies = [node for node in graph.nodes if node.target in CROSS_ENTROPIES]
        whole, added = [node for node in entropies if is_whole_term(node)], added_terms(graph)
        for node in entropies:
            if node not in whole:
                lowering.expander.expand(node, partial(lowering.part_of_a_term, node))
        for node in added:
            lowering.expander.expand(node, lowering.added_term)
        for node in whole:
            graph.erase_node(next(iter(node.users)))
            reorder(graph, [node])  # it opens backward, so all of forward must come before it
            lowering.expander.expand(node, partial(lowering.whole_term, node))
        return f"{len(whole) + len(added)} terms"


class _LossLowering:
    def __init__(self, step: StepGraph) -> None:
        self.step, self.target = step, step.target
        self.expander = NodeExpander(step)

    def whole_term(self, node: Node, *args: Any) -> None:
        """A cross entropy that is only added to the loss."""
        count = None
        if self.target.training:
            self.expander.label = replace(self.expander.label, phase=Phase.BACKWARD)
            count = self._num_tokens()
        total, gradients = self._cross_entropy(node, args, count)
        ops.add_loss(total)
        for x, gradient in zip(args, gradients, strict=False):
            ops.backward_from(x, gradient)

    def part_of_a_term(self, node: Node, *args: Any) -> Tensor:
        """A cross entropy that a user's pass computes with. Adding zeros gives it its gradient."""
        one = torch.ones((), device=self.target.device) if self.target.training else None
        detached = [x.detach() if isinstance(x, Tensor) else x for x in args]
        total, gradients = self._cross_entropy(node, detached, one)
        for x, gradient in zip(args, gradients, strict=False):
            if self._learns(x):
                total = total + ((x - x.detach()) * gradient).sum()
        return total

    def added_term(self, x: Tensor) -> None:
        term = x.float().sum()
        ops.add_loss(term.detach())
        if self.target.training and self._learns(x):
            ops.backward_from(term / self._num_tokens(), self.expander.constant(np.float32(1)))

    def _cross_entropy(self, node: Node, args: Any, divisor: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """This rank's share, and with `divisor` the gradients of the leading arguments divided by that."""
        lower: Any = loss.cross_entropy
        if node.target is ops.chunked_cross_entropy:
            *args, num_chunks, gain, cap = args
            lower = partial(loss.chunked_cross_entropy, num_chunks=num_chunks, gain=gain, cap=cap)
        *operands, labels, columns, share = args
        # A sharded vocabulary gives each rank the whole gradient of its own columns.
        scale = None if divisor is None else (share if columns is None else 1.0) / divisor
        total, *gradients = lower(*operands, labels, columns, self.target.mesh.tp, scale)
        return total * share, [x for x in gradients if x is not None]

    def _num_tokens(self) -> Tensor:
        """The counted tokens of the global batch, and at least 1."""
        mesh, before = self.target.mesh, self.expander.label
        self.expander.label = replace(before, when=self.target.once(When.FIRST))
        count = ops.all_reduce(self.expander.feed("num_tokens"), *ops.group(mesh, mesh.batch_axes), "sum")
        self.expander.label = before
        return count.clamp(min=1)

    def _learns(self, x: Tensor) -> bool:
        sources, _ = trace_back([self.expander.node(x)], lambda _: True)
        return any(self.step.state[name].trainable for name in map(state_name, sources) if name)
