"""Match a parallel plan's patterns to a model's parameters."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from hyperlaunch.config.schema.pass_config import SHARDING_STYLES
from hyperlaunch.errors import InputError, did_you_mean
from hyperlaunch.graph.ir.step import Split, StepGraph
from hyperlaunch.graph.sharding.infer_plan import infer_plan
from hyperlaunch.graph.sharding.projections import Projection, projection_of, sections_of
from hyperlaunch.objectives.terms import TEACHER


def apply_plan(step: StepGraph, plan: Mapping[str, str]) -> None:
    """Give each parameter that the plan shards a split over `tp`. An empty plan is inferred.

    So is a teacher's, unless the plan has patterns for it.
    """
    if plan and step.objective.teacher is not None and not any(x.startswith(TEACHER) for x in plan):
        plan = {**plan, **{x: style for x, style in infer_plan(step).items() if x.startswith(TEACHER)}}
    plan = step.parallel_plan = dict(plan) or infer_plan(step)
    if not plan:
        raise InputError(
            f"tp.size={step.target.mesh.tp} needs a parallel plan, and none can be inferred from this "
            'model. Give tp.plan, such as {"layers.*.up": column, "layers.*.down": row}.'
        )
    projections = {found.weight: found for found in map(projection_of, step.nodes()) if found}
    weighted = [path for path, owned in step.modules.items() if "weight" in owned]
    for pattern, style in plan.items():
        matched = [path for path in weighted if fnmatchcase(path, pattern)]
        if not matched:
            raise InputError(
                f"The tp.plan pattern {pattern} matches no module that has a weight."
                f"{did_you_mean(pattern, weighted)} Use paths as named_modules() gives them, with *."
            )
        if style not in SHARDING_STYLES:
            styles = ", ".join(SHARDING_STYLES)
            raise InputError(f"tp.plan gives {pattern} the sharding {style}. Use one of {styles}.")
        for path in matched:
            _split_module(step, path, pattern, style, projections.get(step.modules[path]["weight"]))


def _split_module(
    step: StepGraph, path: str, pattern: str, style: str, projection: Projection | None
) -> None:
    """Split the weight, and each parameter that runs along the same features. The others are replicated."""
    size, output_dim = step.target.mesh.tp, projection.output_dim if projection else 0
    split_dim = 1 - output_dim if style == "row" else output_dim
    sections = sections_of(projection) if projection and style == "column" else ()
    if any(section % size for section in sections):
        sections = ()
    # The others are laid out as beside an nn.Linear, whichever way round the weight is.
    others = {"bias": 0, **step.shards_with_weight[path]}
    dims = {"weight": split_dim} | {x: dim for x, dim in others.items() if dim == int(style == "row")}
    for attribute, name in step.modules[path].items():
        if attribute not in dims:
            continue
        spec, split = step.state[name], Split(dims[attribute], ("tp",), sections)
        earlier = spec.split_over("tp")
        if (attribute == "weight" and len(spec.shape) != 2) or (earlier and earlier.dim != split.dim):
            raise InputError(
                f"tp.plan cannot shard {name} by {style}: it is no matrix, or another pattern "
                f"shards it another way. Narrow the pattern {pattern}."
            )
        if style != "vocabulary" and (count := spec.shape[split.dim]) % size:
            raise InputError(indivisible(f"{path} has {count} features", count, size))
        if earlier is None:
            spec.splits += (split,)


def indivisible(what: str, count: int, size: int) -> str:
    fitting = [str(n) for n in range(1, min(count, 16) + 1) if count % n == 0]
    return f"{what}, which tp.size={size} does not divide. Use one of {', '.join(fitting)}."
