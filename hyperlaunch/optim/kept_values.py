"""What a torch optimizer keeps beside the state of its parameters, in the form that JSON can hold.

That is the fields of its groups, and its extras: attributes, and entries of its state that are no
parameter's. Counts of steps and running estimates are found in all three places.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperlaunch.errors import InputError

_MEMBERS = ("params", "param_names")  # A group's fields that depend on the layout.
_IN_STATE = "state/"
_TENSOR = "tensor of"


def to_plain(value: Any) -> Any:
    """Raises TypeError for what is no number, text, tensor of one element, or container of those."""
    return json.loads(json.dumps(value, default=_describe))


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad:
        dtype = str(value.dtype).removeprefix("torch.")
        return {_TENSOR: dtype, "values": value.tolist(), "on_host": value.is_cpu}
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(type(value).__name__)


def from_plain(plain: Any, present: Any, device: torch.device) -> Any:
    """`present` is the value that this replaces, if any. It shows what JSON does not: where tuples were."""
    if isinstance(plain, dict) and _TENSOR in plain:
        device = (
            present.device
            if isinstance(present, Tensor)
            else torch.device("cpu")
            if plain["on_host"]
            else device
        )
        return torch.tensor(plain["values"], dtype=getattr(torch, plain[_TENSOR]), device=device)
    if isinstance(present, Tensor):  # It was saved as a number.
        return torch.full_like(present, plain)
    if isinstance(plain, dict):
        return {key: from_plain(item, None, device) for key, item in plain.items()}
    if isinstance(plain, list):
        items = [from_plain(item, None, device) for item in plain]
        return tuple(items) if isinstance(present, tuple) else items
    return plain


def checked(optimizer: Optimizer, name: str, value: Any) -> Any:
    try:
        return to_plain(value)
    except TypeError:
        raise InputError(
            f"{type(optimizer).__name__} keeps {name}, which a checkpoint cannot hold. In its groups and its "
            "state, keep only numbers, text, and tensors that have one element or their parameter's shape."
        ) from None


def fields_of(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: checked(optimizer, name, value) for name, value in group.items() if name not in _MEMBERS}


def extras_of(optimizer: Optimizer) -> dict[str, Any]:
    """An attribute that has no plain form, such as a function or a table, is taken to be a constant."""
    extras = {}
    for name, value in vars(optimizer).items():
        if name not in ("defaults", "state", "param_groups"):
            with suppress(TypeError):
                extras[name] = to_plain(value)
    state: dict[Any, Any] = optimizer.state
    named = {name: value for name, value in state.items() if isinstance(name, str)}
    return extras | {_IN_STATE + name: checked(optimizer, name, value) for name, value in named.items()}


def set_extras(optimizer: Optimizer, extras: Mapping[str, Any], device: torch.device) -> None:
    for name, plain in extras.items():
        holder: Any = optimizer.state if name.startswith(_IN_STATE) else vars(optimizer)
        key = name.removeprefix(_IN_STATE)
        if key not in holder or not _is_plainly(holder[key], plain):
            holder[key] = from_plain(plain, holder.get(key), device)


def _is_plainly(value: Any, plain: Any) -> bool:
    """Such a value stays, since its plain form may have lost a type: a mapping's keys become text."""
    with suppress(TypeError):
        return to_plain(value) == plain
    return False


def changed(now: Mapping[str, Any], before: Mapping[str, Any]) -> list[str]:
    return [name for name, value in now.items() if name not in before or before[name] != value]
