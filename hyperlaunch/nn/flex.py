"""Take over a model's calls of FlexAttention, which has no backward on CPUs and no graph of plain ops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperlaunch.compat import FLEX_ATTENTION, flex_attention_anywhere

Mod = Callable[..., Tensor]
# `create_block_mask` has listed the blocks for these mask_mods, so the lists say nothing more than they do.
_LISTED: WeakSet[Mod] = WeakSet()


@dataclass(frozen=True)
class FlexCall:
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Mod
    block_mask: tuple[Any, ...]  # as `BlockMask.as_tuple` gives it
    scale: float

    def is_visible(self, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        """The mask_mod, within the listed blocks. Lists that were made by hand may hide more than it does."""
        *_, query_block, key_block, mask_mod = self.block_mask
        visible = mask_mod(b, h, q, k)
        if mask_mod in _LISTED or query_block >= 2**30:  # torch's stand-in for no mask has one such block
            return visible
        lists = [self.block_mask[2:4], self.block_mask[4:6]]  # of partly and of wholly visible blocks
        num_blocks = -(-self.key.shape[2] // key_block)
        counts = [_count_blocks(sizes, indices, num_blocks) for sizes, indices in lists if sizes is not None]
        listed = torch.stack(counts).sum(0)
        return visible & (listed > 0)[b % len(listed), h % listed.shape[1], q // query_block, k // key_block]


def _count_blocks(counts: Tensor, indices: Tensor, num_blocks: int) -> Tensor:
    """[batch, heads, blocks of queries, blocks of keys]: how often a list names each block."""
    in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    zeros = counts.new_zeros((*counts.shape, num_blocks))
    return zeros.scatter_add(-1, indices.long() * in_use, in_use.to(counts.dtype))


def for_every_score(mod: Mod, shape: Sequence[int], device: Any, *scores: Tensor) -> Tensor:
    """A mod's results for all of [batch, heads, queries, keys], by broadcasting its four indices."""
    indices = [
        torch.arange(size, device=device).reshape([size if each == dim else 1 for each in range(4)])
        for dim, size in enumerate(shape)
    ]
    with _ModIndexing(indices):
        return mod(*scores, *indices).expand(*shape)


class _ModIndexing(TorchFunctionMode):
    """A mod takes its indices for scalars, so its `x[b][q]` means `x[b, q]`.

    That is also just a view of x, which the passes can follow where they could not follow a lookup.
    """

    def __init__(self, indices: Sequence[Tensor]) -> None:
        super().__init__()
        self._dims = {id(index): dim for dim, index in enumerate(indices)}
        self._partial: dict[Tensor, tuple[Tensor, tuple[Any, ...]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **kwargs or {})
        table, earlier = self._partial.get(args[0], (args[0], ()))
        indices = (*earlier, *(args[1] if isinstance(args[1], tuple) else args[1:]))
        dims = [self._dims.get(id(index), -1) for index in indices]
        if -1 not in dims and len(set(dims)) == len(dims) == table.dim():
            sizes = dict(zip(dims, (index.numel() for index in indices), strict=True))
            read = table[tuple(map(slice, sizes.values()))]
            in_order = read.permute([dims.index(dim) for dim in sorted(dims)])
            return in_order.reshape([sizes.get(dim, 1) for dim in range(4)])
        result = table[indices]
        if len(indices) < table.dim() and any(isinstance(x, Tensor) for x in indices):
            self._partial[result] = table, indices
        return result


class _Interceptor(TorchFunctionMode):
    def __init__(self, handler: Callable[[FlexCall], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(FlexCall(*args[:6])) if func is FLEX_ATTENTION else func(*args, **kwargs or {})


@contextmanager
def noting_block_masks() -> Iterator[None]:
    """A context in which `create_block_mask` uses plain ops, and its results are known for what they are."""

    def create_mask(mod: Mod, batch: Any, heads: Any, queries: int, keys: int, device: Any = None) -> Tensor:
        _LISTED.add(mod)
        return for_every_score(mod, (batch or 1, heads or 1, queries, keys), device)

    with flex_attention_anywhere(create_mask):
        yield


@contextmanager
def intercept_flex_attention(handler: Callable[[FlexCall], Any]) -> Iterator[None]:
    """A context in which `handler` gives the results of torch's op. The model's `torch.compile` is off."""
    with noting_block_masks(), torch.compiler.set_stance("force_eager"), _Interceptor(handler):
        yield
