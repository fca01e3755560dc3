"""References for the attention kernels that only a card has: FlashAttention, cuDNN's and the efficient one.

They compute one formula, and differ in their conventions:

    op                              tokens and heads        a causal mask meets the corner at the
    _scaled_dot_product_flash_*     [batch, heads, tokens]  bottom right
    _scaled_dot_product_cudnn_*     [batch, heads, tokens]  top left
    _scaled_dot_product_efficient_* [batch, heads, tokens]  top left
    _flash_attention_*              [batch, tokens, heads]  bottom right
    _cudnn_attention_*              [batch, heads, tokens]  top left

Given the ends of segments, the last two take [tokens, heads], and their log-sum-exp is [heads, tokens]. Rows
outside the segments are not written, and stay NaN. Probabilities and the gradients of scores are rounded to
the inputs' type before their matmuls, as tensor cores need them.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stand_in_values.device import StandInError

_UNSUPPORTED = ("seqused_k", "alibi_slopes", "block_table", "q_descale")


@dataclass(frozen=True)
class _Formula:
    """Its tensors are [..., heads, tokens, width]."""

    scale: float
    is_bottom_right: bool
    left: int | None  # how many keys a query sees before its own, and after it
    right: int | None
    bias: Tensor | None

    @classmethod
    def of(cls, named, is_bottom_right):
        if named.get("dropout_p") or any(named.get(name) is not None for name in _UNSUPPORTED):
            raise StandInError(f"no reference for attention with dropout or with {', '.join(_UNSUPPORTED)}.")
        sides = named.get("window_size_left"), named.get("window_size_right")
        left, right = (None if side is None or side < 0 else side for side in sides)
        scale = named["query"].shape[-1] ** -0.5 if named.get("scale") is None else named["scale"]
        return cls(
            scale, is_bottom_right, left, 0 if named.get("is_causal") else right, named.get("attn_bias")
        )

    def _scores(self, query, key):
        scores = query.float() @ _for_each_query_head(key, query).mT * self.scale
        num_queries, num_keys = scores.shape[-2:]
        own = torch.arange(num_queries)[:, None] + (num_keys - num_queries if self.is_bottom_right else 0)
        ahead = torch.arange(num_keys) - own
        if self.bias is not None:
            scores += self.bias
        if self.left is not None:
            scores.masked_fill_(ahead < -self.left, -math.inf)
        if self.right is not None:
            scores.masked_fill_(ahead > self.right, -math.inf)
        return scores

    def forward(self, query, key, value):
        scores = self._scores(query, key)
        sums = scores.logsumexp(-1)
        sums[sums == -math.inf] = (
            math.inf
        )  # So FlashAttention marks a query without keys. Its output is zero.
        weights = (scores - sums[..., None]).exp().to(query.dtype).float()
        return weights @ _for_each_query_head(value, query), sums

    def backward(self, gradient, query, key, value, output, sums):
        weights, gradient = (self._scores(query, key) - sums[..., None]).exp(), gradient.float()
        of_weights = gradient @ _for_each_query_head(value, query).mT
        of_scores = weights * (of_weights - (gradient * output).sum(-1, keepdim=True))
        weights, rounded = (x.to(query.dtype).float() for x in (weights, of_scores))
        of_query = rounded @ _for_each_query_head(key, query) * self.scale
        of_key, of_value = rounded.mT @ query.float() * self.scale, weights.mT @ gradient
        of_key, of_value = (x.unflatten(-3, (key.shape[-3], -1)).sum(-3) for x in (of_key, of_value))
        return (
            of_query,
            of_key,
            of_value,
            None if self.bias is None else of_scores.sum_to_size(self.bias.shape),
        )


def _for_each_query_head(x, query):
    return x.float().repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3)


def _swapped(x):
    """Tokens and heads change places."""
    return x.transpose(-3, -2)


def _segments(named):
    """The queries and the keys of each."""
    ends = [pairwise(named[name].tolist()) for name in ("cum_seq_q", "cum_seq_k")]
    for queries, keys in zip(*ends, strict=True):
        for (start, stop), most, x in ((queries, "max_q", "query"), (keys, "max_k", "key")):
            if not 0 <= start <= stop <= min(start + named[most], len(named[x])):
                raise StandInError(
                    f"attention over rows {start} to {stop} of a {x} with {len(named[x])}, "
                    f"where {most} is {named[most]}."
                )
        yield slice(*queries), slice(*keys)


def _unwritten(*shape):
    return torch.full(shape, math.nan)


def _forward(is_flash, is_tokens_first, **named):
    formula, query, key, value = _Formula.of(named, is_flash), named["query"], named["key"], named["value"]
    if query.dim() == 4:
        arranged = _swapped if is_tokens_first else lambda x: x
        output, sums = formula.forward(*map(arranged, (query, key, value)))
        return arranged(output), sums
    output, sums = _unwritten(*query.shape[:2], value.shape[2]), _unwritten(query.shape[1], len(query))
    for queries, keys in _segments(named):
        part, sums[:, queries] = formula.forward(*map(_swapped, (query[queries], key[keys], value[keys])))
        output[queries] = _swapped(part)
    return output, sums


def _backward(is_flash, is_tokens_first, **named):
    formula, sums = _Formula.of(named, is_flash), named["logsumexp"]
    tensors = gradient, query, key, value, output = [
        named[name] for name in ("grad_out", "query", "key", "value", "out")
    ]
    if query.dim() == 4:
        arranged = _swapped if is_tokens_first else lambda x: x
        *gradients, of_bias = formula.backward(*map(arranged, tensors), sums.flatten(2))
        return *map(arranged, gradients), of_bias
    totals = [_unwritten(*x.shape) for x in (query, key, value)]
    for queries, keys in _segments(named):
        inputs = gradient[queries], query[queries], key[keys], value[keys], output[queries]
        parts = formula.backward(*map(_swapped, inputs), sums[:, queries])
        for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=False):
            total[rows] = _swapped(part)
    return totals


def _efficient_forward(**named):
    """Its log-sum-exp is padded to a multiple of 32 queries."""
    output, sums = _forward(False, False, **named)
    return output, F.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)


def _efficient_backward(grad_out_, logsumexp, **named):
    return _backward(
        False, False, grad_out=grad_out_, logsumexp=logsumexp[..., : grad_out_.shape[2]], **named
    )


REFERENCES = {
    "_scaled_dot_product_flash_attention": partial(_forward, True, False),
    "_scaled_dot_product_flash_attention_backward": partial(_backward, True, False),
    "_scaled_dot_product_cudnn_attention": partial(_forward, False, False),
    "_scaled_dot_product_cudnn_attention_backward": partial(_backward, False, False),
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_flash_attention_forward": partial(_forward, True, True),
    "_flash_attention_backward": partial(_backward, True, True),
    "_cudnn_attention_forward": partial(_forward, False, False),
    "_cudnn_attention_backward": partial(_backward, False, False),
}
