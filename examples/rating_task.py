"""A task with its own kind of record: learn the share of a text's letters that are vowels.

hyperlaunch +recipe=examples/rating_task.yaml
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperlaunch import Task, Term, takes


class Rating(Task):
    """A record is {"text": ..., "rating": ...}, in JSON Lines, CSV or Parquet, or from the hub."""

    fields = ("text", "rating")

    def sample(self, record: Mapping[str, Any], encode: Callable[[str], list[int]], seq_len: int) -> Any:
        tokens = encode(record["text"])[:seq_len]
        padding = [0] * (seq_len - len(tokens))
        return {"tokens": tokens + padding, "length": len(tokens), "rating": float(record["rating"])}

    @takes(tokens=(torch.int64, "seq_len"), length=torch.int64, rating=torch.float32)
    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Term]:
        tokens, length = batch["tokens"], batch["length"]
        scores = model(tokens)[..., 0].float()  # [rows, tokens]: a language model's first logit
        is_text = torch.arange(tokens.shape[1], device=tokens.device) < length[:, None]
        error = (scores * is_text).sum(1) / length.clamp(min=1) - batch["rating"]
        return {"squared_error": Term(error.square()), "distance": Term(error.abs(), weight=0)}
