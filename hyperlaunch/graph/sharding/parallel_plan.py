"""Match a parallel plan's patterns to a model's parameters."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.graph.ir.step import StepGraph

# The dim that each style shards, of each parameter of a matched module. The others are replicated.
_DIMS = {
    "column": {"weight": 0, "bias": 0, "lora_b": 0},
    "vocabulary": {"weight": 0, "bias": 0, "lora_b": 0},
    "row": {"weight": 1, "lora_a": 1},
}


def apply_plan(step: StepGraph, plan: Mapping[str, str]) -> None:
    """Set the `tp_dim` of each parameter that the plan shards."""
    size = step.target.mesh.tp
    if not plan:
        raise InputError(
            f"tp.size={size} needs a parallel plan, and this model has none. Give tp.plan, such as "
            '{"layers.*.up": column, "layers.*.down": row}.'
        )
    weighted = [path for path, owned in step.modules.items() if "weight" in owned]
    for pattern, style in plan.items():
        matched = [path for path in weighted if fnmatchcase(path, pattern)]
        if not matched:
            raise InputError(
                f"The tp.plan pattern {pattern} matches no module that has a weight."
                f"{did_you_mean(pattern, weighted)} Use paths as named_modules() gives them, with *."
            )
        if style not in _DIMS:
            raise InputError(f"tp.plan gives {pattern} the sharding {style}. Use one of {', '.join(_DIMS)}.")
        for path in matched:
            for attribute, name in step.modules[path].items():
                spec, dim = step.state[name], _DIMS[style].get(attribute)
                if dim is None:
                    continue
                if (attribute == "weight" and len(spec.shape) != 2) or spec.tp_dim not in (None, dim):
                    raise InputError(
                        f"tp.plan cannot shard {name} by {style}: it is no matrix, or another pattern "
                        f"shards it another way. Narrow the pattern {pattern}."
                    )
                if style != "vocabulary" and spec.shape[dim] % size:
                    raise InputError(
                        indivisible(f"{path} has {spec.shape[dim]} features", spec.shape[dim], size)
                    )
                spec.tp_dim = dim


def indivisible(what: str, count: int, size: int) -> str:
    fitting = [str(n) for n in range(1, min(count, 16) + 1) if count % n == 0]
    return f"{what}, which tp.size={size} does not divide. Use one of {', '.join(fitting)}."
