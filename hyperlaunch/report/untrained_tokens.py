"""Tokens that a pretrained model has never learned, and cannot learn while their rows are frozen.

Base models have rows for chat tokens that pre-training never saw. Such rows are zero, or, having all had
the same gradient, next to equal. No adapter can then make the model prefer one of those tokens to the others.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from hyperlaunch.data.load import Data
from hyperlaunch.data.samples import IGNORED
from hyperlaunch.models.lora import LoraLinear
from hyperlaunch.models.vocabulary import token_modules
from hyperlaunch.runtime.state import Fill

_NUM_COLUMNS = 64  # Enough to tell rows apart, at a small part of the cost.
_NUM_SEQUENCES, _NUM_FREQUENT = 64, 256
_LEAST_DISTANCE = 0.05
"""As a share of the median row's norm. SmolLM2-135M's end of turn is 0.01 from another row, that of its
instruction-tuned twin 0.14, and an ordinary token about 0.5."""


def note_on_untrained_tokens(model: nn.Module, vocab_size: int, fill: Fill, data: Data) -> str | None:
    matrices = _frozen_matrices(model, vocab_size)
    tokens = _counted_tokens(data) if matrices else []
    found = {name: rows for name in matrices if (rows := _untrained(model, name, fill, tokens))}
    if not found:
        return None
    untrained = [token for token in tokens if any(token in each for each in found.values())]
    named = ", ".join(data.counted_specials.get(token, f"token {token}") for token in untrained[:3])
    if len(untrained) > 3:
        named += f" and {len(untrained) - 3} more"
    return (
        f"Warning: the loss counts {named}, whose rows in the frozen {' and '.join(found)} are untrained: "
        "zero, or next to equal to another token's. The model cannot learn such a token, and if that ends "
        "its turn, it will not stop. Start from a model that knows the token, such as an instruction-tuned "
        "one, or let these weights train: name them in lora.also_train, and not in model.freeze."
    )


def _frozen_matrices(model: nn.Module, vocab_size: int) -> list[str]:
    """The weights of the embedding and of the output layer, unless they train or have an adapter."""
    weights = {id(m.weight) for m in token_modules(model, vocab_size) if not isinstance(m, LoraLinear)}
    return [name for name, each in model.named_parameters() if id(each) in weights and not each.requires_grad]


def _counted_tokens(data: Data) -> list[int]:
    """The special ones, and the most frequent of the others: a token file does not say which are special."""
    labels = data.train.batch(range(min(len(data.train), _NUM_SEQUENCES))).labels
    tokens, counts = np.unique(labels[labels != IGNORED], return_counts=True)
    frequent = tokens[np.argsort(-counts, kind="stable")[:_NUM_FREQUENT]].tolist()
    return list(dict.fromkeys([*data.counted_specials, *frequent]))


def _untrained(model: nn.Module, name: str, fill: Fill, tokens: Sequence[int]) -> set[int]:
    num_rows, width = model.get_parameter(name).shape
    rows = torch.zeros(num_rows + 1, min(width, _NUM_COLUMNS))  # The last one stays zero.
    fill(name, (0, 0), rows[:-1])
    least = _LEAST_DISTANCE * rows[:-1].norm(dim=1).median()
    untrained = set()
    for some in torch.tensor(tokens, dtype=torch.long).split(64):
        num_near = (torch.cdist(rows[some], rows) <= least).sum(dim=1)  # Each is near itself.
        untrained.update(some[num_near > 1].tolist())
    return untrained
