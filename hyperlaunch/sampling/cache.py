"""A cache of keys and values for `transformers` that is not copied for every token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from hyperlaunch.sampling.memory import SPARE_TOKENS


def new_cache(config: Any) -> DynamicCache:
    """Sliding windows and recurrent layers keep the library's own kinds of layer."""
    cache = DynamicCache(config=config)
    cache.layers = [_LayerWithRoom() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _LayerWithRoom(DynamicLayer):
    """`keys` and `values` are the beginnings of two tensors that have room for further tokens."""

    def __init__(self) -> None:
        super().__init__()
        self._stores: list[Tensor] = []  # [rows, heads, tokens and room, width]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        if not self._stores:
            self._stores = [x[:, :, :0] for x in (key_states, value_states)]
            self.is_initialized, self.device = True, key_states.device
        if stop > self._stores[0].shape[2]:
            self._stores = [_grown(store, start, stop + SPARE_TOKENS) for store in self._stores]
        for store, states in zip(self._stores, (key_states, value_states), strict=True):
            store[:, :, start:stop] = states
        return self._show(stop)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._stores:
            self._stores = [store.index_select(0, beam_idx) for store in self._stores]
            self._show(self.get_seq_length())

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (store[:, :, :length] for store in self._stores)
        self.keys, self.values = keys, values
        return keys, values


def _grown(store: Tensor, num_used: int, length: int) -> Tensor:
    grown = store.new_empty((*store.shape[:2], length, store.shape[3]))
    grown[:, :, :num_used] = store[:, :, :num_used]
    return grown
