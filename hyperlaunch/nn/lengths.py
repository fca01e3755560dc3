"""The length of each token's document, for a part of a model that depends on it and gets only the tokens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

LENGTHS = "document lengths"  # A batch that holds only a part of each document has them under this name.

_batch: ContextVar[Mapping[str, Tensor] | None] = ContextVar("batch", default=None)


@contextmanager
def running_on(batch: Mapping[str, Tensor]) -> Iterator[None]:
    token = _batch.set(batch)
    try:
        yield
    finally:
        _batch.reset(token)


def running_batch(shape: torch.Size) -> Mapping[str, Tensor]:
    """The batch that the model runs on. It is empty unless its tokens have this shape."""
    batch = _batch.get() or {}
    return batch if "tokens" in batch and batch["tokens"].shape == shape else {}


def document_lengths(batch: Mapping[str, Tensor]) -> Tensor | None:
    """[rows, tokens]: how many inputs each token's document has. A tree has those of its longest sample."""
    if LENGTHS in batch:
        return batch[LENGTHS]
    if "positions" in batch:
        positions = batch["positions"]
        documents = ((positions == 0).cumsum(1) - 1).clamp(min=0)
        longest = torch.zeros_like(positions).scatter_reduce(1, documents, positions + 1, "amax")
        return longest.gather(1, documents)
    if "labels" not in batch or batch["labels"].shape != batch["tokens"].shape:
        return None
    # A row is one document, and then padding: zeros that have no label.
    tokens = batch["tokens"]
    is_used = (tokens != 0) | (batch["labels"] >= 0)
    counts = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
    return (counts * is_used).amax(1, keepdim=True).expand(tokens.shape)
