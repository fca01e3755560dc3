"""RoPE whose frequencies depend on the sequence's length: LongRoPE, and dynamic NTK scaling.

The library chooses them once for a batch, by its longest row, and writes them into a buffer. Here each
document gets those that it would get alone, so neither packing nor the layout changes them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hyperlaunch.compat import tree_leaves
from hyperlaunch.nn.lengths import LENGTHS, document_lengths, running_batch

_BY_LENGTH = ("longrope", "dynamic")


def rotate_by_document(module: Any) -> None:
    """For any module. Only a rotary embedding of those kinds changes."""
    own = getattr(module, "rope_type", None)
    kinds: Any = own if isinstance(own, dict) else {None: own}  # by the type of layer, if they differ
    if not any(kind in _BY_LENGTH for kind in kinds.values()) or not hasattr(module, "original_max_seq_len"):
        return
    # The library reads this to see whether it must write the buffer.
    module.rope_type = dict.fromkeys(own, "default") if isinstance(own, dict) else "default"
    rotate, module.rope_kinds = module.forward, kinds
    module.forward = lambda *args, **kwargs: _forward(module, rotate, kinds, *args, **kwargs)


def length_limits(model: Any, seq_len: int) -> tuple[int, ...]:
    """The lengths below `seq_len` beyond which a document gets other frequencies, in rising order."""
    limits: set[int] = set()
    for module in model.modules():
        for layer_type, kind in getattr(module, "rope_kinds", {}).items():
            if kind in _BY_LENGTH:
                stretched = range(_limit(module, kind, layer_type), seq_len)
                limits.update(stretched if kind == "dynamic" else stretched[:1])
    return tuple(sorted(limits))


def _limit(module: Any, kind: str, layer_type: str | None) -> int:
    if kind == "dynamic":
        return module.original_max_seq_len
    fields = module.config.rope_parameters
    return (fields[layer_type] if layer_type else fields)["original_max_position_embeddings"]


def _forward(
    module: Any,
    rotate: Callable[..., Any],
    kinds: dict[str | None, str],
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind, config, num_tokens = kinds[layer_type], module.config, position_ids.shape[-1]
    rotate = partial(rotate, x, **{"layer_type": layer_type} if layer_type else {})
    batch = running_batch(x.shape[-3:-1])
    if kind not in _BY_LENGTH:
        return rotate(position_ids)
    limit = _limit(module, kind, layer_type)
    if num_tokens <= limit and LENGTHS not in batch:
        return rotate(position_ids)

    lengths = document_lengths(batch)
    if lengths is None:
        lengths = torch.full((1, num_tokens), num_tokens, device=x.device)
    if "positions" in batch:  # Packing restarts a table of positions, and the result is no longer one.
        position_ids = batch["positions"].expand(*position_ids.shape[:-2], -1, -1)

    def stretched_to(length: int | Tensor) -> Any:
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, x.device, seq_len=length, layer_type=layer_type)
        with patch.dict(vars(module), {f"{layer_type}_inv_freq" if layer_type else "inv_freq": frequencies}):
            return rotate(position_ids)

    if kind == "dynamic":
        return stretched_to(lengths[..., None])  # The frequencies are [rows, tokens, pairs].
    is_long, short, long = lengths[..., None] > limit, rotate(position_ids), stretched_to(limit + 1)
    tables = [torch.where(is_long, *pair) for pair in zip(*map(tree_leaves, (long, short)), strict=True)]
    return tables[0] if isinstance(short, Tensor) else tuple(tables)
