"""Run the graph on tensors whose strides are not those that capture saw.

A fake tensor only predicts its strides. A real kernel may choose others, and so may the ops that Inductor
puts in a kernel's place. Most ops take any strides. The few that do not get a copy, and only where they
would otherwise fail.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import UNSAFE_VIEW

aten = torch.ops.aten

# A reshape is a view wherever the strides allow one.
AS_RESHAPE: dict[Any, Any] = dict.fromkeys((aten.view.default, UNSAFE_VIEW), aten.reshape.default)
READS_STRIDES = (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype)


def with_strides_of(likes: Sequence[Tensor], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which gets its first arguments laid out as `likes`."""
    strides = [like.stride() for like in likes]

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_with_strides, args, strides), *args[len(strides) :], **kwargs)

    return call


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    if x.stride() == strides:
        return x
    if all(
        size <= 1 or own == wanted for size, own, wanted in zip(x.shape, x.stride(), strides, strict=True)
    ):
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)
