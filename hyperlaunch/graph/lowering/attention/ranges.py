"""Which of a rank's keys each of its queries can see, by an attention's structure and by documents."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyperlaunch.graph.ir.attention import Attention


class Rows(NamedTuple):
    """Some rows of the sequence, in rising order: two stretches, and then padding up to `size`."""

    stretches: Tensor  # the start and the stop of the first, and those of the second
    size: int

    def places(self, padding: int) -> Tensor:
        start, stop, second_start, second_stop = self.stretches.unbind()
        first = start + torch.arange(self.size, device=self.stretches.device)
        second = first - stop + second_start
        return first.where(first < stop, second.where(second < second_stop, padding))


def visible_ranges(attention: Attention, positions: Tensor | None, queries: Rows, keys: Rows) -> Tensor:
    """[2, batch or 1, queries]: each query's first key, and the one after its last, counted within `keys`."""
    past_the_end = max(attention.length, queries.size)
    places = queries.places(past_the_end)[None]
    first, last = torch.zeros_like(places), torch.full_like(places, attention.length - 1)
    if positions is not None:
        documents = (positions == 0).cumsum(1)
        own = documents.index_select(1, places[0].clamp(max=attention.length - 1))
        first, last = torch.searchsorted(documents, own), torch.searchsorted(documents, own, right=True) - 1
    if attention.causal:
        last = torch.minimum(last, places)
    if attention.chunk:
        first = places - (places - first) % attention.chunk
    if attention.window:
        first = torch.maximum(first, places - attention.window + 1)
    key_places = keys.places(past_the_end)
    stop = torch.searchsorted(key_places, last, right=True) * (places < past_the_end)
    return torch.stack([torch.minimum(torch.searchsorted(key_places, first), stop), stop])
