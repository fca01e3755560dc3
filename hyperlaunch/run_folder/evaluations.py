"""What a run's evaluations say about its checkpoints. All of it follows from eval.jsonl. No torch."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from hyperlaunch.machine.urls import Place
from hyperlaunch.run_folder.disk import EVAL_FILE, read_rows


class EvalResult(NamedTuple):
    step: int
    loss: float
    data_id: int | None
    """Only losses on the same data can be compared. None: it was not recorded."""


def read_results(run_dir: Place, until: int) -> list[EvalResult]:
    results = []
    for row in read_rows(run_dir / EVAL_FILE):
        with suppress(KeyError, TypeError, ValueError):  # A row that someone else has put there.
            loss = math.inf if row["eval_loss"] is None else float(row["eval_loss"])
            data_id = int(row["eval_data_id"]) if "eval_data_id" in row else None
            results.append(EvalResult(int(row["step"]), loss, data_id))
    return [result for result in results if result.step <= until]


class EvalHistory:
    """`data_id` stands for the data that the run evaluates on now. A loss may be a negated reward."""

    def __init__(
        self, results: Iterable[EvalResult], data_id: int | None, is_of_rewards: bool = False
    ) -> None:
        self.data_id, self.is_of_rewards = data_id, is_of_rewards
        self._by_step = {result.step: result for result in results}

    def __contains__(self, step: int) -> bool:
        return step in self._by_step

    def add(self, step: int, loss: float) -> None:
        self._by_step[step] = EvalResult(step, loss, self.data_id)

    @property
    def has_other_data(self) -> bool:
        """Whether the latest evaluation was on other data."""
        return bool(self._by_step) and self._by_step[max(self._by_step)].data_id != self.data_id

    def best(self, among: Iterable[int] | None = None) -> EvalResult | None:
        """The lowest loss on the present data, of all steps or of those in `among`."""
        return self._best_by_data(list(self._by_step) if among is None else among).get(self.data_id)

    def num_since_best(self) -> int:
        """How many evaluations in a row have not lowered the loss."""
        best = self.best()
        steps = [step for step, result in self._by_step.items() if result.data_id == self.data_id]
        return sum(best is None or step > best.step for step in steps)

    def protected(self, checkpoints: Iterable[int]) -> set[int]:
        """The best of `checkpoints`, and the best on any data that the run evaluated on before."""
        return {result.step for result in self._best_by_data(checkpoints).values()}

    def _best_by_data(self, steps: Iterable[int]) -> dict[int | None, EvalResult]:
        """Of equal losses, the earliest is the best."""
        results = [self._by_step[step] for step in sorted(steps) if step in self._by_step]
        best: dict[int | None, EvalResult] = {}
        for result in results:
            lowest = best[result.data_id].loss if result.data_id in best else math.inf
            if result.loss < lowest:
                best[result.data_id] = result
        return best
