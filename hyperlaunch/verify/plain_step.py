"""One step of a model in plain eager PyTorch. It runs on the CPU, so it shares no fault with a GPU."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.compat import TorchDispatchMode
from hyperlaunch.flex import intercept_flex_attention
from hyperlaunch.graph.capture.attention import written_out
from hyperlaunch.graph.ir.source import running_line
from hyperlaunch.graph.ir.step import tensors
from hyperlaunch.graph.lowering.random_bits import RandomBits
from hyperlaunch.graph.lowering.random_ops import Draw, draw, has_formula, key_name
from hyperlaunch.logits import call_for_logits, logits_in
from hyperlaunch.runtime.feeds import seed_of
from hyperlaunch.runtime.state import Fill

STEP_INDEX = 1  # whose random numbers are drawn


@dataclass(frozen=True)
class LossAndGradients:
    loss: float
    gradients: Mapping[str, Tensor]

    def not_finite(self) -> str | None:
        """The first result that is NaN or infinite."""
        if not math.isfinite(self.loss):
            return "the loss"
        names = (name for name, gradient in self.gradients.items() if not gradient.isfinite().all())
        return next((f"the gradient of {name}" for name in names), None)


@dataclass(frozen=True)
class PlainStep:
    """Runs each document of the batch alone, through the model's own code and torch's own loss.

    A model that has `draws` needs a batch in which each row is one document.
    """

    module: nn.Module
    batch: list[Tensor]
    draws: Sequence[Draw]
    seed: int

    def __call__(self, fill: Fill, dtype: torch.dtype) -> LossAndGradients:
        state = _state(self.module, fill, dtype)
        count, total = int((self.batch[1] >= 0).sum()), 0.0
        sums: dict[str, Tensor] = {}

        def backward(row: int, tokens: Tensor, labels: Tensor, with_targets: bool) -> float:
            with self._plainly(row):
                with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
                    logits = self._logits(state, tokens, labels, with_targets)
                loss = F.cross_entropy(logits.float(), labels, reduction="sum") / count
                if loss.requires_grad:
                    loss.backward()
            return loss.item()

        for row, document in enumerate(_documents(self.batch)):
            total += call_for_logits(self.module, partial(backward, row, *document))
            for name, tensor in state.items():
                if tensor.grad is not None:
                    sums[name] = tensor.grad.float() if name not in sums else sums[name].add_(tensor.grad)
                    tensor.grad = None
        return LossAndGradients(total, sums)

    def first_nan(self, fill: Fill) -> str | None:
        """The line and op of the model's forward that first give a NaN."""
        state, finder = _state(self.module, fill, torch.float32), _NanFinder()
        for row, document in enumerate(_documents(self.batch)):
            if finder.found is None:
                with torch.no_grad(), self._plainly(row), finder:
                    call_for_logits(self.module, partial(self._logits, state, *document))
        return finder.found

    def _logits(self, state: dict[str, Tensor], tokens: Tensor, labels: Tensor, with_targets: bool) -> Tensor:
        keywords = {"targets": labels[None].clamp(min=0)} if with_targets else {}
        output = torch.func.functional_call(self.module, state, (tokens[None],), keywords)
        return logits_in(self.module, output, (1, len(tokens)))[0]

    @contextmanager
    def _plainly(self, row: int) -> Iterator[None]:
        """With the step's random numbers, and with FlexAttention written out, as it has no backward here."""
        with torch.random.fork_rng(devices=[]), intercept_flex_attention(written_out.flex_attention):
            torch.default_generator.manual_seed(row)
            with _SameDraws(self.draws, self.seed, row) if self.draws else nullcontext():
                yield


class _SameDraws(TorchDispatchMode):
    """Gives one row the numbers that a step draws for it. torch's own dropout then applies them."""

    def __init__(self, draws: Sequence[Draw], seed: int, row: int) -> None:
        super().__init__()
        self._draws, self._seed, self._row = draws, seed, torch.tensor(row)
        self._numbers: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not has_formula(func, args, kwargs):
            return result
        # torch.utils.checkpoint rewinds the generator, so a draw that it repeats gets its number again.
        number = self._numbers.setdefault(int(torch.randint(2**62, ())), len(self._numbers))
        key = torch.tensor(seed_of(self._seed, STEP_INDEX, key_name(number)))
        batch_dim = self._draws[number].batch_dim if number < len(self._draws) else 0
        return result.copy_(draw(func, args, kwargs, result, RandomBits(key, self._row, 1, batch_dim)))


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
