"""`data.eval_fraction`: which records, and which tokens of a stream, are held out."""

from dataclasses import dataclass, replace

import numpy as np

from hyperlaunch.data.order import shuffled


@dataclass(frozen=True)
class Selection:
    """The `num_drawn` records that `seed` draws, or with `inverted` all the others."""

    seed: int
    num_drawn: int
    inverted: bool = False

    def mask(self, num_records: int) -> np.ndarray:
        mask = np.full(num_records, self.inverted)
        for index in range(self.num_drawn):
            mask[shuffled(index, num_records, f"{self.seed} held out")] = not self.inverted
        return mask


class Holdout:
    """Divides one source after another. Each gives its share, so that N records give round(N x fraction)."""

    def __init__(self, fraction: float, seed: int) -> None:
        self._fraction, self._seed = fraction, seed
        self.num_records = self.num_held_out = 0

    def divide_records(self, num_records: int) -> tuple[Selection, Selection]:
        """Those to train on, and those to evaluate on."""
        self.num_records += num_records
        held_out = Selection(self._seed, round(self.num_records * self._fraction) - self.num_held_out)
        self.num_held_out += held_out.num_drawn
        return replace(held_out, inverted=True), held_out

    def divide_stream(self, num_tokens: int) -> tuple[range, range]:
        """A stream has no records, and its neighbouring sequences are alike. So its end is held out."""
        border = num_tokens - round(num_tokens * self._fraction)
        return range(border), range(border, num_tokens)
