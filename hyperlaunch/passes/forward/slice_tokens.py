"""Run the end of each block, which treats each token alone, a slice of the tokens at a time.

    y = mlp(x)          y = cat([mlp(part) for part in split(x)])

Backward computes each slice again when it gets to it, so only one slice's wide values exist at a time.
This is the mini-sequence of Luo et al. (2024, arXiv:2407.15892).
"""

import math
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.recurrent_ops import RECURRENT
from hyperlaunch.graph.ir.step import (
    StepGraph,
    label,
    named_arguments,
    restore_order,
    stretches,
    tensors,
    value,
)
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten
_ALIGNMENT = 16  # tokens, which Float8 needs


class SliceTokens(GraphPass):
    name = "slice_tokens"

    def run(self, step: StepGraph) -> str:
        most, count = step.target.config.recompute.slice_tokens, 0
        assert most is not None
        for block in stretches(step.graph) if step.target.training else ():
            mixers = [index for index, node in enumerate(block) if node.target in (ops.attend, *RECURRENT)]
            for run in _runs(block[max(mixers, default=-1) + 1 :]) if label(block[0]).block else ():
                shape = value(run[0]).shape
                num_slices = math.ceil(shape[:-1].numel() / most)
                size = math.ceil(shape[-2] / num_slices / _ALIGNMENT) * _ALIGNMENT
                if size < shape[-2] and sum(node.target is aten.linear.default for node in run) > 1:
                    _slice(step, run, size)
                    count += 1
        batch = step.target.batch
        num_tokens = batch.micro_batch_size * batch.seq_len // step.target.mesh.cp
        if step.target.training and num_tokens > most and not count:
            raise InputError(
                f"recompute.slice_tokens={most} finds nothing to slice. It cuts sequences of more than "
                f"{_ALIGNMENT} tokens, where a block ends in an MLP of nn.Linear layers. Use null."
            )
        restore_order(step.graph)
        return f"{count} stretches run in slices"


def _runs(nodes: list[Node]) -> list[list[Node]]:
    """Each starts with a linear layer, and ends where an op that needs all tokens reads from it."""
    runs: list[list[Node]] = [[]]
    for node in nodes:
        run = runs[-1]
        reads_run = any(x in run for x in node.all_input_nodes)
        if not run:
            run += [node] * (node.target is aten.linear.default and value(node).dim() > 1)
        elif (reads_run or node.target is aten.linear.default) and _keeps_tokens_apart(
            node, value(run[0]).shape
        ):
            run.append(node)
        elif reads_run:
            runs.append([])
    return [run for run in runs if run]


def _keeps_tokens_apart(node: Node, like: torch.Size) -> bool:
    """The tokens are the dim before the last."""
    results = tensors(value(node))
    if not results or results[0].shape[:-1] != like[:-1] or effect(node) not in (Effect.PURE, Effect.VIEW):
        return False
    rule = rule_of(node.target)
    if node.target is getitem or rule.sharding in (Sharding.ELEMENTWISE, Sharding.KEEP_DIMS):
        return True
    if rule.sharding is not Sharding.ALONG or value(first_input(node)).dim() != len(like):
        return False
    mixed = rule.mixes(named_arguments(node.target, node.args, node.kwargs), len(like))
    return {dim % len(like) for dim in mixed} == {len(like) - 1}


def _slice(step: StepGraph, run: list[Node], size: int) -> None:
    inside, end, length = set(run), run[-1].next, value(run[0]).shape[-2]
    at, parts = label(run[0]), dict[Node, list[Node]]()
    num_slices = math.ceil(length / size)
    for node in run:
        is_along = rule_of(node.target).sharding is Sharding.ALONG  # its other operands are weights
        for x in node.all_input_nodes[:1] if is_along else node.all_input_nodes:
            has_tokens = isinstance(value(x), Tensor) and value(x).shape[-2:-1] == (length,)
            if x not in inside and x not in parts and has_tokens:
                split = step.insert(end, aten.split.Tensor, x, size, -2, at=at)
                parts[x] = [step.insert(end, getitem, split, index, at=at) for index in range(num_slices)]
    results: dict[Node, list[Node]] = {node: [] for node in run}
    for index in range(num_slices):
        own = {x: slices[index] for x, slices in parts.items()}
        for node in run:
            call: Any = map_arg((node.args, node.kwargs), lambda x, own=own: own.get(x, x))  # type: ignore[misc]
            own[node] = step.insert(
                end, node.target, *call[0], at=replace(label(node), recompute=True), **call[1]
            )
            results[node].append(own[node])
    for node in reversed(run):
        if node.users:
            node.replace_all_uses_with(step.insert(end, aten.cat.default, results[node], -2, at=label(node)))
        step.graph.erase_node(node)
