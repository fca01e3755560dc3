"""cuDNN's attention for the bulk of long segments, on cards where it is much faster than FlashAttention 2.

torch builds a cuDNN kernel anew for each shape, and for segments of variable length on each call. So cuDNN
gets tiles of a few fixed sizes, and flash attention the edges that they leave:

    keys     |   earlier ones    | the queries' own |
    queries  |  cuDNN    | flash | cuDNN, causal |  |     whole units
             |               flash, causal          |     the rest
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperlaunch.compat import CUDNN_ATTENTION, CUDNN_ATTENTION_BACKWARD

LEAST_TILE = 2048  # tokens, below which a call of its own costs more than it saves
_MOST_SIZES = 8  # of a tile's side


class Tile(NamedTuple):
    queries: range
    keys: range
    is_causal: bool
    on_cudnn: bool


def takes_widths(key_width: int, value_width: int) -> bool:
    """Those that every card with the feature takes in backward. The second pair is DeepSeek's."""
    return max(key_width, value_width) <= 128 or (key_width, value_width) == (192, 128)


def tiles_of(
    queries: range, keys: range, is_causal: bool, window: int | None, lengths: tuple[int, int]
) -> list[Tile]:
    """Tiles that serve a segment's first queries, if it is long enough. `lengths` are a whole row's."""
    num_earlier = len(keys) - len(queries) if is_causal else len(keys)
    if window and (num_earlier or not is_causal):  # Only a window's first queries see all earlier keys.
        return []
    height = _whole_units(min(len(queries), window or len(queries)), lengths[0])
    width = _whole_units(num_earlier, lengths[1])
    if not height or not (is_causal or width):
        return []
    tiles = [
        Tile(queries[:height], keys[:width], is_causal=False, on_cudnn=True),
        Tile(queries[:height], keys[width:num_earlier], is_causal=False, on_cudnn=False),
        Tile(queries[:height], keys[num_earlier:][:height], is_causal=True, on_cudnn=True),
    ]
    return [tile for tile in tiles if tile.keys]


def _whole_units(count: int, length: int) -> int:
    unit = max(length // _MOST_SIZES, LEAST_TILE // 2)
    rounded = count if count == length else count // unit * unit
    return rounded if rounded >= LEAST_TILE else 0


def forward(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """From [tokens, heads, width] to the same, and log-sum-exps as [heads, tokens]."""
    inputs = map(_heads_first, (q, k, v))
    output, sums, *_ = CUDNN_ATTENTION(*inputs, None, True, 0.0, is_causal, False, scale=scale)
    return output[0].transpose(0, 1), sums.view(q.shape[1], len(q))


def backward(tensors: tuple[Tensor, ...], sums: Tensor, is_causal: bool, scale: float) -> list[Tensor]:
    """`tensors` are the output's gradient, the queries, keys and values, and the output."""
    no_dropout = [sums.new_empty((), dtype=torch.int64)] * 2  # the generator's state, which is not read
    no_bias_or_segments, lengths = [None] * 3, (len(tensors[1]), len(tensors[2]))
    inputs = *map(_heads_first, tensors), sums.view(1, *sums.shape, 1), *no_dropout, *no_bias_or_segments
    gradients = CUDNN_ATTENTION_BACKWARD(*inputs, *lengths, 0.0, is_causal, scale=scale)
    return [x[0].transpose(0, 1) for x in gradients]


def _heads_first(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)
