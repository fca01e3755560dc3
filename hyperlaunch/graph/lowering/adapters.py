"""A frozen linear layer with its adapters, as one op with its own backward.

The thin matmuls write their updates into the result, and the large one adds to that. It is bound by
arithmetic, so the sum costs no time, and no update is a tensor of its own.
"""

from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.graph.ir.regions import IN_REGIONS


def _adapted_product(x: Tensor, weight: Tensor, lows: list[Tensor], ups: list[Tensor]) -> Tensor:
    result = x.new_empty((len(x), len(weight)))
    for part, low, up in zip(result.split([len(up) for up in ups], 1), lows, ups, strict=True):
        torch.mm(low, up.T, out=part)
    return result.addmm_(x, weight.T)


# x @ weight.T + cat([low @ up.T for each adapter], 1), for x of [tokens, inputs] and lows of [tokens, rank].
adapted_product = define_kernel(
    "adapted_product",
    "(Tensor x, Tensor weight, Tensor[] lows, Tensor[] ups) -> Tensor",
    _adapted_product,
    lambda x, weight, *_: x.new_empty((len(x), len(weight))),
)
IN_REGIONS[adapted_product] = adapted_product


def adapted_linear(x: Tensor, weight: Tensor, lows: list[Tensor], ups: list[Tensor]) -> Tensor:
    """The target of a node, until `differentiate` records what it does. The weight gets no gradient."""
    rows = [each.reshape(-1, each.shape[-1]) for each in (x, *lows)]
    return _AdaptedProduct.apply(rows[0], weight, *rows[1:], *ups).view(*x.shape[:-1], -1)


class _AdaptedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *factors: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *factors)
        return adapted_product(x, weight, *_halves(factors))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        """`dce` drops the gradients that nothing needs."""
        weight, (lows, ups) = ctx.saved_tensors[0], _halves(ctx.saved_tensors[1:])
        parts = gradient.split_with_sizes([len(up) for up in ups], 1) if ups[1:] else [gradient]
        of_ups = [part.T @ low for part, low in zip(parts, lows, strict=True)]
        of_lows = [part @ up for part, up in zip(parts, ups, strict=True)]
        return gradient @ weight if ctx.needs_input_grad[0] else None, None, *of_lows, *of_ups


def _halves(factors: Any) -> tuple[list[Tensor], list[Tensor]]:
    return list(factors[: len(factors) // 2]), list(factors[len(factors) // 2 :])
