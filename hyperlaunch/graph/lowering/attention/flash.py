"""Flash attention over documents, windows and chunks, with a grid that fits each batch.

The kernel (Dao, 2023, arXiv:2307.08691) takes segments of queries, each with a segment of keys, and starts
blocks for every segment as if it were the longest. The host has the positions, so it gives the true count and
length. Where lengths differ too much even for that, it splits the segments among several calls. On cards
where cuDNN is faster, `cudnn.py` takes the bulk of each long segment.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.compat import FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD
from hyperlaunch.graph.ir.attention import Attention
from hyperlaunch.graph.lowering.attention import cudnn, flash_versions
from hyperlaunch.graph.lowering.attention.formula_ops import empty_results, merge_pieces
from hyperlaunch.graph.lowering.attention.ranges import Rows, visible_ranges

MOST_WIDTH = 256
_BLOCK = 128  # tokens that one block of the kernel works on
_MOST_BLOCKS_FOR_WORK = 3  # a call starts at most this many blocks for each one that has tokens


class Call(NamedTuple):
    """A call of the kernel: its rows of the batch, its columns of `ends`, and its longest segments."""

    query_start: int
    query_stop: int
    key_start: int
    key_stop: int
    ends_start: int
    ends_stop: int
    max_queries: int
    max_keys: int
    is_causal: int  # a segment's queries are its last keys; else each of them sees all of its keys
    on_cudnn: int  # It then has one segment.

    @property
    def queries(self) -> slice:
        return slice(self.query_start, self.query_stop)

    @property
    def keys(self) -> slice:
        return slice(self.key_start, self.key_stop)

    def arguments(self, ends: Tensor) -> tuple[Tensor, Tensor, int, int, float, bool]:
        query_ends, key_ends = ends[:, self.ends_start : self.ends_stop]
        # The kernel takes a bound of one query to mean decoding, and then reshapes its results.
        return query_ends, key_ends, max(self.max_queries, 2), self.max_keys, 0.0, bool(self.is_causal)


def options_for(attention: Attention) -> dict[str, Any]:
    window = {"window_size_left": attention.window - 1, "window_size_right": 0} if attention.window else {}
    return {"scale": attention.scale, **window}


def _tables(
    positions: Tensor | None, attention: Attention, sizes: list[int], has_cudnn: bool, **options: Any
) -> tuple[Tensor, Tensor]:
    """A row's segments begin with its documents, its chunks and its two stretches. A long one has 3 tiles."""
    most = 2 + (0 if positions is None else sizes[3])
    most += attention.length // attention.chunk if attention.chunk else 0
    most += 3 * (sizes[1] // cudnn.LEAST_TILE) if has_cudnn else 0
    most *= sizes[0]
    calls = torch.zeros((most, len(Call._fields)), dtype=torch.int64)
    return calls, torch.zeros((2, 2 * most), dtype=torch.int32, **options)


@torch.library.custom_op("hyperlaunch::kernel_calls", mutates_args=())
def _kernel_calls(
    positions: Tensor | None,
    attention: str,
    stretches: list[Tensor],
    sizes: list[int],
    is_causal: bool,
    has_cudnn: bool,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """A `Call` in each row, followed by rows of zeros; and on `device`, the ends of their segments.

    `stretches` are those of the queries and of the keys, and `sizes` count the batch, the queries,
    the keys, and the most documents in a row.
    """
    described, (batch, num_queries, num_keys, _) = Attention.named(attention), sizes
    rows = Rows(stretches[0], num_queries), Rows(stretches[1], num_keys)
    ranges = visible_ranges(replace(described, window=None), positions, *rows)  # the kernel has the window
    starts, stops = _segments(ranges.numpy() + num_keys * np.arange(batch)[:, None], is_causal)
    listed = []  # for each call: the ends of its segments, whether it is causal, and whether it is cuDNN's
    for index in np.flatnonzero(stops[0] - starts[0] >= cudnn.LEAST_TILE) if has_cudnn else ():
        queries, keys = map(range, starts[:, index], stops[:, index])
        for tile in cudnn.tiles_of(queries, keys, is_causal, described.window, (num_queries, num_keys)):
            own = np.array([(side.start, side.stop) for side in (tile.queries, tile.keys)])
            listed.append((own, tile.is_causal, tile.on_cudnn))
            starts[0, index] = tile.queries.stop
    has_queries = starts[0] < stops[0]
    starts, stops = starts[:, has_queries], stops[:, has_queries]
    for first, stop in _groups(starts, stops):
        own = np.concatenate([starts[:, first : first + 1], stops[:, first:stop]], 1)
        listed.append((own, is_causal, False))

    calls, ends = _tables(positions, described, sizes, has_cudnn, pin_memory=device.type == "cuda")
    column = 0
    for row, (own, *flags) in enumerate(listed):
        columns = (column, column + own.shape[1])
        ends.numpy()[:, slice(*columns)] = own - own[:, :1]
        calls.numpy()[row] = (*own[0, [0, -1]], *own[1, [0, -1]], *columns, *np.diff(own).max(1), *flags)
        column = columns[1]
    return calls, ends.to(device, non_blocking=True)


def _segments(ranges: np.ndarray, is_causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Where each starts and stops, as [queries and keys, segments]. Queries without keys have none."""
    first, stop = ranges.reshape(2, -1)
    has_keys = first < stop
    goes_on = has_keys[1:] & has_keys[:-1] & (np.diff(first) == 0) & (np.diff(stop) == is_causal)
    begins = np.flatnonzero(has_keys & np.append(True, ~goes_on))
    ends = np.flatnonzero(has_keys & np.append(~goes_on, True))
    return np.stack([begins, first[begins]]), np.stack([ends + 1, stop[ends]])


def _groups(starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[int, int]]:
    """Stretches of segments that adjoin, each as long as its grid stays in proportion."""
    blocks = -(-(stops - starts) // _BLOCK)
    adjoins_next = np.append((starts[:, 1:] == stops[:, :-1]).all(0), False)
    first = 0
    while first < starts.shape[1]:
        ahead = blocks[:, first : first + 1 + int(adjoins_next[first:].argmin())]
        grids = np.maximum.accumulate(ahead, axis=1) * np.arange(1, ahead.shape[1] + 1)
        in_proportion = (grids <= _MOST_BLOCKS_FOR_WORK * ahead.cumsum(1)).all(0)
        stop = first + int(np.flatnonzero(in_proportion)[-1]) + 1
        yield first, stop
        first = stop


def _read(calls: Tensor) -> list[Call]:
    rows = calls.numpy()
    return [Call(*row) for row in rows[rows.any(1)].tolist()]


@torch.library.custom_op("hyperlaunch::packed_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, calls: Tensor, ends: Tensor, attention: str, num_keys: float
) -> tuple[Tensor, Tensor]:
    """As `banded.forward`. `num_keys`, the mean for a query, is for costs."""
    q, k, v = (x.flatten(0, 1) for x in (query, key, value))
    options, listed = options_for(Attention.named(attention)), _read(calls)

    def attend(call: Call) -> tuple[Tensor, Tensor]:
        inputs = q[call.queries], k[call.keys], v[call.keys]
        if call.on_cudnn:
            return cudnn.forward(*inputs, bool(call.is_causal), options["scale"])
        flash_versions.use_newest(q.shape[2], q.dtype, q.device)
        output, sums, *_ = FLASH_ATTENTION(*_widened(inputs), *call.arguments(ends), False, **options)
        return output[..., : v.shape[2]], sums

    if [call.queries for call in listed] == [slice(0, len(q))]:
        output, sums = attend(listed[0])
    else:
        output = q.new_zeros((*q.shape[:2], v.shape[2]))
        sums = q.new_full((q.shape[1], len(q)), -math.inf, dtype=torch.float32)
        for rows, tiles in groupby(listed, lambda call: call.queries):
            output[rows], sums[:, rows] = reduce(_merged, map(attend, tiles))
    by_row = sums.unflatten(1, (len(query), -1)).transpose(0, 1)
    return output.contiguous().unflatten(0, query.shape[:2]), by_row.contiguous()


def _merged(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    output, sums = merge_pieces(*(x[None] for x in (*first, *second)), first[0].dtype)
    return output[0], sums[0]


def _widened(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """Flash attention needs one width. Values come narrower than the keys only for cuDNN's sake."""
    width = max(x.shape[2] for x in tensors)
    return [x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in tensors]


@torch.library.custom_op("hyperlaunch::packed_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    calls: Tensor,
    ends: Tensor,
    attention: str,
    num_keys: float,
) -> tuple[Tensor, Tensor, Tensor]:
    of_output, q, k, v, mixed = (x.flatten(0, 1) for x in (gradient, query, key, value, output))
    options, listed = options_for(Attention.named(attention)), _read(calls)
    sums = sums.transpose(0, 1).flatten(1)
    no_dropout = query.new_empty(2, dtype=torch.uint64)  # the generator's state, which is not read

    def differentiate(call: Call) -> list[Tensor]:
        rows = call.queries
        tensors = of_output[rows], q[rows], k[call.keys], v[call.keys], mixed[rows]
        own_sums = sums[:, rows].contiguous()
        if call.on_cudnn:
            return cudnn.backward(tensors, own_sums, bool(call.is_causal), options["scale"])
        dq, dk, dv = FLASH_ATTENTION_BACKWARD(
            *_widened(tensors), own_sums, *call.arguments(ends), *[no_dropout] * 2, **options
        )
        return [dq, dk, dv[..., : v.shape[2]]]

    if [(call.queries, call.keys) for call in listed] == [(slice(0, len(q)), slice(0, len(k)))]:
        dq, dk, dv = (x.contiguous() for x in differentiate(listed[0]))
    else:  # a key may meet no query, or those of several calls
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        for call in listed:
            for total, part in zip(
                (dq[call.queries], dk[call.keys], dv[call.keys]), differentiate(call), strict=True
            ):
                total += part
            del part
    return dq.view(query.shape), dk.view(key.shape), dv.view(value.shape)


def _empty_tables(positions: Tensor | None, attention: str, stretches: Any, sizes: Any, *rest: Any) -> Any:
    return _tables(positions, Attention.named(attention), sizes, rest[1], device=rest[2])


_kernel_calls.register_fake(_empty_tables)
_forward.register_fake(empty_results)
_backward.register_fake(lambda gradient, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))

kernel_calls = torch.ops.hyperlaunch.kernel_calls.default
packed_attention = torch.ops.hyperlaunch.packed_attention.default
packed_attention_backward = torch.ops.hyperlaunch.packed_attention_backward.default
