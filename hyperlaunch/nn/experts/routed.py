"""The routed experts of a sparse mixture (Shazeer et al., 2017, arXiv:1701.06538).

This is the plain statement of them. Capture records one op in its place.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperlaunch.errors import InputError

NO_EXPERT = -1


class Activation(NamedTuple):
    """What turns an expert's gate and up features into its hidden ones. The default is SwiGLU."""

    is_gelu: bool = False  # in its tanh form, in place of gate * sigmoid(alpha * gate)
    alpha: float = 1.0
    limit: float = math.inf  # the gate is clamped from above, and up from both sides
    shift: float = 0.0  # added to up
    is_interleaved: bool = False  # gate and up alternate, and are not the two halves
    has_gate: bool = True  # else there are only up features, and their ReLU is squared

    @property
    def num_parts(self) -> int:
        """How many features make one hidden feature."""
        return 2 if self.has_gate else 1

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the gate and of up."""
        if self.is_interleaved:
            return features[..., ::2], features[..., 1::2]
        width = features.shape[-1] // 2
        return features[..., :width], features[..., width:]

    def bounded(self, features: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = self.split(features)
        if self.limit < math.inf:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate, up + self.shift if self.shift else up

    def of_gate(self, gate: Tensor) -> Tensor:
        if self.is_gelu:
            return F.gelu(gate, approximate="tanh")
        return F.silu(gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)

    def __call__(self, features: Tensor) -> Tensor:
        if not self.has_gate:
            return features.relu().square()
        gate, up = self.bounded(features)
        return self.of_gate(gate) * up


ACTIVATIONS = {
    "silu": Activation(),
    "gelu_tanh": Activation(is_gelu=True),
    "relu2": Activation(has_gate=False),
}


class Experts(NamedTuple):
    """One layer's experts. A projection is its weight, or its weight and LoRA's factors A and B."""

    gate_up: list[Tensor]  # [experts, 2 x hidden, width], or without a gate [experts, hidden, width]
    down: list[Tensor]  # [experts, width, hidden]
    gate_up_bias: Tensor | None = None  # [experts, 2 x hidden]
    activation: Activation = Activation()
    lora_scale: float = 1.0


@dataclass(frozen=True)
class Routing:
    """What balancing reads of a layer. Tokens are in the order of the batch's rows."""

    indices: Tensor  # [tokens, choices]
    num_experts: int
    shape: tuple[int, ...]  # of the tokens, as the model has them
    logits: Tensor | None = None  # [tokens, experts]
    bias: Tensor | None = None  # the buffer that shifts the choice. With it, the scores are sigmoids.

    def is_by_row(self, num_rows: int) -> bool:
        """False if the shape shows that the tokens are not those of one row of the batch after the other."""
        is_turned = num_rows > 1 and self.shape[:1] != (num_rows,) and num_rows in self.shape[1:]
        return not is_turned and len(self.indices) % num_rows == 0


def routed_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
    logits: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """For each token of `x`, the sum of its chosen experts' outputs, each times its weight.

    `x` is [..., width], and `indices` and `weights` are [..., choices]. Expert e is the gated MLP with the
    matrices `gate_up[e]`, which is [2 x hidden, width] with the gate's rows first, and `down[e]`. With
    "relu2" there is no gate, and `gate_up[e]` is [hidden, width]. An index of -1 chooses none. The keys of
    `moe` need the router's `logits`, or the buffer `bias` that it adds to sigmoid scores, and the batch as
    the first dim.
    """
    if activation not in ACTIVATIONS:
        raise InputError(f"routed_experts has no activation {activation}. Use {', '.join(ACTIVATIONS)}.")
    return mix(x, indices, weights, Experts([gate_up], [down], None, ACTIVATIONS[activation]), logits, bias)


def mix(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, logits: Tensor | None, bias: Tensor | None
) -> Tensor:
    _check_shapes(x, indices, weights, experts, logits, bias)
    tokens, num_experts = x.reshape(-1, x.shape[-1]), len(experts.down[0])
    indices, weights = (each.reshape(len(tokens), -1) for each in (indices, weights))
    if (observer := _observer.get()) is not None:
        observer(Routing(indices, num_experts, tuple(x.shape[:-1]), logits, bias))
    return _mixer.get()(tokens, indices, weights, experts).reshape(x.shape)


def mix_plainly(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """One expert after the other. Each reads its tokens' places on the host."""

    def project(rows: Tensor, projection: list[Tensor], expert: int) -> Tensor:
        weight, *factors = (each[expert] for each in projection)
        result = F.linear(rows, weight)
        if factors:
            result = result + experts.lora_scale * F.linear(F.linear(rows, factors[0]), factors[1])
        return result

    total, count = torch.zeros_like(x), len(experts.down[0])
    if ((indices < NO_EXPERT) | (indices >= count)).any():
        raise InputError(f"routed_experts got an index of no expert. Give 0 to {count - 1}, or -1 for none.")
    for expert in range(count):
        tokens, choices = (indices == expert).nonzero(as_tuple=True)
        features = project(x[tokens], experts.gate_up, expert)
        if experts.gate_up_bias is not None:
            features = features + experts.gate_up_bias[expert]
        outputs = project(experts.activation(features), experts.down, expert)
        total = total.index_add(0, tokens, (outputs * weights[tokens, choices, None]).to(x.dtype))
    return total


def _check_shapes(
    x: Tensor, indices: Tensor, weights: Tensor, experts: Experts, logits: Tensor | None, bias: Tensor | None
) -> None:
    gate_up, down, num_parts = experts.gate_up[0], experts.down[0], experts.activation.num_parts
    if (
        down.dim() != 3
        or gate_up.shape != (len(down), num_parts * down.shape[2], x.shape[-1])
        or (down.shape[1] != x.shape[-1])
    ):
        num_rows = "2 x hidden" if experts.activation.has_gate else "hidden"
        raise InputError(
            f"routed_experts got gate_up of shape {list(gate_up.shape)} and down of {list(down.shape)}. Give "
            f"[experts, {num_rows}, {x.shape[-1]}] and [experts, {x.shape[-1]}, hidden]."
        )
    if indices.shape != weights.shape or indices.shape[:-1] != x.shape[:-1] or indices.dtype != torch.int64:
        raise InputError(
            f"routed_experts got x of shape {list(x.shape)}, indices of {indices.dtype}{list(indices.shape)} "
            f"and weights of {list(weights.shape)}. Give int64 indices and as many weights for each token."
        )
    wanted = {"logits": (*x.shape[:-1], len(down)), "bias": (len(down),)}
    for name, given in (("logits", logits), ("bias", bias)):
        if given is not None and (given.numel(), given.shape[-1:]) != (math.prod(wanted[name]), (len(down),)):
            raise InputError(
                f"routed_experts got {name} of shape {list(given.shape)}. Give {list(wanted[name])}."
            )


Mixer = Callable[[Tensor, Tensor, Tensor, Experts], Tensor]
Observer = Callable[[Routing], None]
_mixer: ContextVar[Mixer] = ContextVar("mixer", default=mix_plainly)
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def mixed_by(mixer: Mixer) -> Iterator[None]:
    token = _mixer.set(mixer)
    try:
        yield
    finally:
        _mixer.reset(token)


@contextmanager
def observed_by(observer: Observer | None) -> Iterator[Observer | None]:
    """`observer` is told of each layer's routing, in place of the one that this gives."""
    before, token = _observer.get(), _observer.set(observer)
    try:
        yield before
    finally:
        _observer.reset(token)
