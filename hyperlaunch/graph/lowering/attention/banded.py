"""Attention for one band of queries at a time, so that no mask or score exists for the whole sequence.

This is what CPUs run. A band there meets only the keys that one of its queries can see, be they a range or,
as in a tree, scattered. A GPU runs it only where it has no other kernel, and takes all keys, since reading
the ranges would make the host wait.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.compat import CPU_ATTENTION, CPU_ATTENTION_BACKWARD
from hyperlaunch.graph.ir.attention import Attention

_MOST_SCORES = 2**24  # in a band that is written out
_NARROWEST, _WIDEST = 64, 256  # queries in a band
_MOST_SHARE_GATHERED = 0.9  # of a range's keys. Beyond it, copying them costs more than it spares.


def band_size(attention: Attention, query: Tensor, key: Tensor, on_gpu: bool) -> int:
    """Narrow bands skip more keys, and wide ones make better use of the kernel."""
    batch, num_queries, heads, _ = query.shape
    size = min(_size_for(num_queries), num_queries)
    if on_gpu or attention.score or attention.kept:
        size = min(size, max(_MOST_SCORES // (batch * heads * key.shape[1]), 16))
    return size


def _size_for(num_keys: int) -> int:
    return min(max(num_keys // 4, _NARROWEST), _WIDEST)


@dataclass(frozen=True)
class _Band:
    attention: Attention
    rows: slice
    queries: slice
    keys: slice | Tensor  # a range, or some places
    visible: Tensor  # [rows or 1, heads or 1, queries, keys]

    def of_queries(self, x: Tensor) -> Tensor:
        """From [batch, tokens, heads, width] to a view of [rows, heads, queries, width]."""
        return x[self.rows, self.queries].transpose(1, 2)

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each as [rows, heads, tokens, width]."""
        if isinstance(self.keys, slice):
            key, value = (x[self.rows, self.keys] for x in (key, value))
        else:
            key, value = (x[self.rows].index_select(1, self.keys) for x in (key, value))
        return [self.of_queries(query), key.transpose(1, 2), value.transpose(1, 2)]

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        """The adjoint of what `inputs` does with the keys."""
        if isinstance(self.keys, slice):
            total[self.rows, self.keys].add_(part.transpose(1, 2))
        else:
            for row, own in zip(total[self.rows], part.to(total.dtype), strict=True):
                row.index_add_(0, self.keys, own.transpose(0, 1).contiguous())

    def scores(self, query: Tensor, key: Tensor, operands: Sequence[Tensor]) -> Tensor:
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ _for_each_head(key.to(wide), query).mT * self.attention.scale
        if self.attention.score:
            scores = self.attention.score(self._cut(operands), scores).to(wide)
        return scores.masked_fill(~self.visible, -math.inf)

    def mix(self, weights: Tensor, value: Tensor, operands: Sequence[Tensor]) -> Tensor:
        if self.attention.kept:
            weights = weights * self.attention.kept(self._cut(operands))
        return weights @ _for_each_head(value.to(weights.dtype), weights)

    def _cut(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return _cut(self.attention, operands, self.rows, self.queries, self.keys)


def _cut(
    attention: Attention, operands: Sequence[Tensor], rows: slice, queries: slice, keys: slice | Tensor
) -> list[Tensor]:
    def cut(x: Tensor) -> Tensor:
        x = x[rows] if len(x) > 1 else x
        if x.shape[2] > 1:
            return x[:, :, queries]
        return x[..., keys] if x.shape[3] > 1 else x

    return [x if index in attention.tables else cut(x) for index, x in enumerate(operands)]


def _bands(
    attention: Attention, query: Tensor, key: Tensor, ranges: Tensor, operands: Sequence[Tensor]
) -> Iterator[_Band]:
    size, (batch, num_queries, _, _) = band_size(attention, query, key, query.is_cuda), query.shape
    # Long packed rows go one by one, since each sees other keys.
    are_apart = not query.is_cuda and ranges.shape[1] > 1 and num_queries > _WIDEST
    for rows in [slice(row, row + 1) for row in range(batch)] if are_apart else [slice(None)]:
        if query.is_cuda:
            every_key = slice(0, key.shape[1])
            tiles = [(slice(start, start + size), every_key) for start in range(0, num_queries, size)]
        else:
            firsts, stops = ranges[:, rows].numpy()
            tiles = _tiles(firsts, stops, size)
        for queries, keys in tiles:
            first, stop = ranges[:, rows, None, queries, None]
            places = torch.arange(keys.start, keys.stop, device=query.device)
            visible = (first <= places) & (places < stop)
            if attention.mask:
                visible = visible & attention.mask(_cut(attention, operands, rows, queries, keys))
            if attention.mask and not query.is_cuda:
                needed = visible.flatten(0, 2).view(torch.uint8).amax(0).nonzero().flatten()
                if len(needed) <= _MOST_SHARE_GATHERED * len(places):
                    if len(needed):
                        yield _Band(attention, rows, queries, places[needed], visible.index_select(3, needed))
                    continue
            yield _Band(attention, rows, queries, keys, visible)


def _tiles(firsts: np.ndarray, stops: np.ndarray, widest: int) -> list[tuple[slice, slice]]:
    """Bands of queries, each with the keys that it sees in any row. The ranges are [rows, queries].

    A band that spans two documents would multiply the queries of each by the keys of both.
    """
    is_seen = firsts < stops
    firsts = np.where(is_seen, firsts, stops.max()).min(0)
    stops = np.where(is_seen, stops, 0).max(0)
    bounds = [0]
    for start in (np.flatnonzero((firsts[1:] >= stops[:-1]) & (firsts < stops)[1:]) + 1).tolist():
        if start - bounds[-1] >= _NARROWEST // 2:
            bounds.append(start)
    tiles = []
    for start, stop in pairwise([*bounds, len(firsts)]):
        size = min(_size_for(int((stops[start:stop] - firsts[start:stop]).max())), widest)
        for at in range(start, stop, size):
            queries = slice(at, min(at + size, stop))
            keys = slice(int(firsts[queries].min()), int(stops[queries].max()))
            if keys.start < keys.stop:
                tiles.append((queries, keys))
    return tiles


def forward(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, attention: Attention, operands: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exps as [batch, heads, queries]. A query without keys gets 0 and -inf."""
    batch, num_queries, heads, _ = query.shape
    output = query.new_zeros((batch, num_queries, heads, value.shape[3]))
    wide = torch.promote_types(query.dtype, torch.float32)
    sums = query.new_full((batch, heads, num_queries), -math.inf, dtype=wide)
    for band in _bands(attention, query, key, ranges, operands):
        q, k, v = band.inputs(query, key, value)
        if _is_fused(attention, query, value):
            visible = band.visible
            mixed, own_sums = CPU_ATTENTION(q, k, v, attn_mask=_additive(visible, q), scale=attention.scale)
            own_sums = own_sums.masked_fill(~visible.any(-1), -math.inf)
        else:
            scores = band.scores(q, k, operands)
            own_sums = scores.logsumexp(-1)
            mixed = band.mix((scores - finite(own_sums)[..., None]).exp(), v, operands)
        band.of_queries(output).copy_(mixed)
        sums[band.rows, :, band.queries] = own_sums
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
    for band in _bands(attention, query, key, ranges, operands):
        q, k, v = band.inputs(query, key, value)
        of_output, output = band.of_queries(gradient), band.of_queries(results[0])
        sums = finite(results[1][band.rows, :, band.queries])
        if _is_fused(attention, query, value) and sums_gradient is None:
            options = {"attn_mask": _additive(band.visible, q), "scale": attention.scale}
            found = CPU_ATTENTION_BACKWARD(of_output, q, k, v, output, sums, 0.0, False, **options)
        else:
            of_total = -(of_output.float() * output).sum(-1)
            of_total += 0 if sums_gradient is None else sums_gradient[band.rows, :, band.queries]
            found = _differentiate(band, (q, k, v), operands, learned, sums, (of_output.float(), of_total))
        band.of_queries(totals[0]).add_(found[0])
        band.add_to_keys(totals[1], found[1])
        band.add_to_keys(totals[2], found[2])
        for total, part in zip(totals[3:], found[3:], strict=True):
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
