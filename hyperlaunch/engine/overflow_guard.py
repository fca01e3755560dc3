"""Keep a step that overflowed fp16 from the weights, in a loop that knows nothing of loss scaling.

Such a step leaves gradients of zero, and any torch optimizer that holds the shards skips it.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from hyperlaunch.engine.loss_scale import WAY_OUT, is_scaled_too_far
from hyperlaunch.engine.optimizer_guard import parameters_of
from hyperlaunch.errors import HyperlaunchError

_is_skipped = WeakIdKeyDictionary()  # for each guarded tensor, 1 if its last step overflowed, and else 0


class OverflowGuard:
    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._device, self._is_skipped = device, torch.zeros((), dtype=torch.float32, device=device)
        self._unread: tuple[int, Tensor, Any] | None = None
        for parameter in parameters:
            _is_skipped[parameter] = self._is_skipped
        _watch_optimizers()

    def after_step(self, number: int, figures: Tensor, gradients: Iterable[Tensor]) -> None:
        """`figures` are the loss, the gradients' norm and the scale. They are read during the next step."""
        is_skipped = ~figures.isfinite().all()
        self._is_skipped.copy_(is_skipped)
        for gradient in gradients:
            gradient.masked_fill_(is_skipped, 0)
        on_host = figures.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(self._device).record_event() if figures.is_cuda else None
        earlier, self._unread = self._unread, (number, on_host, arrived)
        if earlier is not None:
            _refuse_if_out_of_range(*earlier)


def _refuse_if_out_of_range(number: int, figures: Tensor, arrived: Any) -> None:
    if arrived is not None:
        arrived.synchronize()
    loss, grad_norm, scale = figures.tolist()
    if not math.isfinite(loss + grad_norm) and not is_scaled_too_far(loss, grad_norm, scale):
        raise HyperlaunchError(
            f"Step {number} has loss {loss:.4g} and gradient norm {grad_norm:.4g}, and was skipped. {WAY_OUT}"
        )


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    guarded = [x for x in parameters_of(optimizer) if x in _is_skipped]
    if not guarded:
        return
    is_skipped = _is_skipped[guarded[0]]
    # Fused SGD reads this too, but a skipped first step would leave it a momentum of unwritten memory.
    if isinstance(optimizer, Adam) and all(group["fused"] for group in optimizer.param_groups):
        optimizer.found_inf = is_skipped  # type: ignore[attr-defined]
    elif is_skipped.item():
        for parameter in guarded:
            parameter.grad = None
