"""The ops whose work depends on a rank's place along some axes. Each function takes that place first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir import ops


def _own_rows(place: int, x: Tensor, axes: str, size: int) -> Tensor:
    count = len(x) // size
    return x.narrow(0, place * count, count).clone(memory_format=torch.contiguous_format)


def _spread_rows(place: int, x: Tensor, axes: str, size: int) -> Tensor:
    whole = x.new_zeros((size * len(x), *x.shape[1:]))
    whole.narrow(0, place * len(x), len(x)).copy_(x)
    return whole


def _put_product(
    place: int, total: Tensor | None, x: Tensor, matrix: Tensor, axes: str, size: int, shift: int
) -> Tensor:
    total = x.new_empty((len(x), size, x.shape[1], matrix.shape[1])) if total is None else total
    _multiply(x, matrix, total[:, (place + shift) % size])
    return total


def _product_for(place: int, x: Tensor, matrix: Tensor, axes: str, size: int, shift: int) -> Tensor:
    return _multiply(x[:, (place + shift) % size], matrix, x.new_empty((len(x), x.shape[2], matrix.shape[1])))


def _multiply(x: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
    """A batched matmul takes any stride between sequences, so nothing is copied."""
    return torch.bmm(x, matrix.expand(len(x), -1, -1), out=out)


def _in_rank_order(place: int, parts: list[Tensor], axes: str, size: int) -> Tensor:
    return torch.cat([parts[(other - place) % size] for other in range(size)]).contiguous()


BY_PLACE: dict[Any, Callable[..., Tensor]] = {
    ops.own_rows: _own_rows,
    ops.spread_rows: _spread_rows,
    ops.put_product: _put_product,
    ops.product_for: _product_for,
    ops.in_rank_order: _in_rank_order,
}
