"""Matmuls that write fp32, and matmuls that leave out the rows of tokens which are not counted."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.regions import IN_REGIONS

_ROWS_AT_ONCE = 64  # Kernels work in tiles, and choose one for each size that they meet.


def _wide_product(a: Tensor, b: Tensor) -> Tensor:
    """CPUs have no such kernel, and get here only where a test runs a GPU's program."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


wide_product = ops.define_kernel(
    "wide_product",
    "(Tensor a, Tensor b) -> Tensor",
    _wide_product,
    lambda a, b: a.new_empty((len(a), b.shape[1]), dtype=torch.float32),
)
IN_REGIONS[wide_product] = _wide_product


def add_product(
    total: Tensor | None,
    a: Tensor,
    b: Tensor,
    count: Tensor | None = None,
    start: int = 0,
    is_wide: bool = False,
) -> Tensor:
    """Runs `ops.add_product`."""
    if count is not None:
        num_rows = max(num_counted(count, start), total is None)
        if total is not None and not num_rows:
            return total
        a, b = a[:, :num_rows], b[:num_rows]
    if not is_wide or a.dtype == torch.float32:
        return a @ b if total is None else total.addmm_(a, b)
    if total is None:
        return _wide_product(a, b)
    if not a.is_cuda:
        return total.add_(_wide_product(a, b))
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def _counted_product(a: Tensor, b: Tensor, count: Tensor, start: int) -> Tensor:
    result, num_rows = a.new_empty((len(a), b.shape[1])), num_counted(count, start)
    torch.mm(a[:num_rows], b, out=result[:num_rows])
    result[num_rows:].zero_()
    return result


def num_counted(count: Tensor, start: int) -> int:
    num_rows = max(int(count) - start, 0)
    return num_rows + -num_rows % _ROWS_AT_ONCE


def _count_labels(labels: Tensor, places: Tensor | None) -> Tensor:
    return ((labels if places is None else labels[:, places[places < labels.shape[1]]]) >= 0).sum()


# a @ b, where the rows from `count - start` on may be zeros instead.
counted_product = ops.define_kernel(
    "counted_product",
    "(Tensor a, Tensor b, Tensor count, int start) -> Tensor",
    _counted_product,
    lambda a, b, *_: a.new_empty((len(a), b.shape[1])),
)
# On the host: the counted labels at these places of each sequence. A place past the end is padding.
count_labels = ops.define_kernel(
    "count_labels", "(Tensor labels, Tensor? places) -> Tensor", _count_labels, lambda x, _: x.new_empty(())
)


class Chunk(NamedTuple):
    """The matmuls of the rows from `start` on, in an order that has the counted tokens first."""

    num_counted: Tensor | None
    start: int

    def times(self, rows: Tensor, matrix: Tensor) -> Tensor:
        return rows @ matrix if self.num_counted is None else counted_product(rows, matrix, *self)

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self.times(rows, weight.T)
        return product if bias is None else product + bias

    def add_product(self, total: Tensor | None, a: Tensor, b: Tensor) -> Any:
        return ops.add_product(total, a, b, *self)


class CountedFirst:
    """Moves the rows of the counted tokens to the front, and back. Without a `count` they stay."""

    def __init__(self, labels: Tensor, count: Tensor | None) -> None:
        self._places = None
        if count is not None:
            is_counted, numbers = labels.flatten() >= 0, torch.arange(labels.numel(), device=labels.device)
            so_far = is_counted.cumsum(0)
            self._places = torch.where(is_counted, so_far - 1, so_far[-1] + numbers - so_far)
            self._order = numbers.scatter(0, self._places, numbers)

    def sort(self, rows: Tensor) -> Tensor:
        return rows if self._places is None else rows.index_select(0, self._order)

    def restore(self, rows: Tensor) -> Tensor:
        return rows if self._places is None else rows.index_select(0, self._places)
