"""Give each parameter the rate and the weight decay that `optimizer.groups` sets for it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from hyperlaunch.config.schema.training import NORMS_AND_BIASES, OptimizerConfig
from hyperlaunch.errors import InputError
from hyperlaunch.models.trainable import select


class Hyperparameters(NamedTuple):
    lr_scale: float
    """The multiple of the scheduled rate."""
    weight_decay: float


def assign_groups(model: nn.Module, config: OptimizerConfig) -> dict[str, Hyperparameters]:
    """By the name of each trainable parameter. It reads the whole model, so all layouts get one answer.

    A parameter takes each setting from the first group that matches it and has that setting.
    """
    lrs: dict[nn.Parameter, float] = {}
    decays: dict[nn.Parameter, float] = {}
    for group in config.groups:
        matched = _matched(model, group.match)
        for name, value, assigned in (("lr", group.lr, lrs), ("weight_decay", group.weight_decay, decays)):
            if value is None:
                continue
            unassigned = [parameter for parameter in matched if parameter not in assigned]
            if matched and not unassigned:
                raise InputError(
                    f"In optimizer.groups, the {name} for {', '.join(group.match)} has no effect: earlier "
                    "groups set it for all those parameters. Put the narrower group first."
                )
            assigned.update(dict.fromkeys(unassigned, value))
    return {
        name: Hyperparameters(
            lr_scale=lrs[parameter] / config.lr if lrs.get(parameter, config.lr) != config.lr else 1.0,
            weight_decay=decays.get(parameter, config.weight_decay),
        )
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def describe_groups(groups: Mapping[str, Hyperparameters], peak_lr: float) -> list[str]:
    """A line for each set of parameters that train alike, so that the user sees what the patterns matched."""
    members: dict[Hyperparameters, list[str]] = {}
    for name, settings in groups.items():
        members.setdefault(settings, []).append(name)
    lines = []
    for settings, (first, *others) in members.items():
        more = f" and {len(others):,} more" if others else ""
        rate, decay = peak_lr * settings.lr_scale, settings.weight_decay
        lines.append(f"Group       lr {rate:g}, weight decay {decay:g}: {first}{more}")
    return lines


def _matched(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """The trainable parameters that the patterns match. A tied one answers to each of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    matched = []
    for pattern in patterns:
        if pattern == NORMS_AND_BIASES:  # It may match nothing: under LoRA, all of them are frozen.
            names = [name for name in parameters if _is_norm_or_bias(model, name)]
        else:
            names = select("optimizer.groups", [pattern], parameters, "parameter")
            if not any(parameters[name].requires_grad for name in names):
                raise InputError(
                    f"optimizer.groups has the pattern {pattern}, which matches only frozen parameters, such "
                    f"as {names[0]}. Remove it, or let them train."
                )
        matched += [parameters[name] for name in names if parameters[name].requires_grad]
    return matched


def _is_norm_or_bias(model: nn.Module, name: str) -> bool:
    """Most are vectors. The bias of stacked experts and a norm with a row for each head are not."""
    path, _, attribute = name.rpartition(".")
    in_norm = type(model.get_submodule(path)).__name__.endswith("Norm")
    return model.get_parameter(name).dim() < 2 or in_norm or attribute.split("_")[-1] == "bias"
