"""Have the hybrid models of `transformers` call our recurrent layers.

Each family's file has its own copy of a few functions. They would be captured chunk by chunk, or would hand
the call to flash-linear-attention, causal-conv1d or mamba-ssm if those are installed. Each stand-in below
has the signature of one. It gives None for a call that it does not cover, which then goes to the original.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.nn.recurrent.layers import causal_conv, gated_delta_rule, ssd_scan
from hyperlaunch.nn.recurrent.plain import wide


@contextmanager
def as_recurrent_layers(*models: nn.Module) -> Iterator[None]:
    kinds = {type(module) for model in models for module in model.modules()}
    files = {base.__module__ for kind in kinds for base in kind.__mro__}
    with ExitStack() as stack:
        for file in sorted(name for name in files if name.startswith("transformers.models.")):
            functions = vars(sys.modules[file])
            swapped: dict[str, Any] = {
                name: partial(_call, stand_in, functions[name])
                for name, stand_in in _STAND_INS.items()
                if name in functions
            }
            # The mixer then takes its steps one by one. Fused, it would pass over an adapter of `out_proj`.
            swapped |= {name: _decline for name in _FUSED_MIXERS if name in functions}
            for name, function in swapped.items():
                stack.enter_context(patch.object(sys.modules[file], name, function))
        yield


def _call(stand_in: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    has_boundaries = any(kwargs.get(name) is not None for name in ("cu_seqlens", "seq_idx"))
    result = None if has_boundaries else stand_in(*args, **kwargs)
    return original(*args, **kwargs) if result is None else result


def _decline(*_args: Any, **_kwargs: Any) -> None:
    return None


def _convolution(
    hidden_states: Tensor,  # [batch, channels, tokens]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor | None:
    if dilation != 1 or activation not in (None, "silu", "swish"):
        return None
    return causal_conv(hidden_states.transpose(1, 2), weight, bias, silu=activation is not None).transpose(
        1, 2
    )


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None] | None:
    if initial_state is not None:
        return None
    layer = partial(gated_delta_rule, normalize=use_qk_l2norm_in_kernel)
    output = layer(query, key, value, g, beta)
    if not output_final_state:
        return output, None
    width = key.shape[3]
    rows = layer(_with_identity(query), *(_with_zeros(x, width) for x in (key, value, g, beta)), scale=1.0)
    return output, wide(rows[:, -width:]).transpose(1, 2).contiguous()


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor] | None:
    if initial_states is not None or z is not None:
        return None
    dt = wide(dt) if dt_bias is None else wide(dt) + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    output = ssd_scan(hidden_states, dt, A, B, C)
    output = output if D is None else (output + wide(D)[:, None] * hidden_states).to(output.dtype)
    if not return_final_states:
        return output
    size = B.shape[3]
    x, dt, b = (_with_zeros(each, size) for each in (hidden_states, dt, B))
    return output, wide(ssd_scan(x, dt, A, b, _with_identity(C))[:, -size:]).movedim(1, 3).contiguous()


# A config with `use_cache` asks for the last state. Further tokens that write nothing read it out, one row
# each. Training does not use it, so that call is dropped from the graph.


def _with_zeros(x: Tensor, num_tokens: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, num_tokens))


def _with_identity(queries: Tensor) -> Tensor:
    num_rows, _, num_groups, width = queries.shape
    identity = torch.eye(width, dtype=queries.dtype, device=queries.device)
    return torch.cat([queries, identity[:, None].expand(num_rows, -1, num_groups, -1)], 1)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}
_FUSED_MIXERS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
