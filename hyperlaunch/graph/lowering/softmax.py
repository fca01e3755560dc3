"""The labels' log-probabilities and their gradient on a CPU, in one buffer and for the counted tokens alone.

A GPU fuses the same work into one kernel of a region, which is short beside the output layer's matmuls.
"""

import torch
from torch import Tensor

from hyperlaunch.graph.ir.ops import define_kernel
from hyperlaunch.graph.lowering.matmuls import num_counted


def _label_logprobs(
    logits: Tensor, labels: Tensor, weights: Tensor | None, count: Tensor | None, start: int
) -> tuple[Tensor, Tensor]:
    logprobs, gradient = _results(logits)
    rows = slice(len(logits) if count is None else num_counted(count, start))
    own, places = gradient[rows], labels[rows].clamp(min=0)
    torch.log_softmax(logits[rows], 1, out=own)
    logprobs.zero_()[rows] = own.gather(1, places)
    if weights is not None:
        own.exp_().mul_(-weights[rows]).scatter_add_(1, places, weights[rows])
        gradient[len(own) :].zero_()
    return logprobs, gradient


def _results(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return logits.new_empty((len(logits), 1)), logits.new_empty(logits.shape)


# For logits of [tokens, vocabulary], and labels and weights of [tokens, 1]: each label's log-probability, and
# the gradient of their weighted sum. Without weights, the second result is mere scratch memory. The rows from
# `count - start` on may be zeros instead.
label_logprobs = define_kernel(
    "label_logprobs",
    "(Tensor logits, Tensor labels, Tensor? weights, Tensor? count, int start) -> (Tensor, Tensor)",
    _label_logprobs,
    _results,
)
