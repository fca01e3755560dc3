"""Attention to keys that come in pieces, with its own backward.

There is one piece, or in a ring (Liu et al., 2023, arXiv:2310.01889) one from each rank along `cp`. The
pieces' results are merged by their log-sum-exps. Backward needs only the merged results, so it keeps no
piece: keys and values go round the ring again, and their gradients follow them home.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.lowering.attention import flash
from hyperlaunch.graph.lowering.attention.banded import finite
from hyperlaunch.graph.lowering.attention.formula_ops import BANDED, FLEX, merge_pieces


@dataclass(frozen=True)
class PieceKernel:
    """`tables` are what the kernel knows of a piece: flash's calls, or ranges and then Flex's blocks."""

    kind: str  # flash, flex or banded
    attention: str
    num_keys: float  # that a query sees in a piece, on average

    def forward(self, inputs: Sequence[Tensor], tables: list[Tensor], operands: Sequence[Tensor]) -> Any:
        if self.kind == "flash":
            return flash.packed_attention(*inputs, *tables, self.attention, self.num_keys)
        return self._ops[0](*inputs, tables[0], self.attention, list(operands), tables[1:], self.num_keys)

    def backward(
        self, tensors: Sequence[Any], tables: list[Tensor], operands: Sequence[Tensor], learned: list[int]
    ) -> Any:
        """`tensors`: the output's gradient, the three inputs, the two results, and the second's gradient."""
        if self.kind == "flash":
            return flash.packed_attention_backward(*tensors[:-1], *tables, self.attention, self.num_keys)
        shared = tables[0], self.attention, list(operands), tables[1:], self.num_keys
        return self._ops[1](*tensors, *shared, learned)

    @property
    def _ops(self) -> tuple[Any, Any]:
        return FLEX if self.kind == "flex" else BANDED


def attend_in_pieces(
    kernel: PieceKernel,
    inputs: list[Tensor],
    sinks: Tensor | None,
    tables: list[list[Tensor]],
    operands: list[list[Tensor]],
) -> tuple[Tensor, Tensor]:
    """The target of a node, until `differentiate` records what it does. Each piece has its own operands."""
    return _InPieces.apply(kernel, tables, sinks, *inputs, *(x for each in operands for x in each))


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: PieceKernel, tables: list[list[Tensor]], sinks: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        query, key, value, *operands = tensors
        ring, merged = _Ring(key, value, len(tables)), None
        for number, own_operands in enumerate(_by_piece(operands, len(tables))):
            inputs = query, *ring.take()
            found = kernel.forward(inputs, tables[number], own_operands)
            is_last = number == len(tables) - 1 and sinks is None
            merged = (
                merge_pieces(*merged, *found, query.dtype if is_last else torch.float32) if merged else found
            )
        assert merged is not None
        if sinks is not None:
            nothing = query.new_zeros(()).expand(merged[0].shape)
            merged = merge_pieces(
                *merged, nothing, sinks[..., 0].float().expand(merged[1].shape), query.dtype
            )
        ctx.kernel, ctx.tables = kernel, tables
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(sinks, *merged, *tensors)
        return merged[0], merged[1]

    @staticmethod
    def backward(ctx: Any, gradient: Any, sums_gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        sinks, output, sums, query, key, value, *operands = ctx.saved_tensors
        gradient = torch.zeros_like(output) if gradient is None else gradient.contiguous()
        size = len(ctx.tables)
        learned = [i for i, needed in enumerate(_by_piece(ctx.needs_input_grad[6:], size)[0]) if needed]
        ring, of_operands = _Ring(key, value, size), []
        of_query: Any = None
        of_both: Any = None
        for number, own_operands in enumerate(_by_piece(operands, size)):
            inputs = query, *ring.take()
            arriving: Any = ring.pass_on(of_both) if number else None
            tensors = gradient, *inputs, output, sums, sums_gradient
            dq, dk, dv, *others = ctx.kernel.backward(tensors, ctx.tables[number], own_operands, learned)
            of_operands += [dict(zip(learned, others, strict=True)).get(i) for i in range(len(own_operands))]
            if size > 1:
                of_query = of_query + dq if number else dq.float()
                of_both = arriving + torch.cat([dk, dv], -1) if number else torch.cat([dk, dv], -1).float()
        if size > 1:
            dq, (dk, dv) = of_query.to(query.dtype), ring.apart(ring.pass_on(of_both.to(key.dtype)))
        of_sinks = None
        if ctx.needs_input_grad[2]:
            of_total = -(gradient.float() * output).sum(-1).mT + (
                0 if sums_gradient is None else sums_gradient
            )
            of_sinks = ((sinks[..., 0] - finite(sums)).exp() * of_total).sum((0, 2)).reshape(sinks.shape)
        return None, None, of_sinks, dq, dk, dv, *of_operands


class _Ring:
    """The keys and values of one rank after another. The next ones travel while the present ones are used."""

    def __init__(self, key: Tensor, value: Tensor, size: int) -> None:
        self._own, self._size, self._num_taken = (key, value), size, 0
        self._both = torch.cat([key, value], -1) if size > 1 else key

    def take(self) -> Sequence[Tensor]:
        present = self.apart(self._both) if self._num_taken else self._own
        self._num_taken += 1
        if self._num_taken < self._size:
            self._both = self.pass_on(self._both)
        return present

    def pass_on(self, x: Tensor) -> Tensor:
        return ops.permute(x, "cp", self._size, 1)

    def apart(self, both: Tensor) -> Sequence[Tensor]:
        width = self._own[0].shape[-1]
        return both[..., :width], both[..., width:]


def _by_piece(items: Sequence[Any], num_pieces: int) -> list[Sequence[Any]]:
    count = math.ceil(len(items) / num_pieces)
    return [items[number * count : (number + 1) * count] for number in range(num_pieces)]
