"""Refuse a model or an objective in which one row of a batch reaches another's terms.

Which rows share a micro-batch depends on the layout. Two captures, of n and of 2n rows, show where each
value has the rows: in the dim that grows.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, cast

import torch
from torch.fx import Node

from hyperlaunch.compat import OpOverload, tree_leaves
from hyperlaunch.errors import InputError
from hyperlaunch.graph.analysis.document_leaks import CannotPack
from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.capture.attention.written_out import FROM_FLEX
from hyperlaunch.graph.capture.dataflow import owner
from hyperlaunch.graph.capture.mutations import mutates
from hyperlaunch.graph.ir.effects import base, op_name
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

_INDEXING = ("index", "index_put", "index_put_")
_LOOKUPS = ("embedding", "take")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def refuse_mixed_rows(step: StepGraph, larger: StepGraph, summed: Sequence[Node]) -> None:
    """`summed` are the values of the terms in `step`. Both graphs are as they were recorded."""
    if other_op := first_other_op(step, larger):
        fix = "" if step.objective.is_custom else " A loop over the rows works with train.micro_batch_size=1."
        raise _refusal(other_op, "runs other ops for another number of rows", fix)
    if changed := [name for name, term in step.terms.items() if term != larger.terms.get(name)]:
        raise _refusal(summed[0], f"gives a term, and the weight of {changed[0]} uses the number of rows")
    rows, needed = _Rows(step, _calls(step), _calls(larger)), _needed_for(step, summed)
    for node in step.graph.nodes:
        if node in needed and (fault := rows.follow(node)):
            if step.target.batch.packed and _feeds_of(node) == {"positions"}:
                raise CannotPack(
                    f"{where(node)}: {op_name(node)} takes the positions of one row for another's, and "
                    "packed rows each have their own. Use each row's."
                )
            raise _refusal(node, fault)
    for node in summed:
        if rows.dims(node) != [0] or rows.repeats.get(node, 1) > 1:
            raise _refusal(node, "gives a term that does not have the rows as dim 0")


def first_other_op(step: StepGraph, larger: StepGraph) -> Node | None:
    """Where the two graphs part, if they do."""
    calls = _calls(step)
    for call, other in zip_longest(calls, _calls(larger)):
        if call is None or other is None or call.target != other.target:
            return call or calls[-1]
    return None


def _calls(step: StepGraph) -> list[Node]:
    return [node for node in step.graph.nodes if node.op == "call_function"]


def _feeds_of(node: Node) -> set[str]:
    sources = [x.meta["input"] for x in trace_back([node], lambda x: x.op != "placeholder")[1]]
    return {source.name for source in sources if source.kind is InputKind.FEED}


def _needed_for(step: StepGraph, results: Sequence[Node]) -> set[Node]:
    """A write to a part of a tensor counts if any view of that tensor is needed."""
    needed, read = set(results), set(map(owner, results))
    for node in reversed(step.graph.nodes):
        if node in needed or (mutates(node) and owner(node) in read):
            needed |= {node, *node.all_input_nodes}
            read.update(map(owner, node.all_input_nodes))
    return needed


def _refusal(node: Node, fault: str, fix: str = "") -> InputError:
    return InputError(
        f"{where(node)}: {op_name(node)} {fault}, so the result would depend on train.micro_batch_size and "
        f"the layout. Treat each row alone, and put what belongs together into one row.{fix} Or accept "
        "that with engine=eager."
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
            if mutates(node):
                self._of_batch.add(owner(node))
            return self._fault(node)
        elif not self._drawn.isdisjoint(inputs):
            self._drawn.add(node)
        elif self._has_other_numbers(node) or not self._counting.isdisjoint(inputs) or self._loses_rows(node):
            self._counting.add(node)
        return None

    def _fault(self, node: Node) -> str | None:
        # FlexAttention takes each score alone, and `check_regions` refuses a mod that does not.
        if not tensors(value(node)) or label(node).source.endswith(FROM_FLEX):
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
        if name in _INDEXING:
            return not _takes_rows_in_place(call, dims[0])
        if name in _RECURRENT:
            return dims[0] == int(call.get("batch_first", False))
        if name == "roll" and not call["dims"]:
            return True
        if name == "repeat" or (name == "repeat_interleave" and isinstance(call["repeats"], int)):
            return False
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
        elif first and op_name(node) == "repeat":
            repeats *= cast(list[int], node.args[1])[self.dims(node)[0]]
        self.repeats[node] = repeats
        return not rest


def _takes_rows_in_place(call: dict[str, Any], dim: int) -> bool:
    """Whether an index leaves each row where it is: it takes all rows, or it masks elements for a number."""
    index = call["indices"][dim] if dim < len(call["indices"]) else None
    if index is None:
        return True
    if value(index).dtype == torch.bool:
        return "values" in call and value(call["values"]).dim() <= 1
    return base(index).target in (torch.ops.aten.arange.default, torch.ops.aten.arange.start)
