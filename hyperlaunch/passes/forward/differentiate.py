"""Turn the forward graph into one graph of forward, loss and backward, in torch's basic ops.

    add_loss(cross_entropy(f(w), labels))          ...; add_loss(loss); ...; set_gradient(dw, "w")

The loss is the sum of all `add_loss` terms over the global batch, divided by its number of counted tokens.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.loss_terms import CROSS_ENTROPIES, is_whole_term
from hyperlaunch.graph.capture.mutations import remove_mutations
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import (
    Label,
    Phase,
    StepGraph,
    When,
    label,
    reorder,
    state_name,
    tensors,
    value,
)
from hyperlaunch.graph.lowering import loss
from hyperlaunch.graph.lowering.attention import SDPA, AttentionLowering
from hyperlaunch.passes.base import GraphPass


class Differentiate(GraphPass):
    name = "differentiate"

    def run(self, step: StepGraph) -> str:
        tracer = _Tracer(step)
        try:
            tracer.trace()
        except (LookupError, NotImplementedError, RuntimeError) as error:
            place, reason = tracer.recorder.label, str(error).strip().partition("\n")[0]
            raise InputError(
                f"{place.source or 'The model'}: the {place.phase} of this line can't be captured: {reason}. "
                "Write it with other ops."
            ) from error
        remove_mutations(step)
        return f"{sum(label(node).phase == 'backward' for node in step.nodes())} nodes in backward"


class _Tracer:
    def __init__(self, step: StepGraph) -> None:
        self.step, self.target = step, step.target
        self.recorder = Recorder(step)
        self.attention = AttentionLowering(step.target, self.recorder.on_host)
        self.leaves: list[tuple[str, Tensor, Label]] = []
        self.seeds: list[tuple[Tensor, Tensor]] = []
        self.labelled: set[Any] = set()

    def trace(self) -> None:
        forward, recorder, training = self.step.graph, self.recorder, self.target.training
        # These open backward, so all that other terms compute must come before them.
        reorder(forward, [x for node in forward.nodes if is_whole_term(node) for x in (node, *node.users)])
        with (
            recorder.recording(autograd=True),
            torch.autograd.set_multithreading_enabled(False),
            torch.set_grad_enabled(training),
            torch.backends.mkldnn.flags(False, None, None, None),  # its RNN kernels need autograd at run time
        ):
            recorder.replay(forward, self._visit)
            if not training:
                return
            if not self.seeds:
                raise InputError("No trainable parameter affects the loss. Freeze less of the model.")
            outputs, cotangents = zip(*self.seeds, strict=True)
            leaves = [leaf for _, leaf, _ in self.leaves]
            gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
            for (name, _, used_at), gradient in zip(self.leaves, gradients, strict=True):
                if gradient is not None:
                    source = recorder.node(gradient)
                    # The gradient of `x + p` may be the very tensor that the next virtual stage sends back.
                    is_elsewhere = label(source).virtual_stage != used_at.virtual_stage
                    recorder.label = replace(used_at, phase=Phase.BACKWARD) if is_elsewhere else label(source)
                    ops.set_gradient(gradient, name)
                    source.append(next(iter(reversed(recorder.graph.nodes))))

    def _visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        if name := state_name(node):
            leaf = self.recorder.input(node.meta["input"], value(node).shape, value(node).dtype, fresh=True)
            if self.target.training and self.step.state[name].trainable:
                self.leaves.append((name, leaf.requires_grad_(), label(next(iter(node.users), node))))
            return leaf
        if is_whole_term(node):
            return self._whole_term(node, args)
        if node.target is ops.add_loss and is_whole_term(first_input(node)):
            return None
        if node.op == "placeholder":
            return self.recorder.run(node, args, kwargs)
        written_out = {
            ops.attend: self.attention,
            SDPA: self.attention.sdpa,
            ops.add_loss: self._added_term,
            **dict.fromkeys(CROSS_ENTROPIES, partial(self._part_of_a_term, node)),
        }
        function: Any = written_out.get(node.target, node.target)
        result = function(*args, **kwargs)
        self._label_backward(result, replace(label(node), phase=Phase.BACKWARD, recompute=False))
        return result

    def _label_backward(self, result: Any, place: Label) -> None:
        pending = [x.grad_fn for x in tensors(result)]
        while pending:
            function = pending.pop()
            if function is not None and function not in self.labelled:
                self.labelled.add(function)
                function.register_prehook(partial(self._enter, place))
                pending += [earlier for earlier, _ in function.next_functions]

    def _enter(self, place: Label, _gradients: Any) -> None:
        self.recorder.label = place

    def _whole_term(self, node: Node, args: Any) -> None:
        """The loss opens backward: forward then keeps neither logits nor their gradient."""
        count = None
        if self.target.training:
            self.recorder.label = replace(label(node), phase=Phase.BACKWARD)
            count = self._num_tokens().clamp(min=1)
        total, gradients = self._cross_entropy(node, args, count)
        ops.add_loss(total)
        self.seeds += gradients

    def _added_term(self, x: Tensor) -> Tensor | None:
        term = x.float().sum()
        ops.add_loss(term.detach())
        if not term.requires_grad:
            return None
        mean = term / self._num_tokens().clamp(min=1)
        self.seeds.append((mean, self.recorder.constant(np.float32(1))))
        return mean

    def _part_of_a_term(self, node: Node, *args: Any) -> Tensor:
        """A cross entropy that a pass computes with. Adding zeros gives it its gradient."""
        one = torch.ones((), device=self.target.device) if self.target.training else None
        total, gradients = self._cross_entropy(node, args, one)
        return total + sum(((x - x.detach()) * gradient).sum() for x, gradient in gradients)

    @torch.no_grad()
    def _cross_entropy(
        self, node: Node, args: Any, divisor: Tensor | None
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """This rank's share, and each operand that learns with its gradient over `divisor`."""
        is_chunked = node.target is ops.chunked_cross_entropy
        *operands, labels, columns, share = args[:5] if is_chunked else args
        # A sharded vocabulary gives each rank the whole gradient of its own columns.
        scale = None if divisor is None else (share if columns is None else 1.0) / divisor
        lower: Any = (
            partial(loss.chunked_cross_entropy, num_chunks=args[5]) if is_chunked else loss.cross_entropy
        )
        total, *gradients = lower(*operands, labels, columns, self.target.mesh.tp, scale)
        return total * share, [(x, dx) for x, dx in zip(operands, gradients, strict=True) if x.requires_grad]

    def _num_tokens(self) -> Tensor:
        before = self.recorder.label
        self.recorder.label = replace(before, when=self.target.once(When.FIRST))
        mesh = self.target.mesh
        count = ops.all_reduce(self.recorder.feed("num_tokens"), *ops.group(mesh, mesh.batch_axes), "sum")
        self.recorder.label = before
        return count
