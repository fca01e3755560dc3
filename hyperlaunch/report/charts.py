"""The curves of several runs on one pair of axes, for the terminal and the page alike."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from hyperlaunch.report.results import Curve

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """`curves` holds the finite values of each run, by the run's number."""

    title: str
    curves: dict[int, Curve]
    last_step: int
    low: float
    high: float

    @classmethod
    def of(cls, title: str, curves: Mapping[int, Curve], cut_spikes: bool = False) -> "Chart | None":
        """None if there is nothing to draw. With `cut_spikes`, a spike does not flatten the rest."""
        finite = {number: [p for p in curve if math.isfinite(p[1])] for number, curve in curves.items()}
        finite = {number: curve for number, curve in finite.items() if curve}
        if not finite:
            return None
        values = [value for curve in finite.values() for _, value in curve]
        low, high = min(values), max(values)
        ceiling = 2 * statistics.median_low(abs(curve[0][1]) for curve in finite.values())
        if cut_spikes and low < ceiling < high:
            title, high = f"{title} (cut at {ceiling:.3g})", ceiling
        if math.isclose(low, high):
            margin = abs(low) / 10 or 1
            low, high = low - margin, high + margin
        return cls(title, finite, max(1, *(curve[-1][0] for curve in finite.values())), low, high)

    def points(self, number: int, most: int) -> list[Point]:
        """A curve in the unit square, with y upwards. Past `most` points, neighbours are averaged."""
        curve = self.curves[number]
        size = math.ceil(len(curve) / most)
        points = []
        for start in range(0, len(curve), size):
            steps, values = zip(*curve[start : start + size], strict=True)
            points.append(
                (statistics.fmean(steps) / self.last_step, self.height_of(statistics.fmean(values)))
            )
        return points

    def height_of(self, value: float) -> float:
        return min((value - self.low) / (self.high - self.low), 1.0)


def ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """About five round numbers from `low` to `high`."""
    rough = max((high - low) / 6, least_gap)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
