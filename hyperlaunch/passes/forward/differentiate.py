"""Turn the forward graph into one graph of forward, loss and backward, in torch's basic ops.

    y = f(w); backward_from(y, dy)          y = f(w); ...; set_gradient(dw, "w")

The forward graph is run again on fake tensors under autograd, and all that both directions do is recorded.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.errors import InputError
from hyperlaunch.graph.capture.mutations import remove_mutations
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.step import Label, Phase, StepGraph, label, state_name, tensors, value
from hyperlaunch.objectives.pictures import gradient_name, is_features
from hyperlaunch.passes.base import GraphPass


class Differentiate(GraphPass):
    name = "differentiate"
    requires = ("lower_attention", "lower_loss")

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
        self.leaves: list[tuple[tuple[str, ...], Tensor, Label]] = []
        self.seeds: list[tuple[Tensor, Tensor]] = []
        self.labelled: set[Any] = set()

    def trace(self) -> None:
        forward, recorder, training = self.step.graph, self.recorder, self.target.training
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
            for (names, _, used_at), gradient in zip(self.leaves, gradients, strict=True):
                if gradient is not None:
                    self._set_gradients(names, gradient, used_at)

    def _set_gradients(self, names: tuple[str, ...], gradient: Tensor, used_at: Label) -> None:
        recorder, source = self.recorder, self.recorder.node(gradient)
        # The gradient of `x + p` may be the very tensor that the next virtual stage sends back.
        is_elsewhere = label(source).virtual_stage != used_at.virtual_stage
        recorder.label = replace(used_at, phase=Phase.BACKWARD) if is_elsewhere else label(source)
        total = recorder.feed(gradient_name(names[0])) if is_features(names[0]) else None
        with recorder.graph.inserting_before(source.next):
            if total is not None:
                ops.add_to_feed(total, gradient)
                return
            if self.target.unscales_in_the_graph:
                # An overflow becomes NaN, which a pass that clamps the gradient cannot hide.
                gradient = (gradient.float() / recorder.loss_scale()).nan_to_num(math.nan, math.nan, math.nan)
            parts = gradient.split_with_sizes(self.step.rows_of(names)) if names[1:] else [gradient]
            for name, part in zip(names, parts, strict=True):
                ops.set_gradient(part, name)

    def _visit(self, node: Node, args: Any, kwargs: Any) -> Any:
        if state_name(node) or self.step.learns(node):
            leaf = self.recorder.input(node.meta["input"], value(node).shape, value(node).dtype, fresh=True)
            if self.target.training and self.step.learns(node):
                used_at = label(next(iter(node.users), node))
                self.leaves.append((node.meta["input"].names, leaf.requires_grad_(), used_at))
            return leaf
        if node.op == "placeholder":
            return self.recorder.run(node, args, kwargs)
        if node.target is ops.backward_from:
            if args[0].requires_grad:
                self.seeds.append(args)
            return None
        function: Any = node.target
        if label(node).phase is Phase.BACKWARD:  # a gradient that `lower_loss` has written out
            with torch.no_grad():
                return function(*args, **kwargs)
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
