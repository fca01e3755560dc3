"""Wrap the calls of a model's modules: to recompute them, and to expand their quantized weights."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hyperlaunch.compat import EXPENSIVE_OPS
from hyperlaunch.engine.eager.attributes import copies_of_attributes, holders_of, with_attributes
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.nn.quantized import table_of
from hyperlaunch.user_code.generators import bookmark, generators_of

Call = Callable[[], Any]


def around_call(module: nn.Module, wrapper: Callable[[Call], Any]) -> None:
    """From now on, `module(...)` is `wrapper(call)`, where `call()` runs the module with its hooks."""
    base = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(base.__call__, self, *args, **kwargs))

    module.__class__ = type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


class Recomputed:
    """Activation checkpointing. The second run finds the module as the first did, and leaves no trace."""

    def __init__(self, module: nn.Module, is_selective: bool = False) -> None:
        self._holders, self._generators = holders_of(module), generators_of(module)
        self._options: dict[str, Any] = {"use_reentrant": False}
        if is_selective:
            self._options["context_fn"] = partial(create_selective_checkpoint_contexts, EXPENSIVE_OPS)

    def __call__(self, call: Call) -> Any:
        if not torch.is_grad_enabled():
            return call()
        attributes, rewind = copies_of_attributes(self._holders), bookmark(self._generators)
        num_runs = 0

        def run(_: Tensor) -> Any:
            nonlocal num_runs
            num_runs += 1
            if num_runs == 1:
                return call()
            with with_attributes(attributes), ExitStack() as stack:
                stack.callback(bookmark(self._generators))
                rewind()
                return call()

        # An argument tells torch the device whose generator it must rewind.
        on_device = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")
        return checkpoint(run, on_device, **self._options)


def with_expanded_weights(module: nn.Module, shards: Mapping[str, LocalShard], dtype: torch.dtype) -> None:
    """`shards` are quantized, by the module's names for them. Backward expands them again."""
    tables = {name: table_of(x.packing.kind, x.tensor) for name, x in shards.items() if x.packing}

    def expanded(name: str) -> Tensor:
        packing = shards[name].packing
        assert packing is not None
        return packing.expand_in_parts(shards[name].tensor, tables[name], dtype)

    def run(call: Call) -> Any:
        with patch.dict(vars(module), {name: expanded(name) for name in shards}):
            return call()

    recomputed = Recomputed(module)
    around_call(module, lambda call: recomputed(partial(run, call)))
