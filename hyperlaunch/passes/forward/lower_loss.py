"""Write out each term of the loss, and say where backward begins.

    add_loss(cross_entropy(logits, labels))       ...; add_loss(total); backward_from(logits, its gradient)
    add_loss(x)                                   add_loss(sum(x)); backward_from(sum(x) / tokens, 1)

A term is a sum over the global batch, divided by the count that it names, or else by the counted tokens. A
cross entropy is computed together with its gradient, in backward, so forward keeps neither that nor the
logits. Where the output layer is part of the loss, its matmuls leave out the tokens that are not counted.
In fp16, every gradient is multiplied by the loss scale before it is first rounded.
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
from hyperlaunch.graph.ir.step import InputKind, Phase, StepGraph, TermSpec, When, label, reorder
from hyperlaunch.graph.lowering import loss
from hyperlaunch.graph.lowering.matmuls import Chunk, count_labels
from hyperlaunch.graph.lowering.token_scores import Scoring, token_scores
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten


class LowerLoss(GraphPass):
    name = "lower_loss"

    def run(self, step: StepGraph) -> str:
        graph, lowering = step.graph, _LossLowering(step)
        entropies = [node for node in graph.nodes if node.target in CROSS_ENTROPIES]
        whole, added = [node for node in entropies if is_whole_term(node)], added_terms(graph)
        for node in entropies:
            if node not in whole:
                lowering.expander.expand(node, partial(lowering.part_of_a_term, node))
        for node in graph.find_nodes(op="call_function", target=ops.token_scores):
            lowering.expander.expand(node, lowering.token_scores)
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
        self._early_divisors: dict[str, Tensor] = {}
        self._on_cpu = self.target.hardware.device == "cpu"

    def whole_term(self, node: Node, *args: Any) -> None:
        """A cross entropy that is only added to the loss."""
        divisor = None
        if self.target.training:
            self.expander.label = replace(self.expander.label, phase=Phase.BACKWARD)
            divisor = self._divisor(self.step.counts[0])
        total, gradients = self._cross_entropy(node, args, divisor)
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

    def token_scores(
        self, own: Any, teacher: Any, labels: Tensor, columns: Any, kinds: Any, *rest: Any
    ) -> Any:
        temperature, forms, num_chunks = rest
        num_shards = self.target.mesh.tp
        scoring = Scoring(tuple(kinds), temperature, tuple(forms), num_chunks, num_shards, self._on_cpu)
        count = self._count_on_host(labels) if forms else None
        arguments = scoring, list(own), list(teacher), labels, columns, count
        shape = (*labels.shape, len(kinds))
        return self.expander.opaque(token_scores, arguments, {}, lambda: labels.new_empty(shape).float())

    def added_term(self, x: Tensor, name: str = "") -> None:
        spec = self.step.terms[name] if name else TermSpec(self.step.counts[0], 1.0)
        term = x if name else x.float().sum()
        ops.add_loss(term.detach(), name)
        if self.target.training and spec.weight and self._learns(x):
            divisor = self._early_divisor if label(self.expander.node(x)).block else self._divisor
            mean = (term / divisor(spec.count)).float()
            ops.backward_from(mean, self.expander.constant(np.float32(spec.weight / spec.num_layers)))

    def _cross_entropy(self, node: Node, args: Any, divisor: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """This rank's share, and with `divisor` the gradients of the leading arguments divided by that."""
        # Logits that need no chunks are few, and a region takes them in with the ops around them.
        is_apart = self._on_cpu and not self.target.config.has_regions
        lower: Any = partial(loss.cross_entropy, on_cpu=Chunk(None, 0) if is_apart else None)
        if node.target is ops.chunked_cross_entropy:
            *args, num_chunks, gain, cap = args
            count = self._count_on_host(self.expander.tensor(node.args[3]))
            lower = partial(
                loss.chunked_cross_entropy,
                num_chunks=num_chunks,
                gain=gain,
                cap=cap,
                count=count,
                on_cpu=self._on_cpu,
            )
        *operands, labels, columns, share = args
        # A sharded vocabulary gives each rank the whole gradient of its own columns.
        scale = None if divisor is None else (share if columns is None else 1.0) / divisor
        total, *gradients = lower(*operands, labels, columns, self.target.mesh.tp, scale)
        return total * share, [x for x in gradients if x is not None]

    def _count_on_host(self, labels: Tensor) -> Tensor | None:
        """None where the host cannot tell how many count, or where a replayed graph could not ask it."""
        node: Any = self.expander.node(labels)
        places = None
        if node.target is aten.index_select.default and node.args[1] == 1:  # this rank's part along cp
            node, places = node.args[0], node.args[2]
            if node.target is aten.pad.default and list(node.args[1]) == [0, 1] and (node.args[-1] or 0) < 0:
                node = node.args[0]
        sources = [x.meta.get("input") for x in (node, places) if x is not None]
        is_known = [x and x.kind for x in sources] == [InputKind.FEED, InputKind.CONSTANT][: len(sources)]
        if not is_known or self.target.config.inductor.cuda_graphs:
            return None
        return count_labels(*(x and self.expander.on_host(self.expander.tensor(x)) for x in (node, places)))

    def _early_divisor(self, name: str) -> Tensor:
        """One that the blocks share, so that each stays the same region."""
        if name not in self._early_divisors:
            with self.expander.at_the_start():
                self._early_divisors[name] = self._divisor(name)
        return self._early_divisors[name]

    def _divisor(self, name: str) -> Tensor:
        """For gradients: the count of the global batch, which is at least 1, over any loss scale."""
        mesh, before = self.target.mesh, self.expander.label
        self.expander.label = replace(before, when=self.target.once(When.FIRST))
        count = ops.all_reduce(
            self.expander.feed(f"count of {name}"), *ops.group(mesh, mesh.batch_axes), "sum"
        )
        self.expander.label = before
        count = count.clamp(min=1)
        return count / self.expander.loss_scale() if self.target.scales_loss else count

    def _learns(self, x: Tensor) -> bool:
        sources, _ = trace_back([self.expander.node(x)], lambda _: True)
        return any(map(self.step.learns, sources))
