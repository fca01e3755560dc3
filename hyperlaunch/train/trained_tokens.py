"""Choose the tokens whose rows train although their tables are frozen.

Those are the added ones, and those that a pretrained model has never learned. Base models have rows for chat
tokens that pre-training never saw. Such rows are zero, or, having all had the same gradient, next to equal.
No adapter in the blocks can then make the model prefer one of those tokens to the others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hyperlaunch.data.load import Data
from hyperlaunch.data.samples import IGNORED
from hyperlaunch.distributed.world import World
from hyperlaunch.models.built import BuiltModel
from hyperlaunch.models.multimodal import CARRIED, carry_factors
from hyperlaunch.models.pretrained.adapter_config import read_adapter
from hyperlaunch.models.pretrained.adapter_weights import AdapterWeights
from hyperlaunch.models.token_rows import (
    ROWS,
    TOKENS,
    TokenRows,
    frozen_tables,
    table_of,
    token_rows_of,
    with_token_rows,
)
from hyperlaunch.models.vocabulary import token_modules
from hyperlaunch.run_folder.checkpoint.read import Reader

_NUM_COLUMNS = 64  # Enough to tell rows apart, at a small part of the cost.
_NUM_SEQUENCES, _NUM_FREQUENT = 64, 256
_LEAST_DISTANCE = 0.05
"""As a share of the median row's norm. SmolLM2-135M's end of turn is 0.01 from another row, that of its
instruction-tuned twin 0.14, and an ordinary token about 0.5."""
_NO_DISTANCE = 0.001


def as_it_starts(model: BuiltModel, saved: Reader | None) -> BuiltModel:
    """The model with the trained rows and the carried factors of its checkpoint, or of `lora.init_from`."""
    rows, carried = TokenRows(), {}
    if saved is not None:
        carried = {name: shape for name, shape in saved.shapes.items() if name.startswith(f"{CARRIED}.")}
        known = dict(model.module.named_parameters())  # A checkpoint of another model is refused later.
        tables = [table_of(name) for name in saved.shapes if name.endswith(f".{ROWS}")]
        for name in (name for name in saved.shapes if name.endswith(f".{TOKENS}")):
            rows = rows.extended(saved.whole(name, torch.int64).tolist(), filter(known.__contains__, tables))
    elif model.lora.init_from is not None:
        adapter = AdapterWeights(read_adapter(model.lora.init_from), model)
        rows, carried = adapter.token_rows, adapter.carried
    carry_factors(model.module, carried)
    return with_token_rows(model, rows)


def with_new_tokens(model: BuiltModel, saved: Reader | None, data: Data, world: World) -> BuiltModel:
    """The model in which the added and the untrained tokens train too. Collective."""
    tables = frozen_tables(model)
    has_learned = saved is not None or model.pretrained is not None
    if not tables:
        return model
    found = _untrained_tokens(model, saved, data) if has_learned and world.rank == 0 else []
    tokens = [*model.added_tokens, *world.gather(found)[0]]
    return with_token_rows(model, token_rows_of(model).extended(tokens, tables))


def describe_trained_tokens(model: BuiltModel, data: Data) -> str:
    tokens = model.trained_tokens
    named = ", ".join(data.counted_specials.get(token, f"token {token}") for token in tokens[:3])
    more = f" and {len(tokens) - 3:,} more" if len(tokens) > 3 else ""
    return f"The pretrained model has not learned {named}{more}, so those rows of its token tables train."


def _untrained_tokens(model: BuiltModel, saved: Reader | None, data: Data) -> list[int]:
    """A row of the embedding matters if the data has its token, and one of the output layer if it counts."""
    arrays = data.train.arrays(range(min(len(data.train), _NUM_SEQUENCES)))
    if "tokens" not in arrays or "labels" not in arrays or arrays["tokens"].shape != arrays["labels"].shape:
        return []  # The user's own objective reads something else.
    counts = arrays["labels"] != IGNORED
    is_no_padding = np.flip(np.flip(counts, -1).cumsum(-1), -1) > 0
    read = _most_frequent(arrays["tokens"][is_no_padding])
    counted = list(dict.fromkeys([*data.counted_specials, *_most_frequent(arrays["labels"][counts])]))

    modules = token_modules(model.module, model.vocab_size)
    in_head = _like_another(_frozen_rows(model, saved, modules[-1], nn.Linear), counted, _LEAST_DISTANCE)
    # A model that can write its chat tokens can read them too, however little their embeddings have moved.
    distance = _LEAST_DISTANCE if in_head else _NO_DISTANCE
    return sorted(
        in_head | _like_another(_frozen_rows(model, saved, modules[0], nn.Embedding), read, distance)
    )


def _frozen_rows(model: BuiltModel, saved: Reader | None, module: Any, kind: Any) -> Tensor:
    """The first columns of the module's table as the run starts. It has no rows unless it is frozen."""
    for name in frozen_tables(model):
        if isinstance(module, kind) and model.module.get_parameter(name) is module.weight:
            is_saved = saved is not None and name in saved.shapes
            num_rows, width = saved.shapes[name] if saved and is_saved else module.weight.shape
            rows = torch.empty(num_rows, min(width, _NUM_COLUMNS))
            (saved if saved and is_saved else model).fill(name, (0, 0), rows)
            return rows
    return torch.empty(0, 0)


def _most_frequent(tokens: np.ndarray) -> list[int]:
    """A token file does not say which are special, and the tokens of a chat template are frequent."""
    distinct, counts = np.unique(tokens, return_counts=True)
    return distinct[np.argsort(-counts, kind="stable")[:_NUM_FREQUENT]].tolist()


def _like_another(rows: Tensor, tokens: Sequence[int], distance: float) -> set[int]:
    """The tokens whose rows are next to zero, or to another token's."""
    if not (tokens := [token for token in tokens if 0 <= token < len(rows)]):
        return set()
    least = distance * rows.norm(dim=1).median()
    rows = rows.double()  # In fp32 the matmul that cdist takes would lose small distances.
    with_zero, found = torch.cat([rows, torch.zeros_like(rows[:1])]), set()
    for some in torch.tensor(tokens, dtype=torch.long).split(64):
        num_near = (torch.cdist(rows[some], with_zero) <= least).sum(dim=1)  # Each is near itself.
        found.update(some[num_near > 1].tolist())
    return found
