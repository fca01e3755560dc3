"""The graph's ops for quantized weights and for Float8 matmuls. In a region, Inductor fuses each."""

from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import SCALED_MM
from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.graph.ir.regions import IN_REGIONS
from hyperlaunch.nn.quantized import Packing

FLOAT8 = torch.float8_e4m3fn
_EXPONENT, _MANTISSA = 0x7F800000, 0x007FFFFF  # the bits of an fp32 number

expand_weight = define_kernel(
    "expand_weight",
    "(Tensor words, Tensor table, ScalarType dtype, str kind, int num_columns, int run, int scale_bits) "
    "-> Tensor",
    lambda words, table, dtype, *packing: Packing(*packing).expand_in_parts(words, table, dtype),
    lambda words, table, dtype, kind, size, *_: words.new_empty((*words.shape[:-1], size), dtype=dtype),
)
IN_REGIONS[expand_weight] = lambda words, table, dtype, *packing: Packing(*packing).expand(
    words, table, dtype
)


def rows_in_float8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row. That is a power of two, so it rounds nothing itself."""
    least = x.float().abs().amax(1, keepdim=True) / torch.finfo(FLOAT8).max
    scales = ((least.view(torch.int32) + _MANTISSA) & _EXPONENT).view(torch.float32).clamp(min=2.0**-100)
    return (x / scales).to(FLOAT8, memory_format=torch.contiguous_format), scales.contiguous()


def _weight_in_float8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A master weight is rounded to bf16 first, so a shard gives what the gathered weight would."""
    if weight.dtype == torch.float32:  # By its bits, since Inductor would drop a cast there and back.
        bits = weight.view(torch.int32)
        weight = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).view(torch.float32)
    return rows_in_float8(weight)


weight_in_float8 = define_kernel(
    "weight_in_float8",
    "(Tensor weight) -> (Tensor, Tensor)",
    _weight_in_float8,
    lambda x: (x.new_empty(x.shape, dtype=FLOAT8), x.new_empty((len(x), 1), dtype=torch.float32)),
)
IN_REGIONS[weight_in_float8] = _weight_in_float8


def float8_linear(x: Tensor, weight: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """The target of a node, until `differentiate` records what it does. Only its gradient needs `weight`."""
    return _Float8Linear.apply(x, weight, codes, scales)


class _Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, codes, scales)
        return _product(rows_in_float8(x), (codes, scales), is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (x, codes, scales), of_x, of_weight = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            # The weight's scales run along the dim that is summed here, so they go into the other factor.
            turned = codes.T.contiguous(), scales.new_ones((codes.shape[1], 1))
            of_x = _product(rows_in_float8(gradient * scales.T), turned)
        if ctx.needs_input_grad[1]:
            of_weight = _product(rows_in_float8(gradient.T), rows_in_float8(x.T))
        return of_x, of_weight, None, None


def _product(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor], is_forward: bool = False) -> Tensor:
    """left @ right.T. Gradients are summed in full precision."""
    scales = left[1], right[1].view(1, -1)
    return SCALED_MM(left[0], right[0].T, *scales, out_dtype=torch.bfloat16, use_fast_accum=is_forward)
