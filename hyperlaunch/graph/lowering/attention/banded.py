"""Attention for one band of queries at a time, so that no mask or score exists for the whole sequence.

This is what CPUs run. A band there meets only the keys that one of its queries can see. A GPU runs it only
where it has no other kernel, and takes all keys, since reading the ranges would make the host wait.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hyperlaunch.compat import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from hyperlaunch.graph.ir.attention import Attention

_MOST_SCORES = 2**24  # in a band that is written out


def band_size(attention: Attention, query: Tensor, key: Tensor, on_gpu: bool) -> int:
    """Narrow bands skip more keys, and wide ones make better use of the kernel."""
    batch, num_queries, heads, _ = query.shape
    size = min(max(num_queries // 4, 128), 256, num_queries)
    if on_gpu or attention.score or attention.kept:
        size = min(size, max(_MOST_SCORES // (batch * heads * key.shape[1]), 16))
    return size


@dataclass(frozen=True)
class _Band:
    attention: Attention
    queries: slice
    keys: slice
    ranges: Tensor

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each as [batch, heads, tokens, width]."""
        return [x.transpose(1, 2) for x in (query[:, self.queries], key[:, self.keys], value[:, self.keys])]

    def visible(self, operands: Sequence[Tensor]) -> Tensor:
        start, stop = self.ranges[:, :, None, self.queries, None]
        keys = torch.arange(self.keys.start, self.keys.stop, device=start.device)
        inside = (start <= keys) & (keys < stop)
        return inside & self.attention.mask(self._cut(operands)) if self.attention.mask else inside

    def scores(self, query: Tensor, key: Tensor, operands: Sequence[Tensor]) -> Tensor:
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ _for_each_head(key.to(wide), query).mT * self.attention.scale
        if self.attention.score:
            scores = self.attention.score(self._cut(operands), scores).to(wide)
        return scores.masked_fill(~self.visible(operands), -math.inf)

    def mix(self, weights: Tensor, value: Tensor, operands: Sequence[Tensor]) -> Tensor:
        if self.attention.kept:
            weights = weights * self.attention.kept(self._cut(operands))
        return weights @ _for_each_head(value.to(weights.dtype), weights)

    def _cut(self, operands: Sequence[Tensor]) -> list[Tensor]:
        def cut(x: Tensor) -> Tensor:
            if x.shape[2] > 1:
                return x[:, :, self.queries]
            return x[..., self.keys] if x.shape[3] > 1 else x

        return [x if index in self.attention.tables else cut(x) for index, x in enumerate(operands)]


def _bands(attention: Attention, query: Tensor, key: Tensor, ranges: Tensor) -> Iterator[_Band]:
    size = band_size(attention, query, key, query.is_cuda)
    for start in range(0, query.shape[1], size):
        queries, keys = slice(start, start + size), slice(0, key.shape[1])
        if not query.is_cuda:
            first, stop = ranges[:, :, queries].numpy()
            if not (seen := first < stop).any():
                continue
            keys = slice(int(first[seen].min()), int(stop[seen].max()))
        yield _Band(attention, queries, keys, ranges)


def forward(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, attention: Attention, operands: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps as [batch, heads, queries]. A query without keys gets 0 and -inf."""
    batch, num_queries, heads, _ = query.shape
    output = query.new_zeros((batch, num_queries, heads, value.shape[3]))
    wide = torch.promote_types(query.dtype, torch.float32)
    sums = query.new_full((batch, heads, num_queries), -math.inf, dtype=wide)
    for band in _bands(attention, query, key, ranges):
        q, k, v = band.inputs(query, key, value)
        if _is_fused(attention, query, value):
            visible = band.visible(operands)
            mixed, own_sums = CPU_ATTENTION(q, k, v, attn_mask=_additive(visible, q), scale=attention.scale)
            own_sums = own_sums.masked_fill(~visible.any(-1), -math.inf)
        else:
            scores = band.scores(q, k, operands)
            own_sums = scores.logsumexp(-1)
            mixed = band.mix((scores - finite(own_sums)[..., None]).exp(), v, operands)
        output[:, band.queries], sums[..., band.queries] = mixed.transpose(1, 2), own_sums
    return output, sums


def backward(
    gradient: Tensor,
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    sums_gradient: Tensor | None,
    ranges: Tensor,
    attention: Attention,
    operands: list[Tensor],
    learned: list[int],
) -> list[Tensor]:
    """The gradients of the query, key and value in `inputs`, and of the `learned` operands.

    `results` are the output and the log-sum-exps of the whole attention, of which these keys may be a piece.
    """
    query, key, value = inputs
    totals = [x.new_zeros(x.shape) for x in (*inputs, *(operands[index] for index in learned))]
    for band in _bands(attention, query, key, ranges):
        q, k, v = band.inputs(query, key, value)
        of_output, output = (x[:, band.queries].transpose(1, 2) for x in (gradient, results[0]))
        sums = finite(results[1][..., band.queries])
        if _is_fused(attention, query, value) and sums_gradient is None:
            options = {"attn_mask": _additive(band.visible(operands), q), "scale": attention.scale}
            found = CPU_ATTENTION_BACKWARD(of_output, q, k, v, output, sums, 0.0, False, **options)
        else:
            of_total = -(of_output.float() * output).sum(-1)
            of_total += 0 if sums_gradient is None else sums_gradient[..., band.queries]
            found = _differentiate(band, (q, k, v), operands, learned, sums, (of_output.float(), of_total))
        for total, part in zip((*band.inputs(*totals[:3]), *totals[3:]), found, strict=True):
            total += part
    return totals


def _differentiate(
    band: _Band,
    inputs: Sequence[Tensor],
    operands: list[Tensor],
    learned: list[int],
    sums: Tensor,
    gradients: tuple[Tensor, Tensor],
) -> Sequence[Tensor]:
    """Softmax's normalizer is held fixed. Its share of the gradient comes in by the total of the weights."""

    def mix_and_total(q: Tensor, k: Tensor, v: Tensor, *trained: Tensor) -> tuple[Tensor, Tensor]:
        given = dict(zip(learned, trained, strict=True))
        current = [given.get(index, x) for index, x in enumerate(operands)]
        weights = (band.scores(q, k, current) - sums[..., None]).exp()
        return band.mix(weights, v, current), weights.sum(-1)

    return torch.func.vjp(mix_and_total, *inputs, *(operands[index] for index in learned))[1](gradients)


def finite(sums: Tensor) -> Tensor:
    """Log-sum-exps that can be subtracted from -inf."""
    return sums.masked_fill(sums == -math.inf, 0)


def _is_fused(attention: Attention, query: Tensor, value: Tensor) -> bool:
    is_plain = not attention.score and not attention.kept and query.shape[3] == value.shape[3]
    return is_plain and not query.is_cuda and query.stride(3) == value.stride(3) == 1


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible, -math.inf)


def _for_each_head(keys: Tensor, queries: Tensor) -> Tensor:
    return keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
