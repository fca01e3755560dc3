"""Find what is causal, a window or a chunk in the terms of a mask, and what is a mask in those of a score.

    score * 0.125 + where(k <= q & k > q - 8, 0, -inf)          scale 0.125, causal, window 8

Whatever is not recognized stays a term, so it is still computed, only without skipping the keys it hides.
"""

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from hyperlaunch.compat import CAST
from hyperlaunch.graph.capture.attention.known_values import KnownValues
from hyperlaunch.graph.capture.attention.terms import Term
from hyperlaunch.graph.ir.attention import LookUp

aten = torch.ops.aten
_HIDES = -1e4  # beside a score of ordinary size, softmax gives one this low a weight of exactly 0
_ANDS, _ORS = ("__and__", "bitwise_and", "logical_and", "mul"), ("__or__", "bitwise_or", "logical_or")
_OPPOSITES = {"le": "gt", "lt": "ge", "ge": "lt", "gt": "le"}


class Choice(NamedTuple):
    """A term that takes one of two values."""

    condition: Term
    if_true: Tensor
    if_false: Tensor


class Line(NamedTuple):
    """A term that equals `by_query * q + by_key * k + offset`, where q and k count queries and keys."""

    by_query: float
    by_key: float
    offset: float


@dataclass
class Visible:
    """Conditions that must all hold for a query to see a key."""

    causal: bool = False
    window: float = math.inf
    chunk: int | None = None
    others: list[Term] = field(default_factory=list)
    limits: list[Term] = field(default_factory=list)  # the terms behind `window` and `chunk`

    def add(self, other: "Visible") -> None:
        self.causal |= other.causal
        self.window = min(self.window, other.window)
        if self.chunk and other.chunk and self.chunk != other.chunk:
            self.others += other.limits
        self.chunk = self.chunk or other.chunk
        self.others += other.others
        self.limits += other.limits

    @property
    def rest(self) -> Term | None:
        """What a description's fields do not say. Its window and chunk are those of causal attention."""
        terms = self.others if self.causal else [*self.others, *self.limits]
        return (
            reduce(lambda a, b: Term(torch.bool, aten.logical_and.default, (a, b)), terms) if terms else None
        )


class Structure:
    def __init__(self, known: KnownValues) -> None:
        self._known = known
        self._constants: dict[Term, Tensor | None] = {}

    def visible(self, term: Term, holds: bool = True) -> Visible:
        """For a mask that shows a key where `term` equals `holds`."""
        if (constant := self.constant(term)) is not None and bool(constant) == holds:
            return Visible()
        choice = self._choice(term)
        if choice and choice.condition is not term and bool(choice.if_true) != bool(choice.if_false):
            return self.visible(choice.condition, bool(choice.if_true) == holds)
        if term.name in (_ANDS if holds else _ORS) and all(x.dtype == torch.bool for x in term.inputs):
            found = Visible()
            for each in term.inputs:
                found.add(self.visible(each, holds))
            return found
        condition = term if holds else Term(torch.bool, aten.logical_not.default, (term,))
        if term.name in _OPPOSITES:
            return self._compared(term, term.name if holds else _OPPOSITES[term.name], condition)
        if term.name == ("eq" if holds else "ne") and (size := self._chunk(term)):
            return Visible(chunk=size, limits=[condition])
        return Visible(others=[condition])

    def without_masks(self, term: Term | None, visible: Visible) -> Term | None:
        """A score or a bias without the parts that hide keys, which go into `visible`. None stands for 0."""
        if term is None or self.number(term) == 0:
            return None
        if (choice := self._choice(term)) and term.dtype != torch.bool:
            for holds, shown, hidden in ((True, *choice[1:]), (False, *choice[:0:-1])):
                if shown == 0 and self._hides(choice.condition, holds, float(hidden), visible):
                    return None
        if term.name in ("where", "masked_fill") and len(term.args) == 3:
            if term.name == "where":
                condition, if_true, if_false = term.args
            else:
                if_false, condition, if_true = term.args
            for holds, shown, hidden in ((True, if_true, if_false), (False, if_false, if_true)):
                if isinstance(shown, Term) and self._hides(condition, holds, self.number(hidden), visible):
                    return self.without_masks(shown, visible)
        if term.name == "add" and len(term.inputs) == 2 and term.kwargs.get("alpha", 1) == 1:
            left, right = (self.without_masks(x, visible) for x in term.args)
            return Term(term.dtype, term.op, (left, right)) if left and right else left or right
        # A model may keep a sum of masks from reaching -inf.
        is_floor = term.name in ("max", "maximum", "clamp_min") and (self.number(term.args[1]) or 0) < -1e30
        if is_floor or (term.op is CAST and term.dtype == term.args[0].dtype):
            return self.without_masks(term.args[0], visible)
        return term

    def scaled(self, term: Term, score: Term) -> tuple[Term, float]:
        """`term` in terms of the score times a factor, and that factor."""
        scale = 1.0
        while len(readers := _readers(term, score)) == 1 and readers[0].name in ("mul", "div"):
            product = readers[0]
            others = [x for x in product.args if x is not score]
            factor = self.number(others[0]) if len(others) == 1 and not product.kwargs else None
            if not factor or factor < 0 or (product.name == "div" and product.args[0] is not score):
                break
            scale *= factor if product.name == "mul" else 1 / factor
            term = term.replacing(product, score)
        return term, scale

    def number(self, x: Any) -> float | None:
        constant = self.constant(x) if isinstance(x, Term) else x
        return None if constant is None else float(constant)

    def constant(self, term: Term) -> Tensor | None:
        """Its value, if that is known and the same for every score."""
        if term not in self._constants:
            found = None
            if term.op is None and (values := self._values(term)) is not None:
                first = values.flatten()[:1]
                found = first if (values == first).all() else None
            elif term.op is not None and all(self.constant(x) is not None for x in term.inputs):
                found = self._apply(term)
            self._constants[term] = found
        return self._constants[term]

    def _hides(self, condition: Term, holds: bool, fill: float | None, visible: Visible) -> bool:
        """A finite `fill` hides keys only from a query that sees another one, as it surely sees its own."""
        if fill is None or fill > _HIDES or condition.has_score:
            return False
        found = self.visible(condition, holds)
        if found.others and fill > -math.inf:
            return False
        visible.add(found)
        return True

    def _choice(self, term: Term) -> Choice | None:
        varying = {x for x in term.inputs if self.constant(x) is None}
        if len(varying) == 1 and not isinstance(term.op, LookUp):
            (source,) = varying
            if inner := self._choice(source):
                return Choice(inner.condition, *(self._apply(term, source, x) for x in inner[1:]))
        if term.dtype == torch.bool:
            return Choice(term, torch.tensor([True]), torch.tensor([False]))
        return None

    def _apply(self, term: Term, source: Term | None = None, given: Tensor | None = None) -> Tensor:
        def read(x: Any) -> Any:
            return x if not isinstance(x, Term) else given if x is source else self.constant(x)

        call: Any = map_aggregate((term.args, term.kwargs), read)
        return term.op(*call[0], **call[1])

    def _compared(self, term: Term, relation: str, condition: Term) -> Visible:
        line = _sum(self._line(term.args[0]), self._line(term.args[1]), -1)
        if line is None or line.by_query != -line.by_key or abs(line.by_query) != 1 or line.offset % 1:
            return Visible(others=[condition])
        # The condition bounds q - k, from below or from above.
        bound, is_strict = -line.offset * line.by_query, relation in ("lt", "gt")
        if (relation in ("ge", "gt")) == (line.by_query > 0):
            least = bound + is_strict
            return Visible(causal=least >= 0, others=[condition] if least else [])
        most = bound - is_strict
        return Visible(window=most + 1, limits=[condition]) if most >= 0 else Visible(others=[condition])

    def _line(self, x: Any) -> Line | None:
        if (number := self.number(x)) is not None:
            return Line(0, 0, number)
        if x.name in ("add", "sub"):
            factor = x.kwargs.get("alpha", 1) * (1 if x.name == "add" else -1)
            return _sum(self._line(x.args[0]), self._line(x.args[1]), factor)
        if (counted := self._along(x)) is None:
            return None
        values, is_of_queries = counted
        slope = float(values[1] - values[0])
        if not torch.equal(values.double(), values[0] + slope * torch.arange(len(values)).double()):
            return None
        return Line(slope * is_of_queries, slope * (not is_of_queries), float(values[0]))

    def _chunk(self, equality: Term) -> int | None:
        """The size in `q // size == k // size`."""
        left, right = (self._along(x) if isinstance(x, Term) else None for x in equality.args)
        if left is None or right is None or left[1] == right[1]:
            return None
        size = max(int((left[0] == 0).sum()), 1)
        numbers = torch.arange(len(left[0])) // size
        return size if all(torch.equal(x.double(), numbers.double()) for x, _ in (left, right)) else None

    def _along(self, term: Term) -> tuple[Tensor, bool] | None:
        """The values of an operand that differ only by query, or only by key, and whether it is by query."""
        values = self._values(term)
        if values is None or values.shape[2:] == (1, 1) or not (values == values[:1, :1]).all():
            return None
        return values[0, 0].flatten(), values.shape[2] > 1

    def _values(self, term: Term) -> Tensor | None:
        return None if term.operand is None or term.is_table else self._known(term.operand)


def _sum(left: Line | None, right: Line | None, factor: float) -> Line | None:
    if left is None or right is None:
        return None
    return Line(*(a + factor * b for a, b in zip(left, right, strict=True)))


def _readers(term: Term, source: Term) -> list[Term]:
    """The terms under `term` that have `source` as an argument."""
    pending, seen = [term], {}
    while pending:
        if (each := pending.pop()) not in seen:
            seen[each] = source in each.inputs
            pending += each.inputs
    return [each for each, reads in seen.items() if reads]
