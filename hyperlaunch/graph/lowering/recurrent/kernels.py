"""Run a recurrent op by its plain form, with a backward that autograd derives."""

from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import tree_leaves
from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.nn.recurrent import plain


def _call(name: str, inputs: list[Tensor], form: list[float], positions: Tensor | None, depth: int) -> Tensor:
    no_bias = [None] * (name == "causal_conv" and len(inputs) == 2)
    return getattr(plain, name)(*inputs, *no_bias, *form, positions, depth)


def _gradients(gradient: Tensor, name: str, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    _, backward = torch.func.vjp(lambda *given: _call(name, list(given), *rest), *inputs)[:2]
    return [x.contiguous() for x in backward(gradient)]


_ARGUMENTS = "str name, Tensor[] inputs, float[] form, Tensor? positions, int depth"
_forward = define_kernel(
    "plain_recurrence",
    f"({_ARGUMENTS}) -> Tensor",
    _call,
    lambda name, inputs, *_: inputs[0].new_empty(inputs[2 * (name == "gated_delta_rule")].shape),
)
_backward = define_kernel(
    "plain_recurrence_backward",
    f"(Tensor gradient, {_ARGUMENTS}) -> Tensor[]",
    _gradients,
    lambda gradient, name, inputs, *_: [x.new_empty(x.shape) for x in inputs],
)


def _remember(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.arguments = inputs


def _differentiate(ctx: Any, gradient: Tensor) -> Any:
    return None, _backward(gradient, *ctx.arguments), None if ctx.arguments[2] else [], None, None


torch.library.register_autograd(_forward, _differentiate, setup_context=_remember)


def run(op: Any, *args: Any) -> Tensor:
    """What `op` gives for a whole sequence, in a form that autograd can follow. `args` end with `depth`."""
    *given, positions, depth = args
    inputs = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
    form = [float(x) for x in given if isinstance(x, bool | float)]
    return _forward(op.__name__.partition(".")[0], inputs, form, positions, depth)
