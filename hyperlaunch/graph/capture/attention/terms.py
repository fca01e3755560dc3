"""Read a tensor that has a value for each query and key as a formula of smaller tensors.

    mask = arange(T)[:, None] >= arange(T)          ge(a value for each query, a value for each key)

A node is *square* if its last two dims are the queries and the keys. A square node that is made in a way
which no formula can follow becomes a table, in which the formula looks each element up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from hyperlaunch.compat import CAST, tree_leaves
from hyperlaunch.graph.ir.attention import Formula, LookUp, Slot
from hyperlaunch.graph.ir.effects import Effect, effect, first_input, op_name
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.step import StepGraph, named_arguments, value

aten = torch.ops.aten
CASTS = ("to", "type_as", "_to_copy")
_COPIES = ("contiguous", "clone", "alias")
_FILLS = {"zeros": 0, "ones": 1, "full": None}
# The reshapes between a node and the scores, each as the leading dims before and after it.
_Reshapes = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@dataclass(eq=False)
class Term:
    """An op on other terms. Without one, it is an operand, or with no `operand` either the score."""

    dtype: torch.dtype
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    operand: Node | None = None
    is_table: bool = False

    @property
    def name(self) -> str:
        return getattr(self.op, "__name__", "").partition(".")[0]

    @property
    def inputs(self) -> list["Term"]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Term)]

    @cached_property
    def has_score(self) -> bool:
        return (self.op is None and self.operand is None) or any(x.has_score for x in self.inputs)

    def replacing(self, old: "Term", new: "Term") -> "Term":
        """`old` is a term of the score."""
        if self is old:
            return new
        if self.op is None or not self.has_score:
            return self
        call: Any = map_aggregate(
            (self.args, self.kwargs), lambda x: x.replacing(old, new) if isinstance(x, Term) else x
        )
        return Term(self.dtype, self.op, *call)


def keeps_scores(node: Node) -> bool:
    """A view or a copy that changes at most the leading dims."""
    if not node.args or not isinstance(node.args[0], Node):
        return False
    before, after = value(node.args[0]), value(node)
    if op_name(node) in (*_COPIES, "slice"):
        return before.shape == after.shape
    return rule_of(node.target).sharding is Sharding.RESHAPE and before.shape[-2:] == after.shape[-2:]


class TermReader:
    """The terms of one attention. Its operands are new nodes with four dims, in front of `before`."""

    def __init__(self, step: StepGraph, before: Node, shape: Sequence[int], product: Node | None) -> None:
        """`shape` is [batch, heads, queries, keys], and `product` the node of the scores, if there is one."""
        self._step, self._before, self._shape, self._product = step, before, tuple(shape), product
        self.score = Term(torch.float32)
        self.passed: set[Node] = set()  # the nodes between the product and what has been read
        self._terms: dict[tuple[Node, _Reshapes], Term] = {}

    def read(self, node: Node, leading: Sequence[int]) -> Term:
        """`node` broadcasts against scores that have these `leading` dims."""
        return self._read(node, ((tuple(leading), self._shape[:2]),))

    def _read(self, node: Node, reshapes: _Reshapes) -> Term:
        if (node, reshapes) not in self._terms:
            term = self._terms[node, reshapes] = self._term(node, reshapes)
            if term is self.score or any(x in self.passed for x in node.all_input_nodes):
                self.passed.add(node)
        return self._terms[node, reshapes]

    def _term(self, node: Node, reshapes: _Reshapes) -> Term:
        name, like = op_name(node), value(node)

        def read(x: Any) -> Any:
            return self._read(x, reshapes) if isinstance(x, Node) else x

        if node is self._product:
            return self._scores(node, read)
        if like.dim() < 2 or 1 in like.shape[-2:]:
            return Term(like.dtype, operand=self._lifted(node, reshapes))
        if node.op == "placeholder" or effect(node) not in (Effect.PURE, Effect.VIEW):
            return self._table(node, reshapes)
        call = named_arguments(node.target, node.args, node.kwargs) if name != "getitem" else {}
        if name == "expand":
            return read(node.args[0])
        if keeps_scores(node):
            before = tuple(value(node.args[0]).shape[:-2])
            return self._read(first_input(node), ((before, tuple(like.shape[:-2])), *reshapes))
        if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            return self._constant(call.get("fill_value", _FILLS[fill]), like.dtype)
        if name in CASTS:
            source = read(node.args[0])
            if node.args[0] in self.passed and like.is_floating_point():  # scores stay in fp32
                return source
            return Term(like.dtype, CAST, (source,), {"dtype": like.dtype})
        if name in ("tril", "triu"):
            distance = Term(torch.int64, aten.sub.Tensor, (self._index(3), self._index(2)))
            compare = aten.le.Scalar if name == "tril" else aten.ge.Scalar
            inside = Term(torch.bool, compare, (distance, call["diagonal"]))
            if like.dtype == torch.bool:
                return Term(torch.bool, aten.logical_and.default, (inside, read(node.args[0])))
            return Term(
                like.dtype, aten.where.self, (inside, read(node.args[0]), self._constant(0, like.dtype))
            )
        if name == "index" and _indexes_each_dim(call):
            table = Term(like.dtype, operand=call["self"], is_table=True)
            return Term(like.dtype, LookUp(), (table, *map(read, call["indices"])))
        if rule_of(node.target).sharding is Sharding.ELEMENTWISE and name != "empty_like":
            arguments: Any = map_aggregate((node.args, node.kwargs), read)
            return Term(like.dtype, node.target, *arguments)
        return self._table(node, reshapes)

    def _scores(self, node: Node, read: Any) -> Term:
        if op_name(node) != "baddbmm":
            return self.score
        call = named_arguments(node.target, node.args, node.kwargs)
        self.passed.add(node)
        scaled = Term(torch.float32, aten.mul.Tensor, (self.score, call["alpha"]))
        if not call["beta"]:  # the other summand may then hold anything
            return scaled
        return Term(torch.float32, aten.add.Tensor, (scaled, read(call["self"])), {"alpha": call["beta"]})

    def _table(self, node: Node, reshapes: _Reshapes) -> Term:
        table = self._lifted(node, reshapes)
        dims = [dim for dim, size in enumerate(value(table).shape) if size > 1]
        table = self._insert(aten.reshape.default, table, [self._shape[dim] for dim in dims])
        dtype = value(node).dtype
        return Term(dtype, LookUp(), (Term(dtype, operand=table, is_table=True), *map(self._index, dims)))

    def _index(self, dim: int) -> Term:
        size, device = self._shape[dim], self._step.target.device
        places = self._insert(aten.arange.default, size, device=device)
        shape = [size if each == dim else 1 for each in range(4)]
        return Term(torch.int64, operand=self._insert(aten.reshape.default, places, shape))

    def _constant(self, number: Any, dtype: torch.dtype) -> Term:
        options = {"dtype": dtype, "device": self._step.target.device}
        return Term(dtype, operand=self._insert(aten.full.default, [1] * 4, number, **options))

    def _lifted(self, node: Node, reshapes: _Reshapes) -> Node:
        """`node` with the dims [batch, heads, queries, keys], each of which may be 1."""
        last = (1, 1, *value(node).shape)[-2:]
        for before, after in reshapes:
            if all(size == 1 for size in value(node).shape[:-2]):
                return self._reshaped(node, (1, 1, *last))
            if before != after:
                node = self._insert(aten.expand.default, node, [*before, *last])
                node = self._reshaped(node, (*after, *last))
        return self._reshaped(node, (1, 1, *value(node).shape)[-4:])

    def _reshaped(self, node: Node, shape: tuple[int, ...]) -> Node:
        if value(node).device != self._step.target.device:  # a scalar on the host
            node = self._insert(CAST, node, device=self._step.target.device)
        return node if value(node).shape == shape else self._insert(aten.reshape.default, node, list(shape))

    def _insert(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return self._step.insert(self._before, op, *args, **kwargs)


def _indexes_each_dim(call: dict[str, Any]) -> bool:
    indices = call["indices"]
    are_numbers = all(x is not None and value(x).dtype != torch.bool for x in indices)
    return are_numbers and len(indices) == value(call["self"]).dim()


class FormulaWriter:
    """Turns terms into formulas that share one list of operands."""

    def __init__(self) -> None:
        self.operands: list[Node] = []
        self.tables: list[int] = []
        self._operand_slots: dict[Term, Slot] = {}

    def write(self, term: Term | None) -> Formula | None:
        if term is None:
            return None
        steps: list[tuple[Any, Any, Any]] = []
        slots: dict[Term, Slot] = {}

        def slot(x: Any) -> Any:
            if not isinstance(x, Term):
                return x
            if x.op is None:
                return self._operand(x)
            if x not in slots:
                call: Any = map_aggregate((x.args, x.kwargs), slot)
                steps.append((x.op, *call))
                slots[x] = Slot("step", len(steps) - 1)
            return slots[x]

        result = slot(term)
        return Formula(tuple(steps), result)

    def _operand(self, term: Term) -> Slot:
        if term.operand is None:
            return Slot("score")
        if term not in self._operand_slots:
            self._operand_slots[term] = Slot("operand", len(self.operands))
            self.tables += [len(self.operands)] * term.is_table
            self.operands.append(term.operand)
        return self._operand_slots[term]
