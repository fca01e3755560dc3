"""The recurrent layers as their papers state them: one token after the other, in fp32 or wider.

Each `step` takes a state and a token's inputs, and gives the next state and the token's output. The kernels
in `graph/lowering/recurrent` are tested against these.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hyperlaunch.nn.recurrent.segments import NO_PARENT, segments_of

NORM_EPS = 1e-6  # added to the squared length of a query or a key
# Backward needs each token's state. Past this many elements, it starts again from one in each stretch.
_MOST_KEPT, _STRETCH = 2**22, 64


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, positions: Tensor | None, has_branches: bool
) -> Tensor:
    taps = wide(weight)  # [channels, width]; the last tap is the token's own

    def step(window: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([window[..., 1:], token[..., None]], -1)
        return window, (window * taps).sum(-1)

    output = _scan(step, taps.shape, [wide(x)], positions, has_branches)
    output = output if bias is None else output + bias
    return (F.silu(output) if silu else output).to(x.dtype)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float,
    normalize: bool,
    positions: Tensor | None,
    has_branches: bool,
) -> Tensor:
    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Any:
        state = state * decay[..., None, None]  # [heads, key width, value width]
        error = v - (k[..., None] * state).sum(-2)
        state = state + k[..., None] * (beta[..., None] * error)[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    num_heads = v.shape[2]
    q, k = (_for_each_head(wide(x), num_heads) for x in (q, k))
    if normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for x in (q, k))
    inputs = [q * scale, k, wide(v), wide(log_decay).exp(), wide(beta)]
    return _scan(step, (num_heads, k.shape[3], v.shape[3]), inputs, positions, has_branches).to(v.dtype)


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    log_decay: Tensor,
    b: Tensor,
    c: Tensor,
    positions: Tensor | None,
    has_branches: bool,
) -> Tensor:
    def step(state: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Any:
        state = state * decay[..., None, None] + b[..., None] * x[..., None, :]  # [heads, state, width]
        return state, (c[..., None] * state).sum(-2)

    num_heads = x.shape[2]
    b, c = (_for_each_head(wide(each), num_heads) for each in (b, c))
    inputs = [wide(x) * dt[..., None], wide(log_decay).exp(), b, c]
    return _scan(step, (num_heads, b.shape[3], x.shape[3]), inputs, positions, has_branches).to(x.dtype)


def _scan(
    step: Callable[..., tuple[Tensor, Tensor]],
    state_shape: Sequence[int],
    inputs: list[Tensor],
    positions: Tensor | None,
    has_branches: bool,
) -> Tensor:
    """The outputs, as [rows, tokens, ...]. Each segment starts from zeros or from its parent's last state."""

    def run(state: Tensor, stretch: Sequence[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        outputs = []
        for token in stretch:
            state, output = step(state, *token)
            outputs.append(output)
        return state, torch.stack(outputs)

    num_rows, length = inputs[0].shape[:2]
    is_large = num_rows * length * math.prod(state_shape) > _MOST_KEPT
    places = np.tile(np.arange(length), (num_rows, 1)) if positions is None else np.array(positions.tolist())
    tokens = list(zip(*(x.flatten(0, 1).unbind() for x in inputs), strict=True))
    last_states: list[Tensor] = []
    outputs = []
    for start, stop, parent, _ in segments_of(places, has_branches):
        state = inputs[0].new_zeros(state_shape) if parent == NO_PARENT else last_states[parent]
        for first in range(start, stop, _STRETCH):
            stretch = tokens[first : min(first + _STRETCH, stop)]
            if is_large:
                state, output = checkpoint(run, state, stretch, use_reentrant=False, preserve_rng_state=False)
            else:
                state, output = run(state, stretch)
            outputs.append(output)
        last_states.append(state)
    return torch.cat(outputs).unflatten(0, (num_rows, length))


def _for_each_head(x: Tensor, num_heads: int) -> Tensor:
    """Neighbouring heads share one of the groups in dim 2."""
    return x.repeat_interleave(num_heads // x.shape[2], 2)


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
