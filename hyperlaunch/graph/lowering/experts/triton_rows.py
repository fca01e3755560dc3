"""The steps of `rows.py` as GPU kernels that read on the device how many rows are in use.

A buffer has room for the worst routing, which is `ep.size` times the usual one. Inductor's kernels would
pass over all of it. These stop at the last row in use, and neither read nor write beyond it.
"""

# mypy: disable-error-code="no-untyped-def, import-not-found, import-untyped"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hyperlaunch.graph.lowering.experts.rows import Window
from hyperlaunch.nn.experts.routed import Activation

_MOST_PROGRAMS = 8192  # each goes on to the row that lies this far ahead
_MOST_COLUMNS = 2048  # at one time


def take(window: Window, x: Tensor, index: Tensor) -> Tensor:
    rows = x.new_empty((window.stop - window.start, x.shape[1]))
    _take[_grid(len(rows))](rows, x.contiguous(), index, *_bounds(window), **_columns(x.shape[1]))
    return rows


def add(window: Window, total: Tensor, term: Tensor, scale: float) -> Tensor:
    _add[_grid(len(total))](total, term, scale, *_bounds(window), **_columns(total.shape[1]))
    return total


def activate(window: Window, features: Tensor, scales: Tensor, activation: Activation) -> Tensor:
    hidden = features.new_empty((len(features), features.shape[1] // activation.num_parts))
    form = _columns(hidden.shape[1]) | _form(activation)
    _activate[_grid(len(hidden))](hidden, features, scales, *_bounds(window), **form)
    return hidden


def activate_backward(
    window: Window,
    gradient: Tensor,
    features: Tensor,
    scales: Tensor,
    of_scales: Tensor,
    activation: Activation,
) -> Tensor:
    result, form = torch.empty_like(features), _columns(gradient.shape[1]) | _form(activation)
    tensors = result, of_scales, gradient, features, scales
    _activate_backward[_grid(len(result))](*tensors, *_bounds(window), **form)
    return result


def add_to_tokens(window: Window, total: Tensor, rows: Tensor, is_first: bool) -> None:
    """Each token sums its own rows, in fp32 and in a fixed order."""
    form = _columns(total.shape[1]) | {"num_choices": window.places.shape[1], "is_first": is_first}
    _add_to_tokens[_grid(len(total))](total, rows, window.places, len(total), *_bounds(window), **form)


def _grid(num_rows: int) -> tuple[int]:
    return (max(min(num_rows, _MOST_PROGRAMS), 1),)


def _bounds(window: Window) -> tuple[Tensor, int, int]:
    return window.num_used, window.start, window.stop


def _columns(width: int) -> dict[str, int]:
    return {"width": width, "block": min(triton.next_power_of_2(width), _MOST_COLUMNS)}


def _form(activation: Activation) -> dict[str, float]:
    """tanh GELU is gate * sigmoid(gate * (alpha + cubic * gate**2)) too."""
    alpha = 2 * math.sqrt(2 / math.pi) if activation.is_gelu else activation.alpha
    return {
        "alpha": alpha,
        "cubic": 0.044715 * alpha * activation.is_gelu,
        "limit": min(activation.limit, torch.finfo(torch.float32).max),
        "shift": activation.shift,
        "is_interleaved": activation.is_interleaved,
        "has_gate": activation.has_gate,
    }


_kernel = triton.jit(do_not_specialize=["start", "stop"])


@_kernel
def _take(rows, x, index, count, start, stop, width: tl.constexpr, block: tl.constexpr):
    row, end = tl.program_id(0).to(tl.int64), tl.minimum(tl.load(count), stop) - start
    while row < end:
        source = tl.load(index + start + row)
        for first in range(0, width, block):
            columns = first + tl.arange(0, block)
            values = tl.load(x + source * width + columns, columns < width)
            tl.store(rows + row * width + columns, values, columns < width)
        row += tl.num_programs(0)


@_kernel
def _add(total, term, scale, count, start, stop, width: tl.constexpr, block: tl.constexpr):
    row, end = tl.program_id(0).to(tl.int64), tl.minimum(tl.load(count), stop) - start
    while row < end:
        for first in range(0, width, block):
            columns = first + tl.arange(0, block)
            at, inside = row * width + columns, columns < width
            added = scale * tl.load(term + at, inside).to(tl.float32)
            tl.store(total + at, tl.load(total + at, inside).to(tl.float32) + added, inside)
        row += tl.num_programs(0)


@triton.jit
def _gate_and_up(row, columns, width: tl.constexpr, is_interleaved: tl.constexpr, has_gate: tl.constexpr):
    """Their places in the features. A squared ReLU is a feature that gates itself."""
    if has_gate:
        gate_at = 2 * row * width + (2 * columns if is_interleaved else columns)
        up_at = gate_at + (1 if is_interleaved else width)
    else:
        gate_at = row * width + columns
        up_at = gate_at
    return gate_at, up_at


@triton.jit
def _share_and_slope(gate, alpha, cubic, has_gate: tl.constexpr):
    """The gate's activation is `gate * share`, and `slope` is its derivative."""
    if has_gate:
        share = tl.sigmoid(gate * (alpha + cubic * gate * gate))
        slope = share * (1 + gate * (1 - share) * (alpha + 3 * cubic * gate * gate))
    else:
        share = (gate > 0).to(tl.float32)
        slope = share
    return share, slope


@triton.jit
def _clamped(x, low, high):
    """A NaN stays one."""
    return tl.where(x > high, high, tl.where(x < low, low, x))


@_kernel
def _activate(
    hidden, features, scales, count, start, stop, alpha, cubic, limit, shift,
    is_interleaved: tl.constexpr, has_gate: tl.constexpr, width: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    row, end = tl.program_id(0).to(tl.int64), tl.minimum(tl.load(count), stop) - start
    while row < end:
        scale = tl.load(scales + start + row)
        for first in range(0, width, block):
            columns = first + tl.arange(0, block)
            inside = columns < width
            gate_at, up_at = _gate_and_up(row, columns, width, is_interleaved, has_gate)
            gate = tl.load(features + gate_at, inside).to(tl.float32)
            gate = tl.where(gate > limit, limit, gate)
            up = _clamped(tl.load(features + up_at, inside).to(tl.float32), -limit, limit) + shift
            share, _ = _share_and_slope(gate, alpha, cubic, has_gate)
            tl.store(hidden + row * width + columns, gate * share * up * scale, inside)
        row += tl.num_programs(0)


@_kernel
def _activate_backward(
    result, of_scales, gradient, features, scales, count, start, stop, alpha, cubic, limit, shift,
    is_interleaved: tl.constexpr, has_gate: tl.constexpr, width: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    row, end = tl.program_id(0).to(tl.int64), tl.minimum(tl.load(count), stop) - start
    while row < end:
        scale, of_scale = tl.load(scales + start + row), tl.zeros([block], tl.float32)
        for first in range(0, width, block):
            columns = first + tl.arange(0, block)
            inside = columns < width
            gate_at, up_at = _gate_and_up(row, columns, width, is_interleaved, has_gate)
            raw_gate = tl.load(features + gate_at, inside, 0.0).to(tl.float32)
            raw_up = tl.load(features + up_at, inside, 0.0).to(tl.float32)
            gate, up = tl.where(raw_gate > limit, limit, raw_gate), _clamped(raw_up, -limit, limit) + shift
            of_hidden = tl.load(gradient + row * width + columns, inside, 0.0).to(tl.float32)
            share, slope = _share_and_slope(gate, alpha, cubic, has_gate)
            of_scale += of_hidden * gate * share * up
            of_gate, of_up = of_hidden * scale * up * slope, of_hidden * scale * gate * share
            if has_gate:
                tl.store(result + gate_at, tl.where(raw_gate > limit, 0.0, of_gate), inside)
                tl.store(result + up_at, tl.where(tl.abs(raw_up) > limit, 0.0, of_up), inside)
            else:
                tl.store(result + up_at, of_gate + of_up, inside)
            tl.store(gradient + row * width + columns, gate * share * up * scale, inside)
        tl.store(of_scales + start + row, tl.sum(of_scale, 0))
        row += tl.num_programs(0)


@_kernel
def _add_to_tokens(
    total, rows, places, num_tokens, count, start, stop,
    num_choices: tl.constexpr, is_first: tl.constexpr, width: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    token, end = tl.program_id(0).to(tl.int64), tl.minimum(tl.load(count), stop) - start
    last = num_tokens if is_first else tl.where(end > 0, num_tokens, 0)
    while token < last:
        for first in range(0, width, block):
            columns = first + tl.arange(0, block)
            inside = columns < width
            sums = tl.zeros([block], tl.float32)
            if not is_first:
                sums += tl.load(total + token * width + columns, inside, 0.0).to(tl.float32)
            for choice in range(num_choices):
                row = tl.load(places + token * num_choices + choice) - start
                is_here = inside & (row >= 0) & (row < end)
                sums += tl.load(rows + row * width + columns, is_here, 0.0).to(tl.float32)
            tl.store(total + token * width + columns, sums, inside)
        token += tl.num_programs(0)
