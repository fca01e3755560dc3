"""Refuse what the user's own loop does to the model or the shards, and a captured step would never see."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType

from torch import nn

from hyperlaunch.compat import tensor_hooks
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.errors import InputError


def check_for(model: nn.Module, shards: Mapping[str, LocalShard]) -> Callable[[], None]:
    """What to call ahead of each step."""
    read = _names_in_methods(model) - {"training"}
    settings = [
        (f"{path or type(model).__name__}.{name}", vars(module), name, value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name in read and isinstance(value, int | float | str)
    ]

    def check() -> None:
        for place, attributes, name, value in settings:
            if (now := attributes.get(name)) is not value and now != value:
                raise InputError(
                    f"{place} is {now!r}, and was {value!r} when parallelize captured the model. The step "
                    "would go on with the old value. Give a value that changes with the batch, to an "
                    "objective of your own."
                )
        for name, shard in shards.items():
            if tensor_hooks(shard.tensor):
                raise InputError(
                    f"The shard of {name} has a gradient hook, which would never run, since the step sets "
                    ".grad without autograd. Remove it, and change or apply the gradients after the step."
                )

    return check


def _names_in_methods(model: nn.Module) -> set[str]:
    """The attributes that a forward may read."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__} - {nn.Module}
    methods = (x for kind in kinds for name, x in vars(kind).items() if name != "__init__")
    functions = (inspect.unwrap(x) for x in methods if isinstance(x, FunctionType))
    return {name for x in functions if isinstance(x, FunctionType) for name in x.__code__.co_names}
