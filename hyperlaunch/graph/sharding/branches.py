"""Attention within a tree: a token sees its ancestors, and no other branch.

    positions      0 1 2 3 2 3
    subtree_ends   6 6 4 4 6 6

A tree is laid out depth first, so the queries that see a key are those from it to the end of its subtree.
For one prompt with its answers this is prefix sharing (Wang and Hegde, 2024, arXiv:2410.20305).
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir.attention import Attention, Formula, Slot

aten = torch.ops.aten


def with_branches(
    attention: Attention, operands: list[Tensor], subtree_ends: Tensor, positions: Tensor
) -> tuple[Attention, list[Tensor]]:
    """An attention that keeps the branches apart, and its operands."""
    steps, operands = list(attention.mask.steps if attention.mask else ()), list(operands)

    def step(op: Any, *args: Any, **kwargs: Any) -> Slot:
        steps.append((op, args, kwargs))
        return Slot("step", len(steps) - 1)

    def of_query(x: Tensor) -> Slot:
        operands.append(x[:, None, :, None])
        return Slot("operand", len(operands) - 1)

    def of_key(x: Tensor) -> Slot:
        operands.append(x[:, None, None, :])
        return Slot("operand", len(operands) - 1)

    places = torch.arange(positions.shape[1], device=positions.device)[None]
    visible = step(aten.lt.Tensor, of_query(places), of_key(subtree_ends))
    conditions = [attention.mask.result] if attention.mask else []
    if not attention.causal:  # The tokens of a picture see ahead too, within their own branch.
        conditions.append(step(aten.lt.Tensor, of_key(places), of_query(subtree_ends)))
    # After a fork, positions and places differ, so a window is no longer a range of keys.
    if attention.window:
        conditions.append(step(aten.lt.Tensor, of_query(positions - attention.window), of_key(positions)))
    if attention.chunk:
        chunks = positions // attention.chunk
        conditions.append(step(aten.eq.Tensor, of_query(chunks), of_key(chunks)))
    for condition in conditions:
        visible = step(aten.bitwise_and.Tensor, visible, condition)
    return replace(attention, window=None, chunk=None, mask=Formula(tuple(steps), visible)), operands
