"""How a model gives its logits: alone, by name, or in a tuple, and perhaps only if it gets `targets`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from hyperlaunch.errors import InputError

T = TypeVar("T")


class NoLogits(InputError):
    pass


def call_for_logits(model: nn.Module, attempt: Callable[[bool], T]) -> T:
    """`attempt` runs the model, with `targets` if it is told to, and calls `logits_in`.

    Without targets, nanoGPT and its kin give only the last position's logits. With them, others give a loss.
    """
    targets = inspect.signature(model.forward).parameters.get("targets")
    if targets is not None and targets.default is targets.empty:
        return attempt(True)
    try:
        return attempt(False)
    except NoLogits:
        if targets is None:
            raise
    return attempt(True)


def logits_in(model: nn.Module, output: Any, shape: Sequence[int]) -> Tensor:
    """`shape` is that of the tokens. Of a tuple, the first item that has the shape of logits counts."""
    logits = (
        output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    for x in logits if isinstance(logits, tuple | list) else [logits]:
        if isinstance(x, Tensor) and x.dim() == 3 and x.shape[:2] == tuple(shape):
            return x
    found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    raise NoLogits(
        f"{type(model).__name__}.forward returns {found}. Return logits of shape [{shape[0]}, {shape[1]}, "
        "vocabulary]: alone, in a tuple, or under the name logits in a dict or an object."
    )
