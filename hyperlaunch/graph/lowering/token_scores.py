"""`ops.token_scores`, over whole or sharded logits, and in chunks of tokens.

Its gradient depends on what the objective does with the scores. So forward keeps a few numbers for each
token, and backward computes each chunk's logits again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.lowering.loss import capped
from hyperlaunch.graph.lowering.matmuls import Chunk, CountedFirst
from hyperlaunch.graph.lowering.softmax import label_logprobs

Scores = dict[str, Tensor]  # each [tokens, 1]


@dataclass(frozen=True)
class Scoring:
    """The op's arguments that are no tensors."""

    kinds: tuple[str, ...]
    temperature: float
    forms: tuple[float, ...]
    num_chunks: int
    num_shards: int
    on_cpu: bool = False  # with its own kernel, where that serves

    @property
    def divergence(self) -> str | None:
        return next((kind for kind in self.kinds if kind.endswith("_kl")), None)


def token_scores(
    scoring: Scoring,
    own: list[Tensor],
    teacher: list[Tensor],
    labels: Tensor,
    columns: Tensor | None,
    count: Tensor | None,
) -> Tensor:
    """The target of a node, until `differentiate` records what it does."""
    return _TokenScores.apply(scoring, labels, columns, count, len(own), *own, *(x.detach() for x in teacher))


class _TokenScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scoring: Scoring,
        labels: Tensor,
        columns: Tensor | None,
        count: Tensor | None,
        num_own: int,
        *sides: Tensor,
    ) -> Tensor:
        order = CountedFirst(labels, count)
        found = [chunk.scores() for chunk in _chunks(scoring, order, labels, columns, count, sides, num_own)]
        scores = {name: torch.cat([each[name] for each in found]) for name in found[0]}
        ctx.scoring, ctx.num_own, ctx.names, ctx.order = scoring, num_own, list(scores), order
        ctx.save_for_backward(labels, columns, count, torch.cat(list(scores.values()), 1), *sides)
        if scoring.forms and "normalizer" in scores:
            scores["normalizer"] = scores["normalizer"] + scoring.forms[2]
        wanted = order.restore(torch.cat([scores[kind] for kind in scoring.kinds], 1)).view(*labels.shape, -1)
        return wanted.where(labels[..., None] >= 0, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        scoring, (labels, columns, count, kept, *sides) = ctx.scoring, ctx.saved_tensors
        gradient = ctx.order.sort(gradient.where(labels[..., None] >= 0, 0).reshape(labels.numel(), -1))
        if columns is not None:  # each rank holds the scores, and has a share of their gradient
            gradient = ops.all_reduce(gradient, "tp", scoring.num_shards, "sum")
        learns = (*ctx.needs_input_grad[5 : 5 + ctx.num_own], False, False)
        for_rows, for_weight, for_bias = [], None, []
        for chunk in _chunks(scoring, ctx.order, labels, columns, count, sides, ctx.num_own):
            scores = dict(zip(ctx.names, chunk.rows_of(kept).split(1, 1), strict=True))
            of_scores = dict(zip(scoring.kinds, chunk.rows_of(gradient).split(1, 1), strict=True))
            of_products = chunk.gradient(scores, of_scores)
            if learns[0]:
                for_rows.append(
                    chunk.matmuls.times(of_products, sides[1]) if ctx.num_own > 1 else of_products
                )
            if learns[1]:
                for_weight = chunk.matmuls.add_product(for_weight, of_products.T, chunk.own[0])
            if learns[2]:
                for_bias.append(of_products.sum(0, dtype=torch.float32))
        gradients = (
            ctx.order.restore(torch.cat(for_rows)).view(sides[0].shape) if for_rows else None,
            for_weight,
            torch.stack(for_bias).sum(0).to(sides[0].dtype) if for_bias else None,
        )
        return None, None, None, None, None, *gradients[: ctx.num_own], *[None] * (len(sides) - ctx.num_own)


def _chunks(
    scoring: Scoring,
    order: CountedFirst,
    labels: Tensor,
    columns: Tensor | None,
    count: Tensor | None,
    sides: Sequence[Tensor],
    num_own: int,
) -> Iterator["_Chunk"]:
    labels = order.sort(labels.reshape(-1, 1))
    own, teacher = (
        [order.sort(x[0].flatten(0, -2)), *x[1:]] if x else [] for x in (sides[:num_own], sides[num_own:])
    )
    size = -(-len(labels) // scoring.num_chunks)
    for start in range(0, len(labels), size):
        rows = range(start, min(start + size, len(labels)))
        yield _Chunk(scoring, rows, labels, columns, count, own, teacher)


class _Chunk:
    def __init__(
        self,
        scoring: Scoring,
        rows: range,
        labels: Tensor,
        columns: Tensor | None,
        count: Tensor | None,
        own: Sequence[Tensor],
        teacher: Sequence[Tensor],
    ) -> None:
        self._scoring, self._rows, self._columns = scoring, rows, columns
        self._labels, self.matmuls = self.rows_of(labels), Chunk(count, rows.start)
        self.own, self._teacher = (
            [self.rows_of(side[0]), *side[1:]] if side else [] for side in (own, teacher)
        )
        self._x, self._slope = _logits(self.matmuls, self.own, scoring.forms[:3])
        self._takes_softmax = scoring.on_cpu and columns is None and scoring.kinds == ("logprob",)
        if self._takes_softmax:
            self._places = self._labels.clamp(0, self._x.shape[1] - 1)
        else:
            numbers = torch.arange(self._x.shape[1], device=labels.device) if columns is None else columns
            self._is_label = numbers == self._labels

    def rows_of(self, x: Tensor) -> Tensor:
        return x if len(x) == len(self._rows) else ops.take_rows(x, self._rows.start, self._rows.stop)

    def scores(self) -> Scores:
        """Those of the op, and what backward needs besides."""
        x, divergence = self._x, self._scoring.divergence
        if self._takes_softmax:
            logprob = label_logprobs(x, self._places, None, *self.matmuls)[0]
            return {"logprob": logprob.where(self._labels < x.shape[1], math.nan)}
        logits = {"normalizer": x, **self._tempered()}
        tops = self._over_shards(
            {name: self._real(y, -math.inf).amax(1, True) for name, y in logits.items()}, "max"
        )
        shifted = {name: y - tops[name] for name, y in logits.items()}
        weights = {name: self._real(y, -math.inf).exp() for name, y in shifted.items()}
        parts = {**weights, "picked": self._real(x.where(self._is_label, 0))}
        highest = x.shape[1] - 1 if self._columns is None else self._columns.amax()
        parts["is_known"] = (self._labels <= highest).float()
        if "mean_logprob" in self._scoring.kinds:
            parts |= {"all": self._real(x), "size": self._real(torch.ones_like(x))}
        if divergence:
            first, second = ("teacher", "own") if divergence == "forward_kl" else ("own", "teacher")
            parts["gap"] = weights[first] * self._real(shifted[first] - shifted[second])
        sums = self._over_shards({name: y.sum(1, True) for name, y in parts.items()}, "sum")

        scores = {name: tops[name] + sums[name].log() for name in logits}
        # A label beyond the vocabulary stops the run, and the device does not have to wait for that check.
        scores["logprob"] = (sums["picked"] - scores["normalizer"]).where(sums["is_known"] > 0, math.nan)
        if "size" in sums:
            scores |= {
                "mean_logprob": sums["all"] / sums["size"] - scores["normalizer"],
                "size": sums["size"],
            }
        if divergence:
            scores[divergence] = sums["gap"] / sums[first] + (sums[second] / sums[first]).log()
        return scores

    def gradient(self, scores: Scores, of: Scores) -> Tensor:
        """That of the output layer's products, given those `of` the scores."""
        of_label, of_mean = of.get("logprob", 0.0), of.get("mean_logprob", 0.0)
        of_softmax = of.get("normalizer", 0.0) - of_label - of_mean
        if self._takes_softmax:
            total = label_logprobs(self._x, self._places, of["logprob"].float(), *self.matmuls)[1]
        else:
            total = of_softmax * (self._x - scores["normalizer"]).exp() + of_label * self._is_label
        if "size" in scores:
            total = total + of_mean / scores["size"]
        if divergence := self._scoring.divergence:
            own, target = (y - scores[name] for name, y in self._tempered().items())
            if divergence == "forward_kl":
                slope = own.exp() - target.exp()
            else:
                slope = own.exp() * (own - target - scores[divergence])
            total = total + slope * (of[divergence] / self._scoring.temperature)
        return self._real(total if self._slope is None else total * self._slope).to(self.own[0].dtype)

    def _tempered(self) -> Scores:
        if not self._teacher:
            return {}
        target, temperature = (
            _logits(self.matmuls, self._teacher, self._scoring.forms[3:])[0],
            self._scoring.temperature,
        )
        return {"own": self._x / temperature, "teacher": target / temperature}

    def _real(self, x: Tensor, padding: float = 0.0) -> Tensor:
        """With `padding` in the columns that are no token's."""
        return x if self._columns is None else x.masked_fill(self._columns < 0, padding)

    def _over_shards(self, parts: Scores, op: str) -> Scores:
        if self._columns is None:
            return parts
        reduced = ops.all_reduce(torch.stack(list(parts.values())), "tp", self._scoring.num_shards, op)
        return dict(zip(parts, reduced.unbind(), strict=True))


def _logits(
    matmuls: Chunk, side: Sequence[Tensor], form: Sequence[float]
) -> tuple[Tensor, Tensor | float | None]:
    """In fp32, and their derivative by the output layer's products."""
    if len(side) == 1:
        return side[0].float(), None
    logits, slope = capped(matmuls.linear(*side), form[0], form[1] or None)
    return logits.float(), slope
