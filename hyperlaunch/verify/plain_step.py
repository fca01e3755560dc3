"""One step of a model in plain eager PyTorch. It runs on the CPU, so it shares no fault with a GPU."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.compat import TorchDispatchMode
from hyperlaunch.config.schema.pass_config import MoeConfig
from hyperlaunch.engine.loss_scale import FIRST_SCALE
from hyperlaunch.engine.shards import WeightSource
from hyperlaunch.graph.capture.attention import written_out
from hyperlaunch.graph.capture.python_state import restored, state_of
from hyperlaunch.graph.ir.fp16_range import WithinFp16
from hyperlaunch.graph.ir.source import running_line
from hyperlaunch.graph.ir.step import tensors
from hyperlaunch.graph.lowering.random_bits import RandomBits
from hyperlaunch.graph.lowering.random_ops import Draw, draw, has_formula, key_name
from hyperlaunch.nn.experts.routed import Routing, observed_by
from hyperlaunch.nn.flex import intercept_flex_attention
from hyperlaunch.nn.logits import call_for_logits
from hyperlaunch.nn.quantized import rounded
from hyperlaunch.objectives.balance import balance_terms, loads, with_models_weight
from hyperlaunch.objectives.documents import (
    has_pairs,
    joined_routings,
    parts_of,
    rows_of,
    with_each_answer_alone,
)
from hyperlaunch.objectives.terms import IS_SAMPLE, Batch, CrossEntropy, Objective, Term, count_of
from hyperlaunch.user_code.generators import seed_of

STEP_INDEX = 1  # whose random numbers are drawn
State = dict[str, Tensor]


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
    """Runs each row of the batch alone, and each document in it, through the plain model and objective.

    A model that has `draws` needs a batch in which each row is one document.
    """

    module: nn.Module
    objective: Objective
    batch: Batch
    draws: Sequence[Draw]
    seed: int
    moe: MoeConfig = field(default_factory=MoeConfig)

    @cached_property
    def _moe(self) -> MoeConfig:
        return with_models_weight(self.moe, self.module, self.objective)

    def __call__(self, fill: WeightSource, dtype: torch.dtype) -> LossAndGradients:
        """In fp16, at the highest loss scale at which no gradient overflows."""
        scale = FIRST_SCALE if dtype == torch.float16 else 1.0
        while True:
            kept = state_of(self.objective.beside(self.module))  # An eager model may count its calls.
            with restored(kept), WithinFp16() if dtype == torch.float16 else nullcontext():
                outcome = self._at_scale(fill, dtype, scale)
            if scale == 1 or not outcome.not_finite() or not math.isfinite(outcome.loss):
                return outcome
            scale /= 2

    def _at_scale(self, fill: WeightSource, dtype: torch.dtype, scale: float) -> LossAndGradients:
        state, total = self._state(fill, dtype), 0.0
        sums: dict[str, Tensor] = {}
        # Balancing is a function of a whole row, so a row's documents then go through backward together.
        for row, part in enumerate((rows_of if self._moe.has_terms else parts_of)(self.batch)):
            total += self._attempting(partial(self._backward, state, dtype, scale, row, part))
            for name, tensor in state.items():
                if tensor.grad is not None:
                    sums[name] = tensor.grad.float() if name not in sums else sums[name].add_(tensor.grad)
                    tensor.grad = None
        return LossAndGradients(total, {name: x.div_(scale) for name, x in sums.items()})

    @torch.no_grad()
    def draws_numbers(self, fill: WeightSource) -> bool:
        """Whether the model's forward takes any from torch's generator or from Python's."""
        state, part = self._state(fill, torch.float32), next(parts_of(self.batch))
        with self._plainly(0):
            before = torch.get_rng_state(), random.getstate()
            self._attempting(partial(self._terms, state, part))
            return not torch.equal(before[0], torch.get_rng_state()) or before[1] != random.getstate()

    def first_nan(self, fill: WeightSource) -> str | None:
        """The line and op of the model's forward that first give a NaN."""
        state, finder = self._state(fill, torch.float32), _NanFinder()
        for row, part in enumerate(parts_of(self.batch)):
            if finder.found is None:
                with torch.no_grad(), self._plainly(row), finder:
                    self._attempting(partial(self._terms, state, part))
        return finder.found

    @torch.no_grad()
    def per_row(self, fill: WeightSource, name: str) -> Tensor:
        """The objective's `PerRow` of that name."""
        terms = partial(self._terms, self._state(fill, torch.float32))

        def of_row(row: Batch) -> Tensor:
            return torch.cat([self._attempting(partial(terms, x))[name].values for x in parts_of(row)]).sum(0)

        with self._plainly(0):
            return torch.stack([of_row(row) for row in rows_of(self.batch)])

    def _backward(
        self, state: State, dtype: torch.dtype, scale: float, row: int, part: Batch, with_targets: bool
    ) -> float:
        routings: list[Routing] = []
        with self._plainly(row):
            with (
                nullcontext() if dtype == torch.float32 else torch.autocast("cpu", dtype),
                observed_by(routings.append),
            ):
                found = [(each, self._terms(state, each, with_targets)) for each in parts_of(part)]
            shares = [self._share(term, each) for each, terms in found for term in terms.values()]
            loss = torch.stack([share.double() for share in (*shares, *self._balance(routings, part))]).sum()
            if loss.requires_grad:
                (scale * loss).backward()
        return loss.item()

    def _balance(self, routings: list[Routing], row: Batch) -> list[Tensor]:
        if not self._moe.has_terms or not routings:
            return []
        labels, layers, shares = row.get("labels"), joined_routings(routings, row), []
        count = "labels" if labels is not None and not labels.is_floating_point() else IS_SAMPLE
        for routing in layers:
            terms = balance_terms(self._moe, routing, loads(routing, row), row, count)
            shares += [self._share(term, row) / len(layers) for term in terms.values()]
        return shares

    def _share(self, term: Any, part: Batch) -> Tensor:
        """What the term of one part adds to the loss."""
        if isinstance(term, CrossEntropy):
            total = F.cross_entropy(term.logits[0].float(), term.labels[0], reduction="sum")
            return total / count_of("labels", self.batch)
        if not isinstance(term, Term) or not term.weight:
            return torch.zeros(())
        if term.count is not None:
            return term.weight * term.values.double().sum() / count_of(term.count, self.batch).clamp(min=1)
        of_row = part["tokens"].shape[1] / self.batch["tokens"].shape[1] if "tokens" in part else 1
        return term.weight * of_row * term.values.double().mean() / count_of(IS_SAMPLE, self.batch)

    def _attempting(self, attempt: Callable[[bool], Any]) -> Any:
        return attempt(False) if self.objective.is_custom else call_for_logits(self.module, attempt)

    def _terms(self, state: State, part: Batch, with_targets: bool) -> Any:
        objective = self.objective
        if has_pairs(part):
            objective = replace(objective, function=partial(with_each_answer_alone, objective.function))
        targets = {"targets": part["labels"].clamp(min=0)} if with_targets else {}
        return objective.beside(self.module).call(state, {**part, **targets}, may_assign=True)

    def _state(self, fill: WeightSource, dtype: torch.dtype) -> State:
        state = {}
        for name, like in self.objective.beside(self.module).named_state().items():
            is_weight = isinstance(like, nn.Parameter) and like.is_floating_point()
            x = torch.empty(like.shape, dtype=torch.float32 if is_weight else like.dtype, device="cpu")
            fill(name, (0,) * like.dim(), x)
            if kind := getattr(like, "quantize", None):
                x = rounded(x, kind, dtype)
            state[name] = x.to(dtype if is_weight else like.dtype).requires_grad_(like.requires_grad)
        return state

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
        self._draws, self._seed, self._row = draws, seed, torch.tensor([row])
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
        return result.copy_(draw(func, args, kwargs, result, RandomBits(key, self._row, batch_dim)))


class _NanFinder(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__.partition(".")[0]
        has_values = "empty" not in name and not func.is_view
        if self.found is None and has_values and any(x.isnan().any() for x in tensors(result)):
            self.found = f"{name} at {running_line()}"
        return result
