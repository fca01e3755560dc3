"""From the keys of `objective`, or from the user's function, to an `Objective`."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from hyperlaunch.config.schema.objective import ObjectiveConfig
from hyperlaunch.config.targets import import_target
from hyperlaunch.errors import InputError
from hyperlaunch.objectives.distill import distill
from hyperlaunch.objectives.dpo import dpo, pair_tensors
from hyperlaunch.objectives.next_token import NEXT_TOKEN, next_token
from hyperlaunch.objectives.terms import Objective


def objective_of(
    config: ObjectiveConfig, seq_len: int, teacher: nn.Module | None = None, search_path: Sequence[str] = ()
) -> Objective:
    if config.target is not None:
        function = import_target("objective._target_", config.target, search_path)
        return own_objective(function, config.args, f"objective._target_={config.target}")
    reads = config.aux_losses
    if config.kind == "dpo":
        return Objective(partial(dpo, config), pair_tensors(config, seq_len), reads=reads)
    if config.kind == "distill":
        assert teacher is not None
        return Objective(partial(distill, config, teacher), reads=reads, teacher=teacher)
    return NEXT_TOKEN if config == ObjectiveConfig() else Objective(partial(next_token, config), reads=reads)


def own_objective(function: Any, args: Mapping[str, Any], given: str) -> Objective:
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{given} is no function. Name one that takes the model and a batch.")
    try:
        inspect.signature(function).bind("model", "batch", **args)
    except TypeError as error:
        raise InputError(
            f"{given} cannot be called with the model, a batch and objective.args: {error}."
        ) from None
    declared = getattr(function, "batch", {})
    return Objective(partial(function, **args), declared, takes_tokens=not declared, is_own=True)
