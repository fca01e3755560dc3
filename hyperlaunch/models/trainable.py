"""Choose parameters and modules by pattern, and freeze them."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from hyperlaunch.errors import InputError, did_you_mean


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in select("model.freeze", patterns, parameters, "parameter"):
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        if patterns:
            raise InputError("model.freeze leaves no parameter to train. Remove a pattern, or narrow it.")
        raise InputError("The model has no parameter to train. Give it one with requires_grad=True.")


def select(key: str, patterns: Sequence[str], names: Collection[str], noun: str) -> list[str]:
    """The names in which a pattern matches a run of whole parts: `layers.1` is not in `layers.10.mlp`."""
    chosen = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            hint = did_you_mean(pattern, {*names, *(part for name in names for part in name.split("."))})
            example = f" Names look like {list(names)[len(names) // 2]}." if names else ""
            raise InputError(f"{key} has the pattern {pattern}, which matches no {noun}.{hint}{example}")
        chosen |= matches
    return [name for name in names if name in chosen]
