"""The learning rate as a function of the step alone, so that a resume has no schedule to restore.

`cosine` is from Loshchilov and Hutter (2017, arXiv:1608.03983), without restarts. `wsd` is the
warmup-stable-decay schedule of Hu et al. (2024, arXiv:2404.06395), with a linear decay.
"""

import math
from fractions import Fraction

from hyperlaunch.config.schema.training import LrScheduleConfig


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
