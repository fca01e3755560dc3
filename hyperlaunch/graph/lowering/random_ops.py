"""torch's random ops, as formulas of random bits that do not depend on the layout.

randn_like(x)          sqrt(2) * erfinv(2 * uniform - 1)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperlaunch.compat import OpOverload, tree_map_only
from hyperlaunch.graph.ir.step import Input, InputKind, named_arguments
from hyperlaunch.graph.lowering.random_bits import RandomBits

_Call = dict[str, Any]


@dataclass(frozen=True)
class Draw:
    """One call of a random op in a model's forward."""

    source: str
    op: str
    shape: tuple[int, ...]
    batch_dim: int | None = 0  # None where the whole batch shares it


def key_name(number: int) -> str:
    """The feed that holds the key of a forward's draw with this number."""
    return f"dropout_{number}"


def is_key(source: Input) -> bool:
    return source.kind is InputKind.FEED and source.name.startswith("dropout_")


def has_formula(op: Any, args: Any, kwargs: Any) -> bool:
    """An op that is given a generator keeps it. So does `random_` without a range, which no model needs."""
    if not isinstance(op, OpOverload) or op.namespace != "aten" or _family(op) not in _FORMULAS:
        return False
    call = named_arguments(op, args, kwargs)
    has_range = _family(op) != "random" or call.get("to") is not None
    return has_range and call.get("generator") is None and "out" not in call


def draw(op: Any, args: Any, kwargs: Any, like: Tensor, bits: RandomBits) -> Tensor:
    """The result of the call, which has the shape and type of `like`."""
    family = _family(op)
    call = named_arguments(op, args, kwargs)
    if op.__name__.partition(".")[0].endswith(("_", "_like")):
        del call["self"]  # it lends only its shape
    call = tree_map_only(Tensor, lambda x: x.to(bits.key.device), call)
    if like.is_complex():
        parts = _FORMULAS[family](bits, call, torch.empty(*like.shape, 2))
        return torch.view_as_complex(parts * (0.5**0.5 if family in ("randn", "normal") else 1)).to(
            like.dtype
        )
    return _FORMULAS[family](bits, call, like).to(like.dtype)


def _family(op: Any) -> str:
    return op.__name__.partition(".")[0].removesuffix("_").removesuffix("_like")


def _uniform(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    low, high = call.get("from", 0.0), call.get("to", 1.0)
    below_one = 1 - torch.finfo(like.dtype).eps / 2  # bf16 would round the largest numbers to 1
    return bits.uniform(like.shape).clamp(max=below_one) * (high - low) + low


def _normal(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    standard = torch.erfinv(2 * bits.uniform(like.shape) - 1) * math.sqrt(2)
    return (standard * call.get("std", 1.0) + call.get("mean", 0.0)).detach()


def _bernoulli(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    probability = call["p"] if "p" in call else call["self"]
    if isinstance(probability, Tensor):
        return 1 - bits.uniform(like.shape) < probability
    return bits(like.shape) >= int((1 - probability) * 2**32)  # the elements that `dropout` keeps


def _integers(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    low = call.get("low", call.get("from", 0))
    high = call["high"] if "high" in call else call["to"]
    return low + (bits(like.shape).double() * 2.0**-32 * (high - low)).long()


def _exponential(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    return -bits.uniform(like.shape).log() / call["lambd"]


def _cauchy(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    return call["median"] + call["sigma"] * (math.pi * (bits.uniform(like.shape) - 0.5)).tan()


def _geometric(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    return (bits.uniform(like.shape).log() / math.log1p(-call["p"])).ceil()


def _multinomial(bits: RandomBits, call: _Call, like: Tensor) -> Tensor:
    weights = call["self"].detach().float()
    if not call["replacement"]:  # the first to finish, of runners whose speeds are the weights
        return (weights / -bits.uniform(weights.shape).log()).topk(call["num_samples"], -1).indices
    bounds = weights.cumsum(-1)
    points = bits.uniform(like.shape) * bounds[..., -1:]
    return (bounds[..., None, :-1] <= points[..., None]).sum(-1)


_FORMULAS: dict[str, Callable[[RandomBits, _Call, Tensor], Tensor]] = {
    "rand": _uniform,
    "uniform": _uniform,
    "randn": _normal,
    "normal": _normal,
    "log_normal": lambda *args: _normal(*args).exp(),
    "bernoulli": _bernoulli,
    "randint": _integers,
    "random": _integers,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
    "multinomial": _multinomial,
    "randperm": lambda bits, _, like: bits(like.shape).argsort(stable=True),
}
