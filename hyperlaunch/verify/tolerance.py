"""How far a layout is from one plain process, and how far rounding alone could take it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hyperlaunch.verify.plain_step import LossAndGradients

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
_NOISE_FACTOR = 10  # of the change in a gradient when the weights change in their last bit
_LOOSEST = 5e-3  # a gradient that needs more than this in fp32 counts as not tested
_NARROW_FACTOR = 3  # of the error that plain PyTorch itself makes in that precision
_NARROW_LOSS_FLOOR = 1e-3  # rounding errors in a loss may cancel by luck
_NARROW_LOOSEST = 0.5  # so a gradient of zeros, which is off by 1, never passes
_ROUGHEST = 0.9  # nor does it where a gradient is tested only roughly


@dataclass(frozen=True)
class Limits:
    """Relative errors that rounding explains. A gradient's error is relative to its own norm."""

    loss: float = LOSS_TOLERANCE
    gradients: Mapping[str, float] = field(default_factory=dict)
    # Gradients that hold little but rounding noise, as a key bias's does: the norm that an error may have.
    noise: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Distance:
    """Relative errors: of the loss, and of the gradient that is furthest off for its limit."""

    loss: float
    gradient: float
    parameter: str
    loss_limit: float
    gradient_limit: float

    @property
    def is_off(self) -> bool:
        return not (self.loss <= self.loss_limit and self.gradient <= self.gradient_limit)

    def __str__(self) -> str:
        return (
            f"the loss is off by {self.loss:.1e} (limit {self.loss_limit:.1e}), and the worst gradient, "
            f"of {self.parameter}, by {self.gradient:.1e} (limit {self.gradient_limit:.1e})"
        )


def fp32_limits(reference: LossAndGradients, jittered: LossAndGradients) -> Limits:
    """`jittered` comes from the same step, on weights that differ in their last bit."""
    gradients, noise, typical = {}, {}, _typical_element(reference)
    for name, expected in reference.gradients.items():
        norm, rounding = _norm(expected), _NOISE_FACTOR * _norm(jittered.gradients[name] - expected)
        if rounding < _LOOSEST * norm:
            gradients[name] = max(GRADIENT_TOLERANCE, rounding / norm)
        else:
            noise[name] = max(rounding, 1e-6 * typical * math.sqrt(expected.numel()))
    return Limits(LOSS_TOLERANCE, gradients, noise)


def rounding_limits(reference: LossAndGradients, rounded: LossAndGradients, fp32: Limits) -> Limits:
    """One limit serves all gradients, since the error of a single small one may be low by luck."""
    errors, noise = {}, {}
    for name, expected in reference.gradients.items():
        norm, error = _norm(expected), _norm(rounded.gradients[name] - expected)
        if name in fp32.gradients and _NARROW_FACTOR * error < _NARROW_LOOSEST * norm:
            errors[name] = error / norm
        elif name in fp32.gradients:  # as when rounding sends some tokens to other experts
            noise[name] = max(_ROUGHEST * norm, 2 * error)
        else:
            noise[name] = max(_NOISE_FACTOR * error, 2**16 * fp32.noise.get(name, 0.0))
    limit = max(_NARROW_FACTOR * max(errors.values(), default=0.0), GRADIENT_TOLERANCE)
    loss = max(_NARROW_FACTOR * _loss_error(rounded, reference), _NARROW_LOSS_FLOOR)
    return Limits(loss, dict.fromkeys(errors, limit), noise)


def distance(
    outcome: LossAndGradients, reference: LossAndGradients, limits: Limits | None = None
) -> Distance:
    limits, expected = limits or Limits(), reference.gradients
    errors = dict.fromkeys(sorted(expected.keys() ^ outcome.gradients.keys()), math.inf)
    for name in sorted(expected.keys() & outcome.gradients.keys()):
        difference = _norm(outcome.gradients[name] - expected[name])
        if name not in limits.noise or not difference <= limits.noise[name]:
            error = difference / max(_norm(expected[name]), 1e-300)
            errors[name] = math.inf if math.isnan(error) else error

    def limit(name: str) -> float:
        return limits.gradients.get(name, GRADIENT_TOLERANCE)

    worst = max(errors, key=lambda name: errors[name] / limit(name))
    return Distance(_loss_error(outcome, reference), errors[worst], worst, limits.loss, limit(worst))


def _loss_error(outcome: LossAndGradients, reference: LossAndGradients) -> float:
    return abs(outcome.loss - reference.loss) / max(abs(reference.loss), 1e-30)


def _typical_element(outcome: LossAndGradients) -> float:
    gradients = outcome.gradients.values()
    return math.hypot(*map(_norm, gradients)) / math.sqrt(max(sum(x.numel() for x in gradients), 1))


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dtype=torch.float64).item()
