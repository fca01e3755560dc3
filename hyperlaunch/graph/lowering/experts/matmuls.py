"""Multiply a window's rows by the matrices of their experts."""

import itertools
from importlib import import_module
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Matmuls(Protocol):
    def linear(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        """`weight` is [experts, outputs, inputs]."""

    def add_outer(self, total: Tensor | None, left: Tensor, right: Tensor, is_transposed: bool) -> Tensor:
        """`total` plus each expert's `left.T @ right`: the gradient of a weight, which it is laid out as."""


class GroupedMatmuls:
    """One kernel for all experts. `ends` stays on the device, and rows past its last are left unwritten."""

    def __init__(self, ends: Tensor, by_torch: bool) -> None:
        self._ends, self._by_torch = ends, by_torch
        self._triton = import_module(f"{__package__}.triton_matmuls")  # CPU builds of torch have no Triton

    def linear(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        assert out is None
        if self._by_torch:
            return F.grouped_mm(rows, weight.mT, offs=self._ends)
        return self._triton.linear(rows, weight, self._ends)

    def add_outer(self, total: Tensor | None, left: Tensor, right: Tensor, is_transposed: bool) -> Tensor:
        if is_transposed:
            return self.add_outer(None if total is None else total.mT, right, left, False).mT
        if total is not None or not self._by_torch:
            return self._triton.add_outer(total, left, right, self._ends)
        total = F.grouped_mm(left.T, right, offs=self._ends)
        self._triton.clear_idle(total, self._ends)  # On a B200 it can leave garbage there (pytorch#172439).
        return total


class LoopedMatmuls:
    """A matmul for each expert that has rows from `start` to `stop`. The windows must come in order."""

    def __init__(self, ends: list[int], start: int, stop: int) -> None:
        bounds = list(itertools.pairwise([0, *ends]))
        self._num_experts = len(ends)
        self._idle = [expert for expert, (first, last) in enumerate(bounds) if first == last]
        # Each with its rows in the window, and whether an earlier window had some too.
        self._experts = [
            (expert, slice(max(first, start) - start, min(last, stop) - start), first < start)
            for expert, (first, last) in enumerate(bounds)
            if max(first, start) < min(last, stop)
        ]

    def linear(self, rows: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        out, turned = rows.new_empty((len(rows), weight.shape[1])) if out is None else out, weight.mT
        for expert, own, _ in self._experts:
            torch.mm(rows[own], turned[expert], out=out[own])
        return out

    def add_outer(self, total: Tensor | None, left: Tensor, right: Tensor, is_transposed: bool) -> Tensor:
        if is_transposed:
            return self.add_outer(None if total is None else total.mT, right, left, False).mT
        if total is None:
            total = left.new_empty((self._num_experts, left.shape[1], right.shape[1]))
            for expert in self._idle:
                total[expert].zero_()
        for expert, own, has_begun in self._experts:
            total[expert].addmm_(left[own].T, right[own], beta=int(has_begun))
        return total
