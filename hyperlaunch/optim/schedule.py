"""The learning rate as a function of the step alone, so that a resume has no schedule to restore.

`cosine` is from Loshchilov and Hutter (2017, arXiv:1608.03983), without restarts. `wsd` is the
warmup-stable-decay schedule of Hu et al. (2024, arXiv:2404.06395), with a linear decay.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from hyperlaunch.config.schema.training import LrScheduleConfig
from hyperlaunch.errors import InputError
from hyperlaunch.user_code.targets import import_target, last_own_line

Schedule = Callable[[int], float]


def build_schedule(
    config: LrScheduleConfig, peak: float, num_steps: int, search_path: Sequence[str] = ()
) -> Schedule:
    if config.target is None:
        return partial(learning_rate, peak=peak, schedule=config, num_steps=num_steps)
    return _CustomSchedule(config, peak, num_steps, search_path)


class _CustomSchedule:
    """All rates are worked out ahead. So a fault costs no step, and a resume has no scheduler to restore."""

    def __init__(
        self, config: LrScheduleConfig, peak: float, num_steps: int, search_path: Sequence[str]
    ) -> None:
        assert config.target is not None
        given = f"lr_schedule._target_={config.target}"
        found = import_target("lr_schedule._target_", config.target, search_path)
        try:
            accepted = inspect.signature(found).parameters
            end = {"num_steps": config.total_steps or num_steps} if "num_steps" in accepted else {}
            function = partial(found, **end | config.args)
            if next(iter(accepted), None) == "optimizer":
                self._rates = _rates_of_scheduler(function, peak, num_steps)
            else:
                self._rates = [peak * float(function(step)) for step in range(1, num_steps + 1)]
        except Exception as error:
            raise InputError(f"{given}: {last_own_line(error, 'lr_schedule.args')}") from error
        if not end:
            config.refuse_unused(["total_steps"], f"{given}, which takes no num_steps")
        for step, rate in enumerate(self._rates, start=1):
            if not 0 <= rate < math.inf:
                raise InputError(f"{given} gives step {step} the rate {rate}. Give a finite one, 0 or more.")

    def __call__(self, step: int) -> float:
        return self._rates[step - 1]


def _rates_of_scheduler(make: Callable[..., Any], peak: float, num_steps: int) -> list[float]:
    """Its optimizer has only a rate, so a scheduler that would also turn the momentum fails."""
    import torch

    optimizer = torch.optim.Adagrad([torch.zeros(1)], lr=peak)
    scheduler, rates = make(optimizer), list[float]()
    optimizer.step()
    while len(rates) < num_steps:
        if rates:
            scheduler.step()
        rates.append(float(optimizer.param_groups[0]["lr"]))
    return rates


def learning_rate(step: int, peak: float, schedule: LrScheduleConfig, num_steps: int) -> float:
    """The rate of `step`, counted from 1. It reaches `peak` at the last warm-up step."""
    end, warmup_steps = schedule.total_steps or num_steps, schedule.warmup_steps
    if schedule.warmup_ratio:
        warmup_steps = math.ceil(Fraction(str(schedule.warmup_ratio)) * end)  # In floats, 0.07 x 100 > 7.
    if step <= warmup_steps:
        return peak * step / warmup_steps
    if schedule.kind == "constant":
        return peak
    start = max(warmup_steps, 1)  # The last step at the peak.
    if schedule.kind == "wsd":
        start = max(start, end - (schedule.decay_steps or math.ceil(end / 5)))
    if step <= start:
        return peak
    done = min(1.0, (step - start) / max(end - start, 1))
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.kind == "cosine" else 1 - done
    return peak * (schedule.min_ratio + (1 - schedule.min_ratio) * left)
