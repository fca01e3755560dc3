"""Dynamic loss scaling for fp16 (Micikevicius et al., 2018, arXiv:1710.03740).

Backward runs on a multiple of the loss, so that small gradients do not vanish. A step whose gradients
overflow is skipped, and halves the scale. The figures are those of torch's GradScaler. The scale lives on
the device, and follows totals that all ranks share, so they skip the same steps and the host never waits.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**16, 1.0, 2.0**32
_STEPS_TO_DOUBLE = 2000

WAY_OUT = (
    "fp16 ends at 65,504. If the model's values pass that, use precision=fp32, or bf16 on a GPU that has it."
)


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.value = torch.full(
            (), FIRST_SCALE, dtype=torch.float32, device=device
        )  # A CUDA graph reads it here.
        self._num_good_steps = torch.zeros((), dtype=torch.int64, device=device)  # since it last changed

    def update(self, loss: Tensor, grad_norm: Tensor) -> None:
        """A loss that is not finite says nothing about the scale."""
        is_good = (loss + grad_norm).isfinite()
        self._num_good_steps.add_(1).mul_(is_good)
        factor = torch.where(self._num_good_steps >= _STEPS_TO_DOUBLE, 2.0, 1.0)
        self.value.mul_(factor.where(is_good | ~loss.isfinite(), 0.5)).clamp_(_LEAST_SCALE, _MOST_SCALE)
        self._num_good_steps.remainder_(_STEPS_TO_DOUBLE)

    def to_plain(self) -> dict[str, float]:
        """This waits for the device."""
        return {"value": self.value.item(), "num_good_steps": self._num_good_steps.item()}

    def restore(self, plain: Mapping[str, float] | None) -> None:
        """A checkpoint of another precision has none, and the scale starts anew."""
        self.value.fill_(plain["value"] if plain else FIRST_SCALE)
        self._num_good_steps.fill_(plain["num_good_steps"] if plain else 0)


def is_scaled_too_far(loss: float, grad_norm: float, scale: float) -> bool:
    """Whether a step overflowed in a way that a lower scale may cure."""
    return math.isfinite(loss) and not math.isfinite(grad_norm) and scale > _LEAST_SCALE
