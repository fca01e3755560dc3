"""The ops that capture does not record as they were called."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from hyperlaunch.compat import UNSAFE_VIEW, apply_autograd_function, is_in_autograd_function, tree_map_only
from hyperlaunch.errors import CannotCapture
from hyperlaunch.graph.capture.attention import written_out
from hyperlaunch.graph.ir.op_table import rule_of
from hyperlaunch.graph.ir.recorder import Recorder
from hyperlaunch.graph.ir.source import running_line
from hyperlaunch.graph.ir.step import PLACES, StepGraph, named_arguments, tensors
from hyperlaunch.graph.lowering.dropout import dropout
from hyperlaunch.graph.lowering.random_bits import RandomBits
from hyperlaunch.graph.lowering.random_ops import Draw, draw, has_formula, key_name
from hyperlaunch.nn.flex import FlexCall

aten = torch.ops.aten
# torch writes these with `bernoulli_`.
_OTHER_DROPOUTS = {"feature_dropout", "alpha_dropout", "feature_alpha_dropout"}


class CaptureRecorder(Recorder):
    """`known` has each draw's shape in uncut rows, and where the batch stands in it: by default first."""

    def __init__(self, step: StepGraph, known: Sequence[Draw] = ()) -> None:
        super().__init__(step)
        self.draws: list[Draw] = []
        self._known, self._source_ending = known, ""
        self._written_out: dict[Any, Callable[..., Tensor]] = {
            aten.dropout.default: self._dropout,
            aten.dropout_.default: lambda self_, p, train: self_.copy_(self._dropout(self_, p, train)),
            aten.rms_norm.default: _rms_norm,
            # Later passes change strides, and a reshape works on any.
            aten.view.default: aten.reshape.default,
            UNSAFE_VIEW: aten.reshape.default,
            aten.view_as.default: lambda x, other: x.reshape(other.shape),
        }

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if (source := running_line() + self._source_ending) != self.label.source:
            self.label = replace(self.label, source=source)
        name = func.__name__.partition(".")[0]
        if is_in_autograd_function():
            raise CannotCapture(
                f"{self.label.source}: this autograd.Function is called through a stored `apply`, "
                "which hides its backward from capture in this torch. "
                "Write MyFunction.apply(...) where it is called."
            )
        if func in self._written_out:
            with self:
                return self._written_out[func](*args, **kwargs)
        if func is aten.repeat.default and (num_added := len(args[1]) - args[0].dim()) > 0:
            with self:  # Its rule needs a result that has the dims of its operand.
                return args[0][(None,) * num_added].repeat(args[1])
        if name.removesuffix("_") in _OTHER_DROPOUTS:
            with self:
                return func.decompose(*args, **kwargs)
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise CannotCapture(
                f"{self.label.source}: {name} is given a generator, whose state no checkpoint holds and no "
                "two layouts share. Remove generator=, and run.seed decides the numbers. For numbers that "
                "never change, draw them in __init__, into a buffer."
            )
        if has_formula(func, args, kwargs):
            return self._draw(func, name, args, kwargs)
        if rule_of(func).needs_one_dtype:  # an fp32 buffer may have promoted a bf16 activation
            args, kwargs = self._in_one_type(args, kwargs)
        if (
            func is aten.scaled_dot_product_attention.default
            and (call := named_arguments(func, args, kwargs))["dropout_p"]
        ):
            with self:
                return written_out.sdpa_with_dropout(call, lambda x, p: self._dropout(x, p, True))
        if torch.Tag.inplace_view in getattr(func, "tags", ()):
            return self._reshape_in_place(func, name, args, kwargs)
        if not torch.is_grad_enabled() and name.endswith("_"):
            # A write that autograd would not see goes through a detached view, and is known by that.
            self.emit(aten.alias.default, (args[0],), {}, args[0])
            self._detach(args[0])
        if name in ("to", "contiguous", "type_as"):
            result = self.call(func, args, kwargs)
            if result is not args[0]:
                self.emit(func, args, kwargs, result)
        else:
            result = super().handle(func, args, kwargs)
        if not torch.is_grad_enabled():
            for x in tensors(result):
                if name.endswith("_") or not any(x is given for given in args):
                    self._detach(x)
        return result

    def _detach(self, x: Tensor) -> None:
        if x.is_floating_point():
            self.emit(aten.detach.default, (x,), {}, x)

    def call_function(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Record an autograd.Function as one node, so that its own backward is the one that runs."""
        if self._paused:
            return apply_autograd_function(function, *args, **kwargs)
        if function is CheckpointFunction:  # the recompute policy decides what is kept
            return args[0](*args[2:])
        self.label = replace(self.label, source=running_line())
        target = _applier(function)
        result = self.opaque(target, args, kwargs, lambda: target(*args, **kwargs))
        for x in [] if torch.is_grad_enabled() else tensors(result):
            self._detach(x)
        return result

    def _in_one_type(self, args: Any, kwargs: Any) -> Any:
        if len({x.dtype for x in tensors((args, kwargs)) if x.is_floating_point()}) < 2:
            return args, kwargs
        dtype = self.step.target.dtype
        with self:
            return tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
            )

    def _reshape_in_place(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        """`x.unsqueeze_(0)` makes the name x stand for a view of what it was."""
        node = self.node(args[0])
        node.meta["val"] = args[0].detach()
        result = func(*args, **kwargs)
        view = getattr(
            getattr(aten, name.removesuffix("_")),
            "int" if name == "transpose_" else func.__name__.partition(".")[2],
        )
        self.emit(view, (node, *args[1:]), kwargs, result)
        return result

    def _dropout(self, x: Tensor, p: float, train: bool) -> Tensor:
        if not train or not p:
            return x
        if p == 1:
            return x * 0
        return dropout(x, p, self._next_bits("dropout", x))

    def _draw(self, func: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        like = func(*args, **kwargs)
        with self:
            drawn = draw(func, args, kwargs, like, self._next_bits(name, like))
            return args[0].copy_(drawn) if name.endswith("_") else drawn

    def _next_bits(self, op: str, like: Tensor) -> RandomBits:
        number = len(self.draws)
        own = Draw(self.label.source, op, tuple(like.shape))
        known = self._known[number] if number < len(self._known) else own
        self.draws.append(replace(own, batch_dim=known.batch_dim))
        return RandomBits(self.feed(key_name(number)), self.feed(PLACES), known.batch_dim, known.shape)

    def flex_attention(self, call: FlexCall) -> Any:
        self._source_ending = written_out.FROM_FLEX
        results = written_out.flex_attention(call)
        self._source_ending = ""
        return results


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Written out, because torch decomposes it one way on CPUs and another on GPUs."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    normed = wide * torch.rsqrt(mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (normed if weight is None else normed * weight).to(x.dtype)


@cache
def _applier(function: Any) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return apply_autograd_function(function, *args, **kwargs)

    apply.__name__ = apply.__qualname__ = function.__name__
    return apply
