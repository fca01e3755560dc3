"""A Triton kernel for the tests of the stand-in. CPU builds of torch cannot import this."""

import triton
import triton.language as tl


@triton.jit
def square(result, x, size: tl.constexpr):
    """`x` is rounded to the result's type, and squared in that."""
    places = tl.arange(0, size)
    rounded = tl.load(x + places).to(result.dtype.element_ty)
    tl.store(result + places, rounded * rounded)
