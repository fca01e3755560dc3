"""Which checkpoints are known to be good.

A checkpoint is written before any loss has been computed from its weights, and diverged weights are often
finite. Only the step that follows it tells.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, Self

from hyperlaunch.errors import HyperlaunchError

WINDOW = 20
_SHORT_WINDOW = 5
_MARGIN = 0.2
_LEAST_MARGIN = 0.1  # A loss near zero swings by many times its size.


class Diverged(HyperlaunchError):
    """A loss, a gradient or a weight is not finite."""


class Health:
    """A step is healthy if it has a gradient, and its loss is not far above the level that the run has held.

    That level is the lowest under which `WINDOW` healthy steps in a row have stayed. It never rises, so a
    slow divergence cannot carry it along. After a fast descent it lags, so it is also at most twice the
    highest of the last few losses.
    """

    def __init__(self, checkpoints: Iterable[int] = ()) -> None:
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._lowest_level = math.inf
        self._untried = set(checkpoints)
        self._last_finite: int | None = None
        self._warned_about: int | None = None
        self.last_healthy: int | None = None
        """The newest checkpoint from which a healthy step was taken."""

    @property
    def level(self) -> float:
        latest = max(list(self._recent)[-_SHORT_WINDOW:], default=math.inf)
        return min(self._lowest_level, max(self._recent, default=math.inf), latest + abs(latest))

    def add_checkpoint(self, step: int) -> None:
        self._untried.add(step)

    def record(self, step: int, loss: float, grad_norm: float) -> bool:
        """Take a finite step, in order. Returns whether it casts doubt on the checkpoint before it."""
        is_healthy = grad_norm > 0 and (loss <= self.level or loss <= self.level + self._margin())
        if is_healthy:
            self._recent.append(loss)
            if len(self._recent) == WINDOW:
                self._lowest_level = min(self._lowest_level, max(self._recent))
        checkpoint = step - 1
        if checkpoint not in self._untried:
            return False
        self._untried.remove(checkpoint)
        if grad_norm > 0:
            self._last_finite = checkpoint
        if is_healthy:
            self.last_healthy = checkpoint
        return not is_healthy

    def record_row(self, row: Mapping[str, Any]) -> bool:
        """As `record`, from a row of metrics.jsonl."""
        if "sampler_gap" in row and "reward" in row:
            # A policy's loss stays near 0, and equal rewards give no gradient. Neither tells of the weights.
            return self.record(int(row["step"]), 0.0, 1.0)
        # A step that was skipped has no norm. Its loss still tells of the weights.
        norm = math.inf if row["grad_norm"] is None else row["grad_norm"]
        return self.record(int(row["step"]), row["loss"], norm)

    def _margin(self) -> float:
        """A share of the level, and what the loss usually changes by from one batch to the next."""
        changes = [abs(later - earlier) for earlier, later in pairwise(self._recent)]
        return max(_MARGIN * abs(self.level), _LEAST_MARGIN) + median(changes or [0.0])

    def is_warning_due(self) -> bool:
        """True once for each checkpoint that the run could go back to."""
        is_due, self._warned_about = self._warned_about != self.last_healthy, self.last_healthy
        return is_due

    def protected(self, checkpoints: Sequence[int]) -> set[int]:
        """Those of `checkpoints` that must stay, however few are to be kept.

        A higher loss may also come from harder data, so the last one that gave a finite step stays too.
        """
        healthy = min(checkpoints, default=None) if self.last_healthy is None else self.last_healthy
        return {step for step in checkpoints if step in (healthy, self._last_finite)}

    def way_back(self) -> str:
        """A sentence to append to a message, or nothing when no checkpoint is known to be good."""
        if self.last_healthy is None:
            return ""
        return (
            f" checkpoint.resume_from={self.last_healthy} goes back to the last checkpoint from which a "
            "healthy step was taken."
        )

    def to_plain(self) -> dict[str, Any]:
        """For the other ranks, in values that JSON can hold."""
        return vars(self) | {"_recent": list(self._recent), "_untried": list(self._untried)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        health = cls(plain["_untried"])
        health._recent.extend(plain["_recent"])
        health._lowest_level, health._last_finite = plain["_lowest_level"], plain["_last_finite"]
        health.last_healthy = plain["last_healthy"]
        return health
