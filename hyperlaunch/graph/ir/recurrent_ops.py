"""The ops of recurrent layers, in the forward graph. `lower_recurrent` writes them out.

Their inputs are [rows, tokens, ...], and `nn/recurrent/plain.py` says what they compute. All end in the same
arguments:

- `positions`, of [rows, tokens], mark documents and branches, as `nn/recurrent/segments.py` describes.
  Without them, each row is one document.
- `has_branches` says that documents may be trees. Without it, only the zeros among the positions matter.
- With `is_split`, the inputs are a rank's part of the sequence along `cp`. The positions are whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.nn.recurrent import plain


def _define(function: Callable[..., Tensor], arguments: str, like: int) -> Any:
    """The result is contiguous, with the shape and the type of the argument at `like`."""
    return define_kernel(
        function.__name__,
        f"({arguments}, Tensor? positions, bool has_branches, bool is_split) -> Tensor",
        lambda *args: function(*args[:-1]),
        lambda *args: args[like].new_empty(args[like].shape),
    )


# x is [rows, tokens, channels], and the weight [channels, width].
causal_conv = _define(plain.causal_conv, "Tensor x, Tensor weight, Tensor? bias, bool silu", like=0)
# q and k are [rows, tokens, groups, key width], and v is [rows, tokens, heads, value width], all of one type.
# `log_decay`, in fp32, and `beta` are [rows, tokens, heads].
gated_delta_rule = _define(
    plain.gated_delta_rule,
    "Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, float scale, bool normalize",
    like=2,
)
# x is [rows, tokens, heads, width], and b and c are [rows, tokens, groups, state], all of one type.
# `dt` and `log_decay` are [rows, tokens, heads], in fp32.
ssd_scan = _define(plain.ssd_scan, "Tensor x, Tensor dt, Tensor log_decay, Tensor b, Tensor c", like=0)

SCANS = (gated_delta_rule, ssd_scan)
RECURRENT = (causal_conv, *SCANS)
OP_FOR: dict[Any, Any] = {
    plain.causal_conv: causal_conv,
    plain.gated_delta_rule: gated_delta_rule,
    plain.ssd_scan: ssd_scan,
}


def inputs_and_rest(op: Any, args: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The arguments that are [rows, tokens, heads or channels, ...], and those after them."""
    count = 1 if op is causal_conv else 5
    return args[:count], args[count:]
