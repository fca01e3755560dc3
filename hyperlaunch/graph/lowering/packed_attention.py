"""Flash attention over packed documents, with a grid that fits the documents of each batch.

The kernel (Dao, 2023, arXiv:2307.08691) starts blocks for every segment as if it were the longest. The host
has the positions, so it gives the true count and length. Where lengths differ too much even for that, it
splits the segments among several calls.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.compat import FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD
from hyperlaunch.config.schema.layout import max_documents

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

    @property
    def queries(self) -> slice:
        return slice(self.query_start, self.query_stop)

    @property
    def keys(self) -> slice:
        return slice(self.key_start, self.key_stop)

    def segments(self, ends: Tensor) -> tuple[Tensor, Tensor, int, int]:
        query_ends, key_ends = ends[:, self.ends_start : self.ends_stop]
        # The kernel takes a bound of one query to mean decoding, and then reshapes its results.
        return query_ends, key_ends, max(self.max_queries, 2), self.max_keys


def segment_ends(
    positions: Tensor | None,
    places: Tensor | None,
    run: int,
    run_length: int,
    batch: int,
    length: int,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Where each segment of queries, and of keys, ends in the flattened batch. Many segments may be empty.

    A document's segment holds its queries within the run, and its keys up to the last of those: the kernel
    aligns the causal mask at the end. A last segment without queries takes the keys after the run.
    """
    if positions is None:
        ends = torch.full((batch, 1), length, device=device)
    else:
        # Document 0 is whatever comes before the first position 0.
        numbers = torch.arange(max_documents(length) + 1, device=device).repeat(batch, 1)
        ends = torch.searchsorted((positions == 0).cumsum(1), numbers, right=True)
    start = torch.zeros((), dtype=torch.int64, device=device) if places is None else places[run * run_length]
    key_ends = F.pad(torch.minimum(ends, start + run_length), (0, 1), value=length)
    query_ends = (key_ends - start).clamp(0, run_length)
    rows = torch.arange(batch, device=device)[:, None]
    return (
        F.pad((query_ends + rows * run_length).flatten(), (1, 0)).int(),
        F.pad((key_ends + rows * length).flatten(), (1, 0)).int(),
    )


def _tables(positions: Tensor, **ends_options: Any) -> tuple[Tensor, Tensor]:
    most = len(positions) * (max_documents(positions.shape[1]) + 1)
    calls = torch.zeros((most, len(Call._fields)), dtype=torch.int64)
    return calls, torch.zeros((2, 2 * most), dtype=torch.int32, **ends_options)


@torch.library.custom_op("hyperlaunch::kernel_calls", mutates_args=())
def _kernel_calls(
    positions: Tensor, places: Tensor | None, run: int, run_length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A `Call` in each row, followed by rows of zeros; and on `device`, the ends of their segments."""
    batch, length = positions.shape
    all_ends = segment_ends(positions, places, run, run_length, batch, length, positions.device)
    bounds = torch.stack(all_ends).numpy()  # [queries and keys, segments + 1]
    calls, ends = _tables(positions, pin_memory=device.type == "cuda")
    column = 0
    for row, (first, stop) in enumerate(_groups(np.diff(bounds))):
        own = bounds[:, first : stop + 1]
        columns = (column, column + own.shape[1])
        ends.numpy()[:, slice(*columns)] = own - own[:, :1]
        calls.numpy()[row] = (*own[0, [0, -1]], *own[1, [0, -1]], *columns, *np.diff(own).max(1))
        column = columns[1]
    return calls, ends.to(device, non_blocking=True)


def _groups(lengths: np.ndarray) -> Iterator[tuple[int, int]]:
    """Stretches of neighbouring segments that have queries, each as long as its grid stays in proportion."""
    blocks = -(-lengths // _BLOCK)
    has_queries = np.append(lengths[0] > 0, False)
    first = 0
    while has_queries[first:].any():
        first += int(has_queries[first:].argmax())
        ahead = blocks[:, first : first + int(has_queries[first:].argmin())]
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
    query: Tensor, key: Tensor, value: Tensor, calls: Tensor, ends: Tensor, max_k: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Of [tokens, heads, width] inputs, the output and [heads, tokens] log-sum-exps. `max_k` is for costs."""

    def attend(call: Call) -> tuple[Tensor, Tensor]:
        inputs = query[call.queries], key[call.keys], value[call.keys]
        return FLASH_ATTENTION(*inputs, *call.segments(ends), 0.0, True, False, scale=scale)[:2]

    first, *others = _read(calls)
    if not others:
        output, sums = attend(first)
        return output.contiguous(), sums
    output, sums = _results(query)
    for call in (first, *others):
        output[call.queries], sums[:, call.queries] = attend(call)
    return output, sums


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
    max_k: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    no_dropout = query.new_empty(2, dtype=torch.uint64)  # the generator's state, which is not read

    def differentiate(call: Call) -> tuple[Tensor, Tensor, Tensor]:
        inputs = gradient[call.queries], query[call.queries], key[call.keys], value[call.keys]
        results = output[call.queries], sums[:, call.queries].contiguous()
        options = 0.0, True, no_dropout, no_dropout
        return FLASH_ATTENTION_BACKWARD(*inputs, *results, *call.segments(ends), *options, scale=scale)

    first, *others = _read(calls)
    if not others and first.keys == slice(0, len(key)):
        of_query, of_key, of_value = differentiate(first)
        return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()
    # Under context parallelism, some keys meet no query of this run.
    of_query, of_key, of_value = (
        query.new_empty(query.shape),
        key.new_zeros(key.shape),
        value.new_zeros(value.shape),
    )
    for call in (first, *others):
        of_query[call.queries], of_key[call.keys], of_value[call.keys] = differentiate(call)
    return of_query, of_key, of_value


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((query.shape[1], len(query)), dtype=torch.float32)


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    query, key, value, calls, ends, *ctx.options = inputs
    ctx.save_for_backward(query, key, value, *output, calls, ends)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return (*_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.options), None, None, None, None)


_kernel_calls.register_fake(lambda positions, places, run, length, device: _tables(positions, device=device))
_forward.register_fake(_results)
_forward.register_autograd(_gradients, setup_context=_remember)
_backward.register_fake(lambda gradient, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))

kernel_calls = torch.ops.hyperlaunch.kernel_calls.default
packed_attention = torch.ops.hyperlaunch.packed_attention.default
