"""What `verify` holds a layout to: one plain process, at weights that keep every gradient alive."""

from contextlib import nullcontext

import torch

from hyperlaunch.engine.loss_scale import WAY_OUT
from hyperlaunch.engine.shards import WeightSource
from hyperlaunch.errors import InputError
from hyperlaunch.graph.ir.source import raised_at
from hyperlaunch.verify.float8_noise import RoundingToFloat8
from hyperlaunch.verify.perturb import jittered, perturbed
from hyperlaunch.verify.plain_step import LossAndGradients, PlainStep
from hyperlaunch.verify.tolerance import Distance, Limits, distance, fp32_limits, rounding_limits


class Reference:
    def __init__(self, step: PlainStep, fill: WeightSource) -> None:
        module, seed, labels = step.module, step.seed, step.batch.get("labels")
        if labels is not None and not step.objective.is_custom and not (labels >= 0).any():
            raise InputError("The first batch has no counted token, so it tests nothing. Change run.seed.")
        self._module, self._seed, self._step = module, seed, step
        self._fill, self._outcome = fill, self._run(fill)
        if result := self._outcome.not_finite():
            origin = self._step.first_nan(fill)
            raise InputError(
                f"The model itself is at fault, not the layout: {result} is NaN or infinite in plain "
                f"PyTorch too. {f'The first NaN comes from {origin}. ' if origin else ''}Fix the model."
            )
        moved = perturbed(module, fill, seed)
        outcome = self._run(moved)
        self.is_perturbed = outcome.not_finite() is None
        if self.is_perturbed:
            self._fill, self._outcome = moved, outcome
        self._limits: dict[str, Limits] = {}

    def untested(self, precision: str) -> list[str]:
        """The trainable parameters whose gradients are too faint to be compared."""
        tested = self.limits(precision).gradients
        return [name for name, x in self._module.named_parameters() if x.requires_grad and name not in tested]

    def distance(self, outcome: LossAndGradients, precision: str) -> Distance:
        return distance(outcome, self._outcome, self.limits(precision))

    def limits(self, precision: str) -> Limits:
        if precision in self._limits:
            return self._limits[precision]
        if precision == "fp32":
            limits = fp32_limits(self._outcome, self._run(jittered(self._module, self._fill, self._seed)))
        else:
            with RoundingToFloat8() if precision == "fp8" else nullcontext():
                rounded = self._run(self._fill, torch.float16 if precision == "fp16" else torch.bfloat16)
            if precision == "fp16" and (result := rounded.not_finite()):
                raise InputError(f"In fp16, {result} is NaN or infinite in plain PyTorch too. {WAY_OUT}")
            limits = rounding_limits(self._outcome, rounded, self.limits("fp32"))
        if not limits.gradients:
            raise InputError(
                f"Nothing can be verified in {precision}: in plain PyTorch, each of the model's gradients is "
                "zero, or mere rounding noise. Check the model and what is frozen."
            )
        self._limits[precision] = limits
        return limits

    def _run(self, fill: WeightSource, dtype: torch.dtype = torch.float32) -> LossAndGradients:
        try:
            return self._step(fill, dtype)
        except InputError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"{raised_at(error)}: the model fails in plain PyTorch: {type(error).__name__}: {reason}. "
                "To be verified, it must run on the CPU, on one document of any length."
            ) from error
