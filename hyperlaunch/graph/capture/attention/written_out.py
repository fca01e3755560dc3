"""FlexAttention, and SDPA with dropout, in plain ops. Capture records these, and then describes them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import SAFE_SOFTMAX
from hyperlaunch.graph.ir.step import label
from hyperlaunch.nn.flex import FlexCall, for_every_score

# Ends the source line of the nodes that stand for a call of FlexAttention.
FROM_FLEX = ", FlexAttention"


def is_from_flex(node: Node) -> bool:
    return label(node).source.endswith(FROM_FLEX)


def flex_attention(call: FlexCall) -> tuple[Tensor, Tensor, Tensor]:
    """As torch's op gives them: the output, and each query's log-sum-exp and highest score to the base 2."""
    key, value = (_for_each_head(x, call.query) for x in (call.key, call.value))
    scores = (call.query @ key.transpose(-2, -1)).float() * call.scale
    shape, device = scores.shape, scores.device
    scores = for_every_score(call.score_mod, shape, device, scores)
    visible = for_every_score(call.is_visible, shape, device)
    scores = scores.float().masked_fill(~visible, -math.inf)
    weights = SAFE_SOFTMAX(scores, -1)  # a query that sees no key gets zeros
    return (
        weights.to(value.dtype) @ value,
        scores.logsumexp(-1) / math.log(2),
        scores.detach().amax(-1) / math.log(2),
    )


def sdpa_with_dropout(call: dict[str, Any], dropout: Callable[[Tensor, float], Tensor]) -> Tensor:
    """A fused kernel would draw its own mask, which no other layout could repeat."""
    query, key, value, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    if call["enable_gqa"]:
        key, value = (_for_each_head(x, query) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    scores = (query @ key.transpose(-2, -1)).float() * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if call["is_causal"]:
        rows, columns = (torch.arange(length, device=query.device) for length in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    return dropout(scores.softmax(-1).to(value.dtype), call["dropout_p"]) @ value


def _for_each_head(keys: Tensor, query: Tensor) -> Tensor:
    return keys.repeat_interleave(query.shape[-3] // keys.shape[-3], -3)
