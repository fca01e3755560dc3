"""LoRA: a trainable product of two thin matrices beside each frozen one.

Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021. The rank-stabilized scale is from
Kalajdzievski, "A Rank Stabilization Scaling Factor for Fine-Tuning with LoRA", 2023.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.model import LoraConfig
from hyperlaunch.errors import InputError
from hyperlaunch.models.trainable import select


class LoraLinear(nn.Linear):
    lora_a: nn.Parameter  # [rank, in_features]
    lora_b: nn.Parameter  # [out_features, rank]
    lora_scale: float
    lora_dropout: float
    # For tensor parallelism: the dim of each factor that runs along the same dim of the weight.
    shards_with_weight: ClassVar[dict[str, int]] = {"lora_a": 1, "lora_b": 0}

    def forward(self, input: Tensor) -> Tensor:
        kept = F.dropout(input, self.lora_dropout, self.training) if self.lora_dropout else input
        update = F.linear(F.linear(kept, self.lora_a), self.lora_b)
        return F.linear(input, self.weight, self.bias) + self.lora_scale * update


def adapted_modules(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLinear)}


def factor_names(module_name: str) -> tuple[str, str]:
    """The names of an adapted module's parameters A and B."""
    return f"{module_name}.lora_a", f"{module_name}.lora_b"


def all_factor_names(model: nn.Module) -> set[str]:
    return {name for module_name in adapted_modules(model) for name in factor_names(module_name)}


def add_lora(model: nn.Module, config: LoraConfig) -> dict[str, tuple[float, float]]:
    """Freeze the meta model and add adapters. Returns each factor's initial mean and standard deviation."""
    trained_whole = _parameters_of(model, config.also_train)
    targets = _targets(model, config.targets, {id(parameter) for parameter in trained_whole})
    model.requires_grad_(False)
    for parameter in trained_whole:
        parameter.requires_grad_(True)

    moments: dict[str, tuple[float, float]] = {}
    for name, linear in targets.items():
        linear.__class__ = LoraLinear  # In place, so that every reference to the module sees the adapter.
        assert isinstance(linear, LoraLinear)
        linear.lora_a = nn.Parameter(torch.empty(config.rank, linear.in_features, device="meta"))
        linear.lora_b = nn.Parameter(torch.empty(linear.out_features, config.rank, device="meta"))
        linear.lora_scale, linear.lora_dropout = config.scale, config.dropout or 0.0
        # A has the variance of a new nn.Linear. B is zero, so training starts from the base model.
        name_a, name_b = factor_names(name)
        moments[name_a] = (0.0, (3 * linear.in_features) ** -0.5)
        moments[name_b] = (0.0, 0.0)
    return moments


def _parameters_of(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """Those of the modules that `lora.also_train` matches."""
    modules = model.named_modules(remove_duplicate=False)
    owned = {name: own for name, module in modules if (own := list(module.parameters(recurse=False)))}
    chosen = select("lora.also_train", patterns, owned, "module with parameters")
    return [parameter for name in chosen for parameter in owned[name] if parameter.is_floating_point()]


def _targets(model: nn.Module, patterns: Sequence[str], trained: Collection[int]) -> dict[str, nn.Linear]:
    """The modules to adapt. One whose weight has its id in `trained` needs no adapter, and gets none."""
    # A subclass may compute something else, or, as in nn.MultiheadAttention, never be called.
    linears = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    tied = {name for name, linear in linears.items() if uses[id(linear.weight)] > 1}
    if patterns:
        chosen = select("lora.targets", patterns, linears, "nn.Linear module")
    else:
        chosen = [name for name in linears if name not in tied and any(map(str.isdigit, name.split(".")))]
    if not chosen:
        raise InputError("The model has no nn.Linear in a list of blocks. Name some in lora.targets.")
    targets = {name: linears[name] for name in chosen if id(linears[name].weight) not in trained}
    if not targets:
        raise InputError("lora.also_train leaves no module to adapt. Narrow it, or use lora.rank=0.")
    if shared := tied & targets.keys():
        raise InputError(
            f"lora.targets matches {min(shared)}, whose weight is tied to another: merging an adapter would "
            "change both. Leave it out, or name it in lora.also_train."
        )
    return targets
