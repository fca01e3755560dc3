"""Run a rank's experts on rows that are sorted by expert, a window of rows at a time.

    rows     |  expert 0  | 1 |    2    |  no expert here ...                       |
    windows  |      kept for backward       |   computed again   |  computed again  |

No row is dropped, and memory does not depend on the routing: only a fixed number of rows keep their gate and
up features. That is a little more than even routing needs. Backward computes those of any further rows again.
Sorting tokens for grouped matmuls follows MegaBlocks (Gale et al., 2022, arXiv:2211.15841).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperlaunch.graph.lowering.experts import rows as torch_rows
from hyperlaunch.graph.lowering.experts.matmuls import GroupedMatmuls, LoopedMatmuls, Matmuls
from hyperlaunch.graph.lowering.experts.rows import Window
from hyperlaunch.nn.experts.routed import Experts

_ONES = 8  # columns, which grouped matmuls need to be a multiple of


@dataclass(frozen=True)
class Schedule:
    """All that is fixed about a layer's rows."""

    usual: int  # under even routing
    kept: int
    most: int  # under the worst routing
    window: int  # the most at one time, beyond those that grouped matmuls keep
    is_grouped: bool  # else the host reads the experts' ends, and loops
    in_triton: bool
    has_grouped_mm: bool  # torch's, for the first window. The others are mostly empty, which suits Triton's.

    def windows(self, count: int) -> list[tuple[int, int]]:
        """For `count` rows. There is one even for none, since it clears the results."""
        step, kept = self.kept if self.is_grouped else self.window, min(self.kept, count)
        starts = [*range(0, max(kept, 1), step), *range(self.kept, count, self.window)]
        return list(zip(starts, [*starts[1:], count], strict=True))


class Sorted(NamedTuple):
    sources: Tensor  # [most]: the token that each row reads
    places: Tensor  # [tokens, choices]: the row of each choice. It is past the last end if that is not here.
    ends: Tensor  # [experts], int32: where each expert's rows end
    host_ends: Tensor | None  # the same, where the host has read them


class ExpertsMlp:
    def __init__(self, x: Tensor, order: Sorted, experts: Experts, schedule: Schedule) -> None:
        self._x, self._order, self._experts, self._schedule = x, order, experts, schedule
        name = f"{__package__}.triton_rows"  # CPU builds of torch come without Triton
        self._rows: Any = import_module(name) if schedule.in_triton else torch_rows

    def features(self) -> Tensor:
        """The gate and up features of the rows that are kept."""
        schedule, weight = self._schedule, self._experts.gate_up[0]
        if schedule.is_grouped:
            return self._features(*next(self._windows()))
        kept = self._x.new_empty((schedule.kept, weight.shape[1]))
        for window, products in self._windows():
            if window.start < schedule.kept:
                self._features(window, products, kept[window.start : window.stop])
        return kept

    def output(self, kept: Tensor, scales: Tensor) -> Tensor:
        total, experts = self._x.new_empty(self._x.shape), self._experts
        for window, products in self._windows():
            hidden = self._rows.activate(
                window, self._recall(window, products, kept), scales, experts.activation
            )
            outputs = self._project(window, products, hidden, experts.down)
            self._rows.add_to_tokens(window, total, outputs, not window.start)
            del hidden, outputs
        return total

    def backward(self, gradient: Tensor, kept: Tensor, scales: Tensor, learns: list[bool]) -> list[Tensor]:
        """The gradients of x, of the scales, and of those among gate_up, down and the bias that `learns`."""
        experts, rows, sources = self._experts, self._rows, self._order.sources
        of_x, of_scales = self._x.new_empty(self._x.shape), torch.zeros_like(scales)
        sums: list[Tensor | None] = [None] * len(learns)
        first_of_down, gradient = len(experts.gate_up), gradient.contiguous()

        def add_gradients(
            products: Matmuls, first: int, projection: list[Tensor], of_out: Tensor, x: Tensor
        ) -> None:
            pairs = {0: (of_out, x)}
            if len(projection) > 1:
                a, b = projection[1:]
                pairs |= {1: (products.linear(of_out, b.mT), x), 2: (of_out, products.linear(x, a))}
            for index, pair in pairs.items():
                if learns[first + index]:
                    is_transposed = is_stored_transposed(projection[index])
                    sums[first + index] = products.add_outer(sums[first + index], *pair, is_transposed)

        for window, products in self._windows():
            features, of_outputs = self._recall(window, products, kept), rows.take(window, gradient, sources)
            hidden = self._project(window, products, of_outputs, _reversed(experts.down))
            of_features = rows.activate_backward(
                window, hidden, features, scales, of_scales, experts.activation
            )
            add_gradients(products, first_of_down, experts.down, of_outputs, hidden)
            del features, of_outputs, hidden
            if any(learns[:first_of_down]):
                add_gradients(products, 0, experts.gate_up, of_features, rows.take(window, self._x, sources))
            if experts.gate_up_bias is not None and learns[-1]:
                ones = of_features.new_ones((len(of_features), _ONES))
                sums[-1] = products.add_outer(sums[-1], of_features, ones, False)
            of_rows = self._project(window, products, of_features, _reversed(experts.gate_up))
            rows.add_to_tokens(window, of_x, of_rows, not window.start)
            del of_features, of_rows
        return [of_x, of_scales, *self._finished(sums)]

    def _finished(self, sums: list[Tensor | None]) -> list[Tensor]:
        """LoRA's scale is applied once, and the bias has one of its equal columns."""
        gate_up, down, bias, _, lora_scale = self._experts
        is_factor = [index > 0 for projection in (gate_up, down) for index in range(len(projection))]
        for total, needs_scale in zip(sums, is_factor, strict=False):
            if needs_scale and total is not None:
                total.mul_(lora_scale)
        if bias is not None and sums[-1] is not None:
            sums[-1] = sums[-1][..., 0].contiguous()
        return [total for total in sums if total is not None]

    def _windows(self) -> Iterator[tuple[Window, Matmuls]]:
        sources, places, ends, host_ends = self._order
        schedule, known = self._schedule, [] if host_ends is None else host_ends.tolist()
        for start, stop in schedule.windows(schedule.most if schedule.is_grouped else known[-1]):
            window = Window(start, stop, sources, places, ends[-1:])
            if not schedule.is_grouped:
                yield window, LoopedMatmuls(known, start, stop)
            elif start and known and start >= known[-1]:
                return
            else:
                own_ends = ends if stop - start == schedule.most else (ends - start).clamp_(0, stop - start)
                yield window, GroupedMatmuls(own_ends, by_torch=schedule.has_grouped_mm and not start)

    def _recall(self, window: Window, products: Matmuls, kept: Tensor) -> Tensor:
        return (
            kept[window.start : window.stop] if window.start < len(kept) else self._features(window, products)
        )

    def _features(self, window: Window, products: Matmuls, out: Tensor | None = None) -> Tensor:
        rows, bias = self._rows.take(window, self._x, self._order.sources), self._experts.gate_up_bias
        features = self._project(window, products, rows, self._experts.gate_up, out)
        if bias is None:
            return features
        del rows
        numbers = torch.arange(window.start, window.stop, dtype=torch.int32, device=bias.device)
        owners = torch.searchsorted(self._order.ends, numbers, right=True).clamp_(max=len(bias) - 1)
        return self._rows.add(window, features, bias.index_select(0, owners), 1.0)

    def _project(
        self,
        window: Window,
        products: Matmuls,
        rows: Tensor,
        projection: list[Tensor],
        out: Tensor | None = None,
    ) -> Tensor:
        weight, *factors = projection
        result = products.linear(rows, weight, out)
        if not factors:
            return result
        update = products.linear(products.linear(rows, factors[0]), factors[1])
        return self._rows.add(window, result, update, self._experts.lora_scale)


def is_stored_transposed(weight: Tensor) -> bool:
    return weight.dim() == 3 and not weight.is_contiguous() and weight.mT.is_contiguous()


def _reversed(projection: list[Tensor]) -> list[Tensor]:
    """The projection that takes the gradient of the outputs to that of the inputs."""
    weight, *factors = projection
    return [weight.mT, *(factor.mT for factor in reversed(factors))]
