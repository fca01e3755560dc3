"""The sums that a step gives over the global batch, and the loss that they make."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from hyperlaunch.graph.ir.step import StepGraph, TermSpec


@dataclass(frozen=True)
class Totals:
    """In float64. The sum without a name is the cross entropy's, and the first count is the tokens'."""

    terms: Mapping[str, TermSpec]
    sums: Mapping[str, Tensor]
    counts: Mapping[str, Tensor]
    has_cross_entropy: bool = True
    # The terms that count the tokens of each expert, and the buffer that holds each router's bias.
    loads: Mapping[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, step: StepGraph, vector: Tensor) -> "Totals":
        """`vector` is what `as_vector` gives, without its first element."""
        counts = dict(zip(step.counts, vector[1 : 1 + len(step.counts)].unbind(), strict=True))
        sums, start = {"": vector[0]}, 1 + len(counts)
        for name, term in step.terms.items():
            sums[name] = vector[start : start + math.prod(term.shape)].view(term.shape)
            start += math.prod(term.shape)
        return cls(step.terms, sums, counts, step.has_cross_entropy, step.loads)

    def __add__(self, other: "Totals") -> "Totals":
        """An eager model need not give the same terms for each batch."""
        sums = {**other.sums, **{name: x + other.sums.get(name, 0) for name, x in self.sums.items()}}
        counts = {name: x + other.counts[name] for name, x in self.counts.items()}
        return replace(self, terms={**self.terms, **other.terms}, sums=sums, counts=counts)

    @property
    def num_tokens(self) -> Tensor:
        return next(iter(self.counts.values()))

    def means(self) -> dict[str, Tensor]:
        """Each term, without its weight. Cross entropy alone is the loss, and has no entry."""
        means = {name: self._mean(name) for name, term in self.terms.items() if not term.shape}
        if means and self.has_cross_entropy:
            means = {"cross_entropy": self._mean(""), **means}
        return means | ({"moe_max_load": self._max_load()} if self.loads else {})

    def _max_load(self) -> Tensor:
        """The tokens of the busiest expert in any layer, as a multiple of that layer's mean."""
        sums = [self.sums[name] for name in self.loads]
        stacks = [torch.stack([x for x in sums if len(x) == size]) for size in sorted(set(map(len, sums)))]
        return torch.cat([x.amax(1) / x.mean(1).clamp(min=1e-9) for x in stacks]).max()

    def loss(self) -> Tensor:
        weighted = [term.weight * self._mean(name) for name, term in self.terms.items() if term.weight]
        return sum(weighted, self._mean(""))

    def _mean(self, name: str) -> Tensor:
        count = self.counts[self.terms[name].count] if name else self.num_tokens
        num_layers = self.terms[name].num_layers if name else 1
        return self.sums[name] / (count.clamp(min=1) if num_layers == 1 else count.clamp(min=1) * num_layers)


def as_vector(
    step: StepGraph, squares: Tensor, parts: Mapping[str, Sequence[Tensor]], counts: Sequence[Tensor]
) -> Tensor:
    """This rank's share of `TOTALS`. What it has no part of is zero."""
    zero = squares.new_zeros(1, dtype=torch.float64)
    unnamed = [part.sum() if part.dim() else part for part in parts.get("", ())]
    pieces = [
        squares,
        torch.stack(unnamed).sum() if unnamed else zero,
        *(counts or [zero] * len(step.counts)),
    ]
    for name, term in step.terms.items():
        own = list(parts.get(name, ()))
        pieces.append(torch.stack(own).sum(0) if own else zero.expand(math.prod(term.shape)))
    return torch.cat([piece.double().view(-1) for piece in pieces])
