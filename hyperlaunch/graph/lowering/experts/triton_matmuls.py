"""Grouped matmuls for any GPU that Triton has tensor cores for. They read each expert's rows on the device.

The rows are sorted by expert, and `ends[e]` is where those of expert `e` end. A grid has room for the worst
routing, and a program that finds no rows returns at once.
"""

# mypy: disable-error-code="no-untyped-def, import-not-found, import-untyped"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperlaunch.machine.card import shared_memory_bytes

_LEAST_TILE = 16  # what `tl.dot` takes
_PROGRAMS_TO_CLEAR = 16  # one expert's matrix
_MOST_STAGES = 3  # tiles that are loaded ahead


def linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`weight` is [experts, outputs, inputs]. Rows past the last end are left unwritten."""
    num_experts, num_outputs, num_inputs = weight.shape
    result = rows.new_empty((len(rows), num_outputs))
    tiles = _tiles(len(rows), num_outputs, num_inputs, rows.itemsize, rows.device)
    # Each expert can add one tile that is not full.
    num_row_tiles = len(rows) // tiles["tile_m"] + min(num_experts, len(rows))
    grid = (num_row_tiles * triton.cdiv(num_outputs, tiles["tile_n"]),)
    sizes = num_experts, triton.next_power_of_2(num_experts), num_outputs, num_inputs
    _linear[grid](result, rows, weight, ends, *rows.stride(), *weight.stride(), *sizes, **tiles)
    return result


def add_outer(total: Tensor | None, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Add each expert's `left.T @ right` to `total`, in place. Without a total, the sum starts from zero."""
    sizes = left.shape[1], right.shape[1]
    result = left.new_empty((len(ends), *sizes)) if total is None else total
    tiles = _tiles(*sizes, len(left), left.itemsize, left.device)
    grid = (triton.cdiv(sizes[0], tiles["tile_m"]) * triton.cdiv(sizes[1], tiles["tile_n"]), len(ends))
    strides = *result.stride(), *left.stride(), *right.stride()
    _add_outer[grid](result, left, right, ends, *strides, *sizes, total is None, **tiles)
    return result


def clear_idle(total: Tensor, ends: Tensor) -> None:
    """Zero the matrices of the experts that have no rows. Each is dense."""
    _clear_idle[(len(ends), _PROGRAMS_TO_CLEAR)](total, ends, total.stride(0), block=2048)


@cache
def _tiles(m: int, n: int, k: int, itemsize: int, device: torch.device) -> dict[str, int]:
    """For [m, k] @ [k, n]: the largest tiles of which the card's shared memory holds all stages."""
    choices = [(128, 256, 64), (128, 128, 64), (128, 128, 32), (64, 64, 32)]
    for most in choices[-1:] if itemsize == 4 else choices:  # fp32 is multiplied in registers
        tile_m, tile_n, tile_k = (
            min(max(triton.next_power_of_2(size), _LEAST_TILE), limit)
            for size, limit in zip((m, n, k), most, strict=True)
        )
        if _MOST_STAGES * (tile_m + tile_n) * tile_k * itemsize <= shared_memory_bytes(device):
            break
    num_warps = 8 if tile_m * tile_n > 128 * 128 else 4
    return {
        "tile_m": tile_m,
        "tile_n": tile_n,
        "tile_k": tile_k,
        "num_warps": num_warps,
        "num_stages": _MOST_STAGES,
    }


@triton.jit
def _linear(
    result, rows, weight, ends, row_stride, input_stride, expert_stride, out_stride, in_stride,
    num_experts: tl.constexpr, padded_experts: tl.constexpr, num_outputs: tl.constexpr,
    num_inputs: tl.constexpr, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a tile of rows and an expert, so both stay in the cache.
    num_column_tiles: tl.constexpr = (num_outputs + tile_n - 1) // tile_n
    row_tile, column_tile = tl.program_id(0) // num_column_tiles, tl.program_id(0) % num_column_tiles

    experts = tl.arange(0, padded_experts)
    stops = tl.load(ends + experts, experts < num_experts, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < num_experts), 0)
    num_tiles = (stops - starts + tile_m - 1) // tile_m
    own_tile = row_tile - (tl.cumsum(num_tiles, 0) - num_tiles)  # counted from each expert's first
    is_owner = (own_tile >= 0) & (own_tile < num_tiles)
    stop = tl.sum(tl.where(is_owner, stops, 0), 0)
    if stop == 0:
        return
    expert = tl.sum(tl.where(is_owner, experts, 0), 0).to(tl.int64)
    first = tl.sum(tl.where(is_owner, starts + own_tile * tile_m, 0), 0).to(tl.int64)

    m, n, k = first + tl.arange(0, tile_m), column_tile * tile_n + tl.arange(0, tile_n), tl.arange(0, tile_k)
    has_row, has_output = m[:, None] < stop, n[None, :] < num_outputs
    left = rows + m[:, None] * row_stride + k[None, :] * input_stride
    right = weight + expert * expert_stride + k[:, None] * in_stride + n[None, :] * out_stride
    sums = tl.zeros([tile_m, tile_n], tl.float32)
    for done in range(0, num_inputs, tile_k):
        a = tl.load(left, has_row & (k[None, :] < num_inputs - done), 0.0)
        b = tl.load(right, has_output & (k[:, None] < num_inputs - done), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
        left += tile_k * input_stride
        right += tile_k * in_stride
    tl.store(result + m[:, None] * num_outputs + n[None, :], sums, has_row & has_output)


@triton.jit
def _add_outer(
    total, left, right, ends, expert_stride, m_stride, n_stride,
    left_row_stride, left_stride, right_row_stride, right_stride,
    size_m: tl.constexpr, size_n: tl.constexpr, is_first: tl.constexpr,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(1)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if (start == stop) & (not is_first):
        return
    num_column_tiles: tl.constexpr = (size_n + tile_n - 1) // tile_n
    m = tl.program_id(0) // num_column_tiles * tile_m + tl.arange(0, tile_m)[:, None]
    n = tl.program_id(0) % num_column_tiles * tile_n + tl.arange(0, tile_n)[None, :]
    k = tl.arange(0, tile_k)
    left += (start.to(tl.int64) + k[None, :]) * left_row_stride + m * left_stride
    right += (start.to(tl.int64) + k[:, None]) * right_row_stride + n * right_stride
    sums = tl.zeros([tile_m, tile_n], tl.float32)
    remaining = stop - start
    for _ in range(start, stop, tile_k):
        a = tl.load(left, (m < size_m) & (k[None, :] < remaining), 0.0)
        b = tl.load(right, (n < size_n) & (k[:, None] < remaining), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
        left += tile_k * left_row_stride
        right += tile_k * right_row_stride
        remaining -= tile_k
    total += expert.to(tl.int64) * expert_stride + m * m_stride + n * n_stride
    inside = (m < size_m) & (n < size_n)
    if not is_first:
        sums += tl.load(total, inside, 0.0).to(tl.float32)
    tl.store(total, sums, inside)


@triton.jit
def _clear_idle(total, ends, size, block: tl.constexpr):
    expert = tl.program_id(0)
    if tl.load(ends + expert - 1, expert > 0, 0) == tl.load(ends + expert):
        first = tl.program_id(1) * block
        while first < size:
            places = first + tl.arange(0, block)
            tl.store(total + expert.to(tl.int64) * size + places, 0.0, places < size)
            first += tl.num_programs(1) * block
