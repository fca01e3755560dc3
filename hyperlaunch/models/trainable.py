"""Choose what trains: freezing by pattern, and LoRA."""

from collections import Counter
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.model import LoraConfig
from hyperlaunch.errors import InputError, did_you_mean


class LoraLinear(nn.Linear):
    lora_a: nn.Parameter
    lora_b: nn.Parameter
    lora_scale: float

    def forward(self, input: Tensor) -> Tensor:
        update = F.linear(F.linear(input, self.lora_a), self.lora_b)
        return F.linear(input, self.weight, self.bias) + self.lora_scale * update


def add_lora(model: nn.Module, config: LoraConfig) -> dict[str, tuple[float, float]]:
    """Freeze the meta model and add adapters. Returns each one's initial mean and standard deviation."""
    # A subclass may compute something else, or, as in nn.MultiheadAttention, never be called.
    linears = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    tied = {name for name, linear in linears.items() if uses[id(linear.weight)] > 1}
    if config.targets:
        chosen = _select("lora.targets", config.targets, linears, "nn.Linear module")
    else:
        chosen = [name for name in linears if name not in tied and any(map(str.isdigit, name.split(".")))]
    if not chosen:
        raise InputError("The model has no nn.Linear in a list of blocks. Name some in lora.targets.")
    model.requires_grad_(False)
    moments: dict[str, tuple[float, float]] = {}
    for name in chosen:
        if name in tied:
            raise InputError(
                f"lora.targets matches {name}, whose weight is tied to another: merging an adapter would "
                "change both. Leave it out."
            )
        linear = linears[name]
        linear.__class__ = LoraLinear  # In place, so that every reference to the module sees the adapter.
        assert isinstance(linear, LoraLinear)
        linear.lora_a = nn.Parameter(torch.empty(config.rank, linear.in_features, device="meta"))
        linear.lora_b = nn.Parameter(torch.empty(linear.out_features, config.rank, device="meta"))
        linear.lora_scale = config.scale
        # lora_a has the variance of a new nn.Linear. lora_b is zero, so training starts from the base model.
        moments |= {f"{name}.lora_a": (0.0, (3 * linear.in_features) ** -0.5), f"{name}.lora_b": (0.0, 0.0)}
    return moments


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in _select("model.freeze", patterns, parameters, "parameter"):
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        if patterns:
            raise InputError("model.freeze leaves no parameter to train. Remove a pattern, or narrow it.")
        raise InputError("The model has no parameter to train. Give it one with requires_grad=True.")


def _select(key: str, patterns: Sequence[str], names: Collection[str], noun: str) -> list[str]:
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
