"""Match a parallel plan's patterns to a model's parameters."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.graph.ir.step import Split, StepGraph

_WEIGHT_DIMS = {"column": 0, "vocabulary": 0, "row": 1}  # the dim of the weight that each style shards


def apply_plan(step: StepGraph, plan: Mapping[str, str]) -> None:
    """Give each parameter that the plan shards a split over `tp`."""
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
        if style not in _WEIGHT_DIMS:
            styles = ", ".join(_WEIGHT_DIMS)
            raise InputError(f"tp.plan gives {pattern} the sharding {style}. Use one of {styles}.")
        for path in matched:
            _split_module(step, path, pattern, style)


def _split_module(step: StepGraph, path: str, pattern: str, style: str) -> None:
    """Split the weight, and each parameter that runs along the same features. The others are replicated."""
    dim, size = _WEIGHT_DIMS[style], step.target.mesh.tp
    shared_dims = {"weight": dim, "bias": 0, **step.shards_with_weight[path]}
    for attribute, name in step.modules[path].items():
        if shared_dims.get(attribute) != dim:
            continue
        spec = step.state[name]
        earlier_dim = spec.dim_split_over("tp")
        if (attribute == "weight" and len(spec.shape) != 2) or earlier_dim not in (None, dim):
            raise InputError(
                f"tp.plan cannot shard {name} by {style}: it is no matrix, or another pattern "
                f"shards it another way. Narrow the pattern {pattern}."
            )
        if style != "vocabulary" and spec.shape[dim] % size:
            raise InputError(indivisible(f"{path} has {spec.shape[dim]} features", spec.shape[dim], size))
        if earlier_dim is None:
            spec.splits += (Split(dim, ("tp",)),)


def indivisible(what: str, count: int, size: int) -> str:
    fitting = [str(n) for n in range(1, min(count, 16) + 1) if count % n == 0]
    return f"{what}, which tp.size={size} does not divide. Use one of {', '.join(fitting)}."
