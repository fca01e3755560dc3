"""The learning rate as a function of the step alone, so that a resume has no schedule to restore."""

import math

from hyperlaunch.config.schema.training import LrScheduleConfig


def learning_rate(step: int, peak: float, schedule: LrScheduleConfig, num_steps: int) -> float:
    """The rate of `step`, counted from 1. It reaches `peak` at the last warm-up step."""
    if step <= schedule.warmup_steps:
        return peak * step / schedule.warmup_steps
    if schedule.kind == "constant":
        return peak
    end = schedule.total_steps or num_steps
    start = max(schedule.warmup_steps, 1)  # The last step at the peak.
    if schedule.kind == "wsd":
        start = max(start, end - (schedule.decay_steps or math.ceil(end / 5)))
    if step <= start:
        return peak
    done = min(1.0, (step - start) / max(end - start, 1))
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.kind == "cosine" else 1 - done
    return peak * (schedule.min_ratio + (1 - schedule.min_ratio) * left)
