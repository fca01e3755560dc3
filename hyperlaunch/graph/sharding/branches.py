"""Let several answers in one document share its prompt. Each sees the prompt and itself, and no other answer.

    tokens      p p p a a b b
    branches    0 0 0 1 1 2 2
    positions   0 1 2 3 4 3 4

This is prefix sharing (Wang and Hegde, 2024, arXiv:2410.20305).
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir.attention import Attention, Formula, Slot

aten = torch.ops.aten


def with_branches(
    attention: Attention, operands: list[Tensor], branches: Tensor, positions: Tensor
) -> tuple[Attention, list[Tensor]]:
    """A causal attention that keeps the branches apart, and its operands."""
    steps, operands = list(attention.mask.steps if attention.mask else ()), list(operands)

    def step(op: Any, *args: Any, **kwargs: Any) -> Slot:
        steps.append((op, args, kwargs))
        return Slot("step", len(steps) - 1)

    def of_query_and_key(x: Tensor) -> tuple[Slot, Slot]:
        operands.extend([x[:, None, :, None], x[:, None, None, :]])
        return Slot("operand", len(operands) - 2), Slot("operand", len(operands) - 1)

    query, key = of_query_and_key(branches)
    visible = step(aten.bitwise_or.Tensor, step(aten.eq.Scalar, key, 0), step(aten.eq.Tensor, key, query))
    conditions = [attention.mask.result] if attention.mask else []
    # In the second branch, positions and places differ, so a window is no longer a range of keys.
    if attention.window:
        distance = step(aten.sub.Tensor, *of_query_and_key(positions))
        conditions.append(step(aten.lt.Scalar, distance, attention.window))
    if attention.chunk:
        conditions.append(step(aten.eq.Tensor, *of_query_and_key(positions // attention.chunk)))
    for condition in conditions:
        visible = step(aten.bitwise_and.Tensor, visible, condition)
    return replace(attention, window=None, chunk=None, mask=Formula(tuple(steps), visible)), operands
