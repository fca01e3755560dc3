"""Cross entropy and its gradient in one go, over whole or sharded logits, and in chunks of tokens."""

import math

import torch
from torch import Tensor

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.lowering.matmuls import Chunk, CountedFirst
from hyperlaunch.graph.lowering.softmax import label_logprobs


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    columns: Tensor | None,
    num_shards: int,
    scale: Tensor | None,
    on_cpu: Chunk | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The loss summed over the counted tokens, and with `scale` that multiple of its gradient.

    `on_cpu` asks for the CPU's own kernel, and says which rows it may leave out.
    """
    x, labels = logits.float(), labels[..., None]
    counted = labels >= 0
    if columns is None and on_cpu is not None:
        counted = counted.reshape(-1, 1)
        weights = None if scale is None else counted * -scale.to(x.dtype)
        logprobs, gradient = label_logprobs(x.flatten(0, -2), labels.reshape(-1, 1), weights, *on_cpu)
        loss = -logprobs.where(counted, 0).sum()
        return loss, None if scale is None else gradient.view(x.shape).to(logits.dtype)
    if columns is None:
        is_label = torch.arange(x.shape[-1], device=x.device) == labels
        normalizer = x.logsumexp(-1, keepdim=True)
        picked = x.gather(-1, labels.clamp(min=0))
    else:
        x, is_label = x.masked_fill(columns < 0, -math.inf), columns == labels
        top = ops.all_reduce(x.amax(-1, keepdim=True), "tp", num_shards, "max")
        sums = torch.stack(
            [(x - top).exp().sum(-1, keepdim=True), x.where(is_label, 0).sum(-1, keepdim=True)]
        )
        total, picked = ops.all_reduce(sums, "tp", num_shards, "sum")
        normalizer = top + total.log()
    loss = (normalizer - picked).where(counted, 0).sum()
    if scale is None:
        return loss, None
    return loss, (((x - normalizer).exp() - is_label.float()) * (counted * scale)).to(logits.dtype)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    columns: Tensor | None,
    num_shards: int,
    scale: Tensor | None,
    num_chunks: int,
    gain: float,
    cap: float | None,
    count: Tensor | None,
    on_cpu: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The op's loss, and the gradients of its first three arguments. One chunk's logits exist at a time."""
    order = CountedFirst(labels, count)
    rows, labels = order.sort(hidden.reshape(-1, hidden.shape[-1])), order.sort(labels.flatten())
    size = -(-len(rows) // num_chunks)
    losses, for_rows, for_weight, for_bias = [], [], None, []
    for start in range(0, len(rows), size):
        chunk, chunk_labels = (ops.take_rows(x, start, min(start + size, len(rows))) for x in (rows, labels))
        matmuls = Chunk(count, start)
        logits, slope = capped(matmuls.linear(chunk, weight, bias), gain, cap)
        loss, for_logits = cross_entropy(
            logits, chunk_labels, columns, num_shards, scale, matmuls if on_cpu else None
        )
        losses.append(loss)
        if for_logits is not None:
            for_logits = for_logits if slope is None else (for_logits * slope).to(chunk.dtype)
            for_rows.append(matmuls.times(for_logits, weight))
            for_bias += [] if bias is None else [for_logits.sum(0, dtype=torch.float32)]
            for_weight = matmuls.add_product(for_weight, for_logits.T, chunk)
    return (
        torch.stack(losses).sum(),
        order.restore(torch.cat(for_rows)).view(hidden.shape) if for_rows else None,
        for_weight,
        torch.stack(for_bias).sum(0).to(weight.dtype) if for_bias else None,
    )


def capped(products: Tensor, gain: float, cap: float | None) -> tuple[Tensor, Tensor | float | None]:
    """The logits, and their derivative by the products unless they are the products."""
    if cap is None:
        return (products, None) if gain == 1 else (products.float() * gain, gain)
    squashed = (products.float() * gain).tanh()
    return cap * squashed, cap * gain * (1 - squashed * squashed)
