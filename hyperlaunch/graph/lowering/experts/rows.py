"""The steps of an expert's MLP that treat each row alone, in torch's own ops.

`triton_rows.py` has the same steps for GPUs. A row is one choice of one token.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hyperlaunch.nn.experts.routed import Activation

aten = torch.ops.aten


class Window(NamedTuple):
    """A stretch of the rows, once they are sorted by expert."""

    start: int
    stop: int
    sources: Tensor  # for all rows: the token that each reads
    places: Tensor  # [tokens, choices]: the row of each choice
    num_used: Tensor  # [1]: how many of all rows have an expert here. They come first.


def take(window: Window, x: Tensor, index: Tensor) -> Tensor:
    """`index` has an entry for each of all rows."""
    return x.index_select(0, index[window.start : window.stop])


def add(window: Window, total: Tensor, term: Tensor, scale: float) -> Tensor:
    return total.add_(term, alpha=scale)


def activate(window: Window, features: Tensor, scales: Tensor, activation: Activation) -> Tensor:
    return activation(features).mul_(scales[window.start : window.stop, None])


def activate_backward(
    window: Window,
    gradient: Tensor,
    features: Tensor,
    scales: Tensor,
    of_scales: Tensor,
    activation: Activation,
) -> Tensor:
    """Returns the features' gradient and fills in the scales'. `gradient` becomes `activate`'s result."""
    rows = slice(window.start, window.stop)
    if activation.has_gate:
        gate, up = activation.bounded(features)
        opened = activation.of_gate(gate)
    else:
        up = opened = features.relu()
    hidden = opened * up
    torch.sum(gradient * hidden, 1, dtype=torch.float32, out=of_scales[rows])
    gradient.mul_(scales[rows, None])
    if activation.has_gate:
        result = _gated_backward(gradient, features, gate, up, opened, activation)
    else:
        result = opened.mul_(gradient).mul_(2)
    torch.mul(hidden, scales[rows, None], out=gradient)
    return result


def _gated_backward(
    gradient: Tensor, features: Tensor, gate: Tensor, up: Tensor, opened: Tensor, activation: Activation
) -> Tensor:
    """From the gradient of `opened * up`, which it overwrites, to that of the features."""
    result = torch.empty_like(features)
    of_gate, of_up = activation.split(result)
    torch.mul(gradient, opened, out=of_up)
    if activation.is_gelu:
        aten.gelu_backward(gradient.mul_(up), gate, approximate="tanh", grad_input=of_gate)
    else:
        scaled = gate if activation.alpha == 1 else activation.alpha * gate
        aten.silu_backward(gradient.mul_(up), scaled, grad_input=of_gate)
    if activation.limit < math.inf:
        gate, up = activation.split(features)
        of_gate.masked_fill_(gate > activation.limit, 0)
        of_up.masked_fill_(up.abs() > activation.limit, 0)
    return result


def add_to_tokens(window: Window, total: Tensor, rows: Tensor, is_first: bool) -> None:
    """The first window also clears `total`."""
    if is_first:
        total.zero_()
    index = window.sources[window.start : window.stop]
    if total.is_cuda:  # index_add_ would add in no fixed order there
        total.index_put_((index,), rows, accumulate=True)
    else:
        total.index_add_(0, index, rows)
