"""One step of a model in plain eager PyTorch. It runs on the CPU, so it shares no fault with a GPU."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.compat import TorchDispatchMode
from hyperlaunch.graph.source import running_line
from hyperlaunch.graph.step import tensors
from hyperlaunch.runtime.state import Fill


@dataclass(frozen=True)
class Outcome:
    loss: float
    gradients: Mapping[str, Tensor]

    def not_finite(self) -> str | None:
        """The first result that is NaN or infinite."""
        if not math.isfinite(self.loss):
            return "the loss"
        names = (name for name, gradient in self.gradients.items() if not gradient.isfinite().all())
        return next((f"the gradient of {name}" for name in names), None)


def plain_step(module: nn.Module, fill: Fill, batch: list[Tensor], dtype: torch.dtype) -> Outcome:
    """Run each document of the batch alone, through the model's own code and torch's own loss."""
    state = _state(module, fill, dtype)
    count, total = max(int((batch[1] >= 0).sum()), 1), 0.0
    sums: dict[str, Tensor] = {}
    for tokens, labels in _documents(batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            output = torch.func.functional_call(module, state, (tokens[None],))
        loss = F.cross_entropy(getattr(output, "logits", output)[0].float(), labels, reduction="sum") / count
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
        for name, tensor in state.items():
            if tensor.grad is not None:
                sums[name] = tensor.grad.float() if name not in sums else sums[name].add_(tensor.grad)
                tensor.grad = None
    return Outcome(total, sums)


def first_nan(module: nn.Module, fill: Fill, batch: list[Tensor]) -> str | None:
    """The line and op of the model's forward that first give a NaN."""
    state = _state(module, fill, torch.float32)
    with torch.no_grad(), _NanFinder() as finder:
        for tokens, _ in _documents(batch):
            if finder.found is None:
                torch.func.functional_call(module, state, (tokens[None],))
    return finder.found


class _NanFinder(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__.partition(".")[0]
        has_values = "empty" not in name and not func.is_view
        if self.found is None and has_values and any(x.isnan().any() for x in tensors(result)):
            self.found = f"{name} at {running_line()}"
        return result


def _state(module: nn.Module, fill: Fill, dtype: torch.dtype) -> dict[str, Tensor]:
    state = {}
    for name, like in (*module.named_parameters(), *module.named_buffers()):
        is_weight = isinstance(like, nn.Parameter) and like.is_floating_point()
        state[name] = torch.empty(like.shape, dtype=dtype if is_weight else like.dtype, device="cpu")
        fill(name, (0,) * like.dim(), state[name])
        state[name].requires_grad_(like.requires_grad)
    return state


def _documents(batch: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    tokens, labels = batch[:2]
    positions = batch[2] if batch[2:] else torch.arange(tokens.shape[1]).expand(tokens.shape)
    starts = (positions.flatten() == 0).nonzero().flatten()[1:].tolist()
    return zip(tokens.flatten().tensor_split(starts), labels.flatten().tensor_split(starts), strict=True)
