"""The short causal convolution, as a sum of shifted copies.

It is plain tensor code, so Inductor fuses it with what splits and normalizes its result. Backward keeps no
shifted copy.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.graph.ir.ops import define_kernel

aten = torch.ops.aten


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, positions: Tensor | None, has_branches: bool
) -> Tensor:
    """The target of a node, until `differentiate` records what it does."""
    taps = weight.T.to(torch.promote_types(x.dtype, torch.float32))  # [width, channels]
    if positions is not None and has_branches:
        earlier: _Neighbours | _Ancestors = _Ancestors(positions, len(taps))
    else:
        earlier = _Neighbours(positions, len(taps))
    total = _Convolution.apply(x, taps, bias, earlier)
    return F.silu(total) if silu else total


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, earlier: Any) -> Tensor:
        ctx.earlier = earlier
        ctx.save_for_backward(x, taps, bias)
        total = x * taps[-1]
        for distance in range(1, len(taps)):
            total = torch.addcmul(total, earlier.take(x, distance), taps[-1 - distance])
        return (total if bias is None else total + bias).to(x.dtype).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (x, taps, bias), earlier = ctx.saved_tensors, ctx.earlier
        narrow = taps.to(x.dtype)  # Inductor would store a sum this long in its own type, and cast it later.
        of_x = gradient * narrow[-1]
        for distance in range(1, len(taps)):
            of_x = torch.addcmul(of_x, earlier.give_back(gradient, distance), narrow[-1 - distance])
        of_taps = of_bias = None
        if ctx.needs_input_grad[1]:
            read = [*(earlier.take(x, distance) for distance in range(len(taps) - 1, 0, -1)), x]
            of_taps = torch.stack([(gradient.to(taps.dtype) * each).sum((0, 1)) for each in read])
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum((0, 1), dtype=taps.dtype).to(bias.dtype)
        return of_x, of_taps, of_bias, None


class _Neighbours:
    """`take` gives each token the one that is `distance` before it in its document, or zeros."""

    def __init__(self, positions: Tensor | None, width: int) -> None:
        self._reaches: dict[int, Tensor] = {}  # by distance, [rows, tokens, 1]
        for distance in range(1, width) if positions is not None else ():
            goes_on = _shifted(positions[..., None], distance - 1) != 0  # type: ignore[index]
            self._reaches[distance] = goes_on & self._reaches[distance - 1] if distance > 1 else goes_on

    def take(self, x: Tensor, distance: int) -> Tensor:
        return self._masked(_shifted(x, distance), distance)

    def give_back(self, x: Tensor, distance: int) -> Tensor:
        """The adjoint of `take`."""
        return F.pad(self._masked(x, distance), (0, 0, 0, distance))[:, distance:]

    def _masked(self, x: Tensor, distance: int) -> Tensor:
        return x.where(self._reaches[distance], 0) if self._reaches else x


def _shifted(x: Tensor, distance: int) -> Tensor:
    return F.pad(x, (0, 0, distance, 0))[:, : x.shape[1]]


class _Ancestors:
    """The same where documents branch, so that several tokens may follow one."""

    def __init__(self, positions: Tensor, width: int) -> None:
        self._positions, self._places = positions[..., None], ancestors(positions, width - 1)

    def take(self, x: Tensor, distance: int) -> Tensor:
        rows = F.embedding(self._places[distance - 1], x.flatten(0, 1))
        return rows.where(self._positions >= distance, 0)

    def give_back(self, x: Tensor, distance: int) -> Tensor:
        """An embedding's backward adds its rows in a fixed order, which `index_add` on a GPU does not."""
        rows, places = x.where(self._positions >= distance, 0), self._places[distance - 1]
        return aten.embedding_dense_backward(rows, places, places.numel(), -1, False).view(x.shape)


def _ancestors(positions: Tensor, count: int) -> Tensor:
    """[count, rows, tokens]: the nearest earlier place whose position is 1, 2, ... less than a token's."""
    places = torch.arange(positions.numel(), device=positions.device)
    keys = positions.flatten() * len(places) + places
    in_order, order = keys.sort()
    distances = torch.arange(1, count + 1, device=positions.device)[:, None]
    found = order[(torch.searchsorted(in_order, keys - distances * len(places)) - 1).clamp(min=0)]
    return found.where(positions.flatten() >= distances, places).view(count, *positions.shape)


ancestors = define_kernel(
    "ancestors",
    "(Tensor positions, int count) -> Tensor",
    _ancestors,
    lambda positions, count: positions.new_empty((count, *positions.shape), dtype=torch.int64),
)
