"""Wrap the calls of a model's modules: to recompute them, and to expand their quantized weights."""

import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hyperlaunch.compat import EXPENSIVE_OPS
from hyperlaunch.engine.eager.attributes import copies_of_attributes, with_attributes
from hyperlaunch.engine.shards import LocalShard
from hyperlaunch.nn.quantized import table_of

Call = Callable[[], Any]


def around_call(module: nn.Module, wrapper: Callable[[Call], Any]) -> None:
    """From now on, `module(...)` is `wrapper(call)`, where `call()` runs the module with its hooks."""
    base = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(base.__call__, self, *args, **kwargs))

    module.__class__ = type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def recomputed(block: nn.Module, is_selective: bool, call: Call) -> Any:
    """Activation checkpointing. The second run finds the block as the first did, and leaves no trace."""
    if not torch.is_grad_enabled():
        return call()
    attributes, generators, num_runs = copies_of_attributes(block), _generator_states(), 0

    def run() -> Any:
        nonlocal num_runs
        num_runs += 1
        if num_runs == 1:
            return call()
        with with_attributes(attributes), ExitStack() as stack:
            stack.callback(_set_generators, _generator_states())
            _set_generators(generators)
            return call()

    options: dict[str, Any] = {}
    if is_selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, EXPENSIVE_OPS)
    # An argument tells torch the device whose generator it must rewind.
    on_device = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")
    return checkpoint(lambda _: run(), on_device, use_reentrant=False, **options)


def _generator_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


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

    around_call(module, lambda call: recomputed(module, False, partial(run, call)))
