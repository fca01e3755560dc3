"""How tokens reach the ranks of their experts along `ep`, and how the results come back.

| mode | what travels | from |
|---|---|---|
| all_gather | every token to every rank, and the sums by reduce-scatter | Megatron-LM, arXiv:2504.14960 |
| all_to_all | a token once to each rank that has one of its experts, and back | GShard, arXiv:2006.16668 |

In both, every rank learns the choices of all, which are few bytes. It then knows what it sends and receives.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.recorder import NodeExpander
from hyperlaunch.graph.lowering.experts.kernel_ops import local_experts
from hyperlaunch.graph.lowering.experts.layer import Layer
from hyperlaunch.nn.experts.routed import NO_EXPERT


class Dispatch:
    """Writes out one layer of experts."""

    def __init__(self, expander: NodeExpander, layer: Layer, mode: str, form: list[float]) -> None:
        self._expander, self._layer, self._mode, self._form = expander, layer, mode, form
        self._size, self._schedule = layer.target.mesh.ep, layer.schedule(mode)

    def __call__(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        size, num_local = self._size, self._layer.num_local
        indices, weights = self._choices(indices, weights)
        if self._mode == "local":
            return self._run(x, weights, *self._sort(indices))
        everyones = ops.all_gather(indices, "ep", size)
        weights = ops.all_gather(weights, "ep", size)
        first = self._expander.constant(np.arange(size, dtype=np.int32) * num_local, ("ep",))
        is_here = (everyones >= first) & (everyones < first + num_local)
        order, places, ends = self._sort((everyones - first).where(is_here, num_local))
        if self._mode == "all_to_all":
            return self._all_to_all(x, indices, weights, is_here.any(1), (order, places, ends))
        with self._repeated_in_backward():
            tokens = ops.all_gather(x, "ep", size)
        return ops.reduce_scatter(self._run(tokens, weights, order, places, ends), "ep", size)

    def _choices(self, indices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A choice that needs no row gets the index after the last expert's."""
        layer, count = self._layer, self._size * self._layer.num_local
        # An index that names no expert stops the run, and the device does not have to wait for that check.
        weights = weights.where((indices >= NO_EXPERT) & (indices < count), torch.nan)
        is_idle, indices = indices == NO_EXPERT, indices.clamp(NO_EXPERT, count - 1)
        if self._size > 1 and layer.num_choices > layer.num_local:  # A token has room for each expert once.
            is_same = indices[:, :, None] == indices[:, None, :]
            weights, is_idle = weights[:, None].where(is_same, 0).sum(2), is_idle | _is_repeat(indices)
        return indices.clamp(min=0).where(~is_idle, count).int(), weights

    def _all_to_all(
        self, x: Tensor, indices: Tensor, weights: Tensor, is_wanted: Tensor, rows: Any
    ) -> Tensor:
        layer, size, (order, places, ends) = self._layer, self._size, rows
        ranks = indices // layer.num_local
        is_repeat = _is_repeat(ranks) | (ranks == size)
        sent_order, slots, sent_ends = _sorted_by(ranks.where(~is_repeat, size), size)
        num_sent, num_received = len(x) * min(layer.num_choices, size), len(x) * size
        counts = torch.stack(
            [sent_ends.diff(prepend=sent_ends.new_zeros(1)), is_wanted.view(size, -1).sum(1).int()]
        )
        counts, host_ends = ops.read_on_host([counts, ends])
        route = sent_order[:num_sent] // layer.num_choices, slots.where(~is_repeat, -1)
        exchange = "ep", size, round(len(x) * layer.usual_copies)
        with self._repeated_in_backward():
            copies = self._opaque(_copies, (num_sent, x.shape[1]), x, *route)
            tokens = ops.ragged_all_to_all(copies, *exchange, num_sent, num_received, False, counts)
        arrival = is_wanted.cumsum(0) - 1  # where each token stands among those that arrive
        outputs = self._run(tokens, weights, order, places, ends, arrival, host_ends)
        returned = ops.ragged_all_to_all(outputs, *exchange, num_received, num_sent, True, counts)
        return self._opaque(_sums, x.shape, returned, *route)

    def _sort(self, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _sorted_by(experts, self._layer.num_local)

    def _run(
        self,
        x: Tensor,
        weights: Tensor,
        order: Tensor,
        places: Tensor,
        ends: Tensor,
        arrival: Tensor | None = None,
        host_ends: Tensor | None = None,
    ) -> Tensor:
        schedule, experts = self._schedule, self._layer.experts
        order = order[: schedule.most]
        sources = order // self._layer.num_choices
        scales = self._opaque(_permuted, order.shape, weights, order, places)
        if arrival is not None:  # the tokens that have arrived stand first, and the others have no row
            sources = arrival[sources].clamp(min=0)
            numbers = torch.arange(1, len(x) + 1, device=x.device)
            wanted = torch.searchsorted(arrival + 1, numbers)
            places = places[wanted.clamp(max=len(x) - 1)].where(wanted[:, None] < len(x), schedule.most)
        if host_ends is None and not schedule.is_grouped:
            (host_ends,) = ops.read_on_host([ends])
        rows = sources.contiguous(), places.contiguous(), ends, host_ends
        return self._opaque(local_experts, x.shape, x, scales, rows, *experts[:3], self._form, schedule)

    def _opaque(self, function: Any, shape: Any, x: Tensor, *rest: Any) -> Tensor:
        return self._expander.opaque(function, (x, *rest), {}, lambda: x.new_empty(shape))

    @contextmanager
    def _repeated_in_backward(self) -> Iterator[None]:
        """Keeping the other ranks' tokens would take `ep.size` times the memory of a rank's own."""
        before = self._expander.label
        self._expander.label = replace(before, recompute=True)
        yield
        self._expander.label = before


def _is_repeat(choices: Tensor) -> Tensor:
    """Whether an earlier choice of the same token is equal."""
    places = torch.arange(choices.shape[1], device=choices.device)
    return ((choices[:, :, None] == choices[:, None, :]) & (places[:, None] > places)).any(2)


def _sorted_by(groups: Tensor, num_groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """The choices in order of their `groups`, the place of each in that order, and where each group ends."""
    in_order, order = groups.flatten().sort(stable=True)
    numbers = torch.arange(len(order), device=order.device)
    places = torch.zeros_like(order).scatter(0, order, numbers).view(groups.shape)
    ends = torch.searchsorted(in_order, numbers.new_ones(num_groups).cumsum(0).int(), out_int32=True)
    return order, places, ends


# Autograd would give each lookup below a gradient that adds in no fixed order. Another lookup does not.


class _Permuted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.flatten()[order]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (places,) = ctx.saved_tensors
        return gradient[places.clamp(max=len(gradient) - 1)].where(places < len(gradient), 0), None, None


class _Spread(torch.autograd.Function):
    """From tokens to their copies, or with `is_back` from copies to each token's sum. Those are adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, slots: Tensor, is_back: bool) -> Tensor:
        ctx.save_for_backward(tokens, slots)
        ctx.is_back = is_back
        return _spread(x, tokens, slots, is_back)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        tokens, slots = ctx.saved_tensors
        return _spread(gradient, tokens, slots, not ctx.is_back), None, None, None


def _spread(x: Tensor, tokens: Tensor, slots: Tensor, is_back: bool) -> Tensor:
    if not is_back:
        return x[tokens]
    # A row that no slot names may hold anything.
    return x[slots.clamp(min=0)].where(slots[..., None] >= 0, 0).sum(1)


def _permuted(x: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return _Permuted.apply(x, order, places)


def _copies(x: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    return _Spread.apply(x, tokens, slots, False)


def _sums(x: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    return _Spread.apply(x, tokens, slots, True)
