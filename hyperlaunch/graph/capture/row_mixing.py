"""Refuse an objective in which one row of a batch reaches another's terms.

Which rows share a micro-batch depends on the layout. Two captures, of n and of n + 1 rows, show where each
value has the rows: in the dim that grows.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from hyperlaunch.compat import OpOverload, tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir.effects import Effect, base, effect, op_name
from hyperlaunch.graph.ir.op_table import Sharding, is_attention, rule_of
from hyperlaunch.graph.ir.step import (
    OBJECTIVE,
    InputKind,
    StepGraph,
    label,
    named_arguments,
    tensors,
    value,
    where,
)

_LOOKUPS = ("embedding", "take", "index_put", "index_put_")


def refuse_mixed_rows(step: StepGraph, larger: StepGraph, summed: Sequence[Node]) -> None:
    """`summed` are the values of the terms in `step`. Both graphs are as they were recorded."""
    nodes, others = list(step.graph.nodes), list(larger.graph.nodes)
    calls, other_calls = ([x for x in each if x.op == "call_function"] for each in (nodes, others))
    for call, other in zip([*calls, None], [*other_calls, None], strict=False):
        if call is not other and (call is None or other is None or call.target != other.target):
            raise _refusal(call or calls[-1], "runs other ops for another number of rows")
    if changed := [name for name, term in step.terms.items() if term != larger.terms.get(name)]:
        raise _refusal(summed[0], f"gives a term, and the weight of {changed[0]} uses the number of rows")
    rows = _Rows(step, calls, other_calls)
    writes = [x for x in calls if effect(x) is Effect.BARRIER]  # to a part of a tensor that is read whole
    needed = set(trace_back([*summed, *writes], lambda _: True)[0])
    for node in nodes:
        if node in needed and (fault := rows.follow(node)):
            raise _refusal(node, fault)
    for node in summed:
        if rows.dims(node) != [0] or rows.repeats.get(node, 1) > 1:
            raise _refusal(node, "gives a term that does not have the rows as dim 0")


def _refusal(node: Node, fault: str) -> InputError:
    return InputError(
        f"{where(node)}: {op_name(node)} {fault}, so the result would depend on train.micro_batch_size and "
        "the layout. Treat each row alone, and put what belongs together into one row."
    )


class _Rows:
    def __init__(self, step: StepGraph, calls: list[Node], other_calls: list[Node]) -> None:
        self._inputs = step.inputs
        self._twins = dict(zip(calls, other_calls, strict=True))
        for call, other in zip(calls, other_calls, strict=True):
            pairs = zip(*(tree_leaves((x.args, x.kwargs)) for x in (call, other)), strict=False)
            self._twins |= {a: b for a, b in pairs if isinstance(a, Node) and isinstance(b, Node)}
        self._of_batch: set[Node] = set()
        self._counting: set[Node] = set()  # they hold the number of rows, or each row's place among them
        self._drawn: set[Node] = set()  # random numbers, which go by a row's place in the global batch
        self.repeats: dict[Node, int] = {}  # how often the growing dim runs through all rows

    def dims(self, node: Node) -> list[int]:
        """Those that grow, of the node's first result."""
        results = tensors(value(node))
        if not results or node not in self._twins:
            return []
        shapes = results[0].shape, tensors(value(self._twins[node]))[0].shape
        return [dim for dim, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]

    def follow(self, node: Node) -> str | None:
        """What is wrong with the node, if anything. Its inputs must have been followed."""
        inputs = node.all_input_nodes
        if node.op == "placeholder":
            source = node.meta["input"]
            if source.kind is InputKind.FEED:
                (self._of_batch if source.name in self._inputs else self._drawn).add(node)
            elif node in self._twins and self._twins[node].meta.get("input") != source:
                self._counting.add(node)
        elif not self._of_batch.isdisjoint(inputs):
            self._of_batch.add(node)
            if effect(node) is Effect.BARRIER:
                self._of_batch.add(base(inputs[0]))
            return self._fault(node)
        elif not self._drawn.isdisjoint(inputs):
            self._drawn.add(node)
        elif self._has_other_numbers(node) or not self._counting.isdisjoint(inputs) or self._loses_rows(node):
            self._counting.add(node)
        return None

    def _fault(self, node: Node) -> str | None:
        if not tensors(value(node)):
            return None
        if self._loses_rows(node) or len(self.dims(node)) > 1 or self._works_along_rows(node):
            return "mixes the rows of a batch"
        reads_count = label(node).module == OBJECTIVE and any(
            x in self._counting and not (op_name(node) == "index" and op_name(base(x)) == "arange")
            for x in node.all_input_nodes
        )
        if reads_count or self._has_other_numbers(node):
            return "uses the number of rows"
        return None if self._keeps_rows_apart(node) else "mixes the rows of a batch"

    def _loses_rows(self, node: Node) -> bool:
        has_rows = any(self.dims(x) for x in node.all_input_nodes)
        return has_rows and not self.dims(node) and rule_of(node.target).sharding is not Sharding.NEW

    def _has_other_numbers(self, node: Node) -> bool:
        """Shapes, which are lists, may differ. So may a slice's end, whose result shows what it does."""
        twin = self._twins[node]
        pairs = zip((*node.args, *node.kwargs.values()), (*twin.args, *twin.kwargs.values()), strict=False)
        return op_name(node) != "slice" and any(isinstance(a, int | float) and a != b for a, b in pairs)

    def _works_along_rows(self, node: Node) -> bool:
        first, rule, name = node.all_input_nodes[0], rule_of(node.target), op_name(node)
        if not isinstance(node.target, OpOverload) or not (dims := self.dims(first)):
            return False
        call, num_dims = named_arguments(node.target, node.args, node.kwargs), tensors(value(first))[0].dim()
        if rule.sharding in (Sharding.RESHAPE, Sharding.TRANSPOSE, Sharding.STACK):
            return False
        if name == "slice" and value(node).shape == value(first).shape:
            return False
        if name == "index":
            index = (*call["indices"], *[None] * num_dims)[dims[0]]
            return index is not None and base(index).target is not torch.ops.aten.arange.default
        if name in _LOOKUPS or ("batch_norm" in name and call.get("training")):
            return True
        named: Any = call.get("dim", call.get("dims"))
        mixed = [*rule.mixes(call, num_dims), *tree_leaves(named), *[-2] * is_attention(node)]
        return any(dim is not None and dim % num_dims == dims[0] for dim in mixed)

    def _keeps_rows_apart(self, node: Node) -> bool:
        """False for a reshape that deals the rows' elements out anew."""
        first = next((x for x in node.all_input_nodes if self.dims(x)), None)
        repeats, rest = self.repeats.get(first, 1) if first else 1, 0
        if first and self.dims(node) and rule_of(node.target).sharding is Sharding.RESHAPE:
            before, after = (math.prod(value(x).shape[: self.dims(x)[0]]) for x in (first, node))
            repeats, rest = divmod(before * repeats, after)
        self.repeats[node] = repeats
        return not rest
