"""Time the steps of TRL's trainers."""

import time
from typing import Any

import transformers


class StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.ends: list[float] = []  # Between two of them, TRL also makes the step's batches.

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())
        self.seconds.append(self.ends[-1] - self._started)
