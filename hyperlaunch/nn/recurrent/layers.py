"""The recurrent layers that a model may call. Capture records one op for each call.

They take no boundaries: a run keeps packed documents and the branches of a tree apart, as it does for
attention. Outside a run they are the loops of `plain.py`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from hyperlaunch.errors import InputError
from hyperlaunch.nn.recurrent import plain


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False) -> Tensor:
    """Each channel's weighted sum over a token and the few before it, and with `silu` the SiLU of that.

    `x` is [batch, tokens, channels], `weight` is [channels, width] with the token's own tap last, as
    nn.Conv1d has it, and `bias` is [channels].
    """
    _check_shapes(
        "causal_conv",
        x=(x, "batch tokens channels"),
        weight=(weight, "channels width"),
        bias=(bias, "channels"),
    )
    return _run(plain.causal_conv, x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), silu)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
) -> Tensor:
    """Gated DeltaNet's recurrence (Yang et al., 2024, arXiv:2412.06464). For each head and token:

        state = exp(log_decay) * state
        state = state + outer(k, beta * (v - k @ state))
        output = scale * q @ state

    `q` and `k` are [batch, tokens, groups, key width], `v` and the output are [batch, tokens, heads, value
    width], and `log_decay` and `beta` are [batch, tokens, heads]. Neighbouring heads share a group. `scale`
    is by default one over the root of the key width. With `normalize`, `q` and `k` get length one first.
    """
    _check_shapes(
        "gated_delta_rule",
        q=(q, "batch tokens groups key_width"),
        k=(k, "batch tokens groups key_width"),
        v=(v, "batch tokens heads value_width"),
        log_decay=(log_decay, "batch tokens heads"),
        beta=(beta, "batch tokens heads"),
    )
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    return _run(
        plain.gated_delta_rule, q.to(v.dtype), k.to(v.dtype), v, plain.wide(log_decay), beta, scale, normalize
    )


def ssd_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Mamba 2's recurrence (Dao and Gu, 2024, arXiv:2405.21060). For each head and token:

        state = exp(dt * a) * state + outer(b, dt * x)
        output = c @ state

    `x` and the output are [batch, tokens, heads, width], the positive steps `dt` are [batch, tokens, heads],
    and the negative rates `a` are [heads]. `b` and `c` are [batch, tokens, groups, state size], and
    neighbouring heads share a group.
    """
    _check_shapes(
        "ssd_scan",
        x=(x, "batch tokens heads width"),
        dt=(dt, "batch tokens heads"),
        a=(a, "heads"),
        b=(b, "batch tokens groups state_size"),
        c=(c, "batch tokens groups state_size"),
    )
    dt = plain.wide(dt)
    return _run(plain.ssd_scan, x, dt, dt * a.to(dt.dtype), b.to(x.dtype), c.to(x.dtype))


def _check_shapes(function: str, **arguments: tuple[Tensor | None, str]) -> None:
    """Each argument comes with the names of its dims. Dims of one name must be of one size."""
    sizes: dict[str, int] = {}
    for name, (x, words) in arguments.items():
        if x is None and name == "bias":
            continue
        dims = words.split()
        if not isinstance(x, Tensor):
            kind = type(x).__name__
            raise InputError(f"{function} got {name} as {kind}. Give a tensor of [{', '.join(dims)}].")
        wanted = [sizes.get(dim, size) for dim, size in zip(dims, x.shape, strict=False)]
        if x.dim() != len(dims) or list(x.shape) != wanted or not x.is_floating_point():
            shape = ", ".join(f"{dim}={sizes[dim]}" if dim in sizes else dim for dim in dims)
            raise InputError(f"{function} got {name} as {x.dtype}{list(x.shape)}. Give floats of [{shape}].")
        sizes.update(zip(dims, x.shape, strict=True))
    if sizes.get("heads", 1) % sizes.get("groups", 1):
        raise InputError(
            f"{function} got {sizes['heads']} heads and {sizes['groups']} groups. "
            "Give a number of groups that divides the heads."
        )


def _run(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args, None, False)


@contextmanager
def run_by(runner: Callable[..., Tensor]) -> Iterator[None]:
    """Meanwhile a layer gives `runner(its function in plain.py, *the arguments ahead of the positions)`.

    That holds in every thread, since on a GPU backward recomputes in one of its own.
    """
    with patch.object(sys.modules[__name__], "_run", runner):
        yield
