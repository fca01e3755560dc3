"""Draw each row's next token, with random numbers of the row's own.

A draw is a race: the largest probability over an exponential variate wins (the Gumbel-max trick). Unlike a
search in the cumulative sum, that almost never changes with the rounding of the logits, and so with the
layout. A race among blocks of the vocabulary, and one within the winner, need only 2 x sqrt(size) variates.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.distributed.device import upload


def draw(
    logits: Tensor, temperature: float, generators: Sequence[np.random.Generator], barred: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability. At a temperature of 0, that is the model's own.

    A `barred` token is never drawn, and the others keep the log-probabilities that the trainer computes.
    """
    scaled = logits.float() if temperature in (0, 1) else logits.float() / temperature
    if temperature == 0:
        logprobs, tokens = _without(barred, scaled.log_softmax(-1), -math.inf).max(-1)
        return tokens, logprobs
    (num_rows, size), probabilities = logits.shape, _without(barred, scaled.softmax(-1), 0.0)
    width = 2 ** math.ceil(math.log2(size) / 2)
    padded = F.pad(probabilities, (0, -size % width)) if size % width else probabilities
    blocks = padded.view(num_rows, -1, width)  # [rows, blocks, width]

    variates = np.stack([each.standard_exponential(blocks.shape[1] + width) for each in generators])
    on_device = upload(torch.from_numpy(variates.clip(1e-30).astype(np.float32)), logits.device)
    of_blocks, of_tokens = on_device.split([blocks.shape[1], width], 1)

    rows = torch.arange(num_rows, device=logits.device)
    block = (blocks.sum(2) / of_blocks).argmax(1)
    within = blocks[rows, block]  # [rows, width]
    place = (within / of_tokens).argmax(1)
    return block * width + place, within[rows, place].log()


def _without(token: int | None, scores: Tensor, least: float) -> Tensor:
    if token is not None:
        scores[:, token] = least
    return scores
