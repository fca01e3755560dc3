"""LoRA: a trainable product of two thin matrices beside each frozen one.

Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021. The rank-stabilized scale is from
Kalajdzievski, "A Rank Stabilization Scaling Factor for Fine-Tuning with LoRA", 2023.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperlaunch.config.schema.model import LINEAR_LAYERS, LoraConfig
from hyperlaunch.errors import InputError
from hyperlaunch.models.multimodal import carried_factors
from hyperlaunch.models.pretrained.expert_stacks import PARTS
from hyperlaunch.models.trainable import select
from hyperlaunch.nn.experts.stacked import expert_stacks, stacked_experts

ROUTERS = ("gate", "router")  # what the router beside a layer's experts is called


class _Factors(nn.Module):
    lora_a: nn.Parameter  # [rank, in_features]
    lora_b: nn.Parameter  # [out_features, rank]
    lora_scale: float
    lora_dropout: float
    # For tensor parallelism: the dim of each factor that runs along the same dim of an nn.Linear's weight.
    shards_with_weight: ClassVar[dict[str, int]] = {"lora_a": 1, "lora_b": 0}

    def update(self, x: Tensor) -> Tensor:
        kept = F.dropout(x, self.lora_dropout, self.training) if self.lora_dropout else x
        return F.linear(F.linear(kept, self.lora_a), self.lora_b)


class LoraLinear(_Factors, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        update = self.update(input)
        return F.linear(input, self.weight, self.bias) + self.lora_scale * update


class _LoraLayer(_Factors):
    """For a linear layer of another class, which keeps its own forward."""

    def forward(self, x: Tensor) -> Tensor:
        update = self.update(x)
        return super().forward(x) + self.lora_scale * update


class _LoraRouter(_Factors):
    """A router does more than multiply by its weight, so the weight itself is adapted."""

    weight: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with patch.dict(vars(self), weight=self.weight + self.lora_scale * (self.lora_b @ self.lora_a)):
            return super().forward(*args, **kwargs)


@cache
def _mixed_into(own: type, mixin: type) -> type:
    return type(own.__name__, (mixin, own), {})


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layers are of this class. Their weight is [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and isinstance(getattr(module, "weight", None), Tensor)


def _is_linear(module: nn.Module) -> bool:
    """Another subclass may compute something else, or, as in nn.MultiheadAttention, never be called."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear" or is_conv1d(module)


class Adapter(NamedTuple):
    """The names of a weight's factors. For a stack of experts, each has the experts as dim 0."""

    a: str
    b: str
    scale: float
    is_transposed: bool = False  # the weight is [inputs, outputs]
    is_of_layer: bool = True  # It runs beside a linear layer. Else PEFT has it in `target_parameters`.


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """By the name of the weight that each adapts."""
    found = {
        f"{path}.weight": Adapter(
            f"{path}.lora_a", f"{path}.lora_b", x.lora_scale, is_conv1d(x), not isinstance(x, _LoraRouter)
        )
        for path, x in model.named_modules()
        if isinstance(x, _Factors)
    }
    for name, experts in expert_stacks(model).items():
        if hasattr(experts, f"{name.rpartition('.')[2]}_lora_a"):
            found[name] = Adapter(
                f"{name}_lora_a", f"{name}_lora_b", experts.lora_scale, experts.is_transposed, False
            )
    return found


def added_names(model: nn.Module) -> set[str]:
    """The tensors that the pretrained model lacks, and that an export merges into its weights."""
    factors = {name for adapter in adapters(model).values() for name in (adapter.a, adapter.b)}
    of_tokens = {name for name in model.state_dict() if name.endswith((".lora_rows", ".lora_tokens"))}
    return factors | of_tokens | carried_factors(model).keys()


def add_lora(model: nn.Module, config: LoraConfig) -> dict[str, tuple[float, float]]:
    """Freeze the meta model and add adapters. Returns each factor's initial mean and standard deviation."""
    trained_whole = _parameters_of(model, config.also_train)
    targets = _targets(model, config.targets, {id(parameter) for parameter in trained_whole})
    model.requires_grad_(False)
    for parameter in trained_whole:
        parameter.requires_grad_(True)

    if config.gate_up_rank and not any(name.endswith("gate_up_proj") for name in targets):
        raise InputError("lora.gate_up_rank has no effect: no gate_up_proj is adapted. Remove it.")
    stacks = expert_stacks(model)
    for name, module in targets.items():
        if name in stacks:
            weight, prefix = model.get_parameter(name), f"{name.rpartition('.')[2]}_"
            shape = (weight.mT if module.is_transposed else weight).shape
        else:
            prefix, shape = "", (module.weight.T if is_conv1d(module) else module.weight).shape
            mixin = _LoraLayer if _is_linear(module) else _LoraRouter
            # In place, so that every reference to the module sees the adapter.
            kind: Any = type(module)
            module.__class__ = LoraLinear if kind is nn.Linear else _mixed_into(kind, mixin)
            module.lora_dropout = config.dropout or 0.0
        *num_experts, num_outputs, num_inputs = shape
        rank = (name.endswith("gate_up_proj") and config.gate_up_rank) or config.rank
        for factor, sizes in (("a", (rank, num_inputs)), ("b", (num_outputs, rank))):
            setattr(
                module,
                f"{prefix}lora_{factor}",
                nn.Parameter(torch.empty(*num_experts, *sizes, device="meta")),
            )
        module.lora_scale = config.scale
    moments: dict[str, tuple[float, float]] = {}
    for adapter in adapters(model).values():
        # A has the variance of a new nn.Linear. B is zero, so training starts from the base model.
        moments[adapter.a] = (0.0, (3 * model.get_parameter(adapter.a).shape[-1]) ** -0.5)
        moments[adapter.b] = (0.0, 0.0)
    return moments


def _routers(model: nn.Module, patterns: Sequence[str]) -> dict[str, Any]:
    """Only a pattern that ends in a router's own name adapts it, and not one for its whole layer."""
    named = {pattern.rpartition(".")[2] for pattern in patterns}.intersection(ROUTERS)
    beside = {f"{path.rpartition('.')[0]}.{name}" for path in stacked_experts(model) for name in named}
    modules = model.named_modules()
    return {name: x for name, x in modules if name in beside and isinstance(getattr(x, "weight", 0), Tensor)}


def _parameters_of(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """Those of the modules that `lora.also_train` matches."""
    modules = model.named_modules(remove_duplicate=False)
    owned = {name: own for name, module in modules if (own := list(module.parameters(recurse=False)))}
    chosen = select("lora.also_train", patterns, owned, "module with parameters")
    return [parameter for name in chosen for parameter in owned[name] if parameter.is_floating_point()]


def _targets(model: nn.Module, patterns: Sequence[str], trained: Collection[int]) -> dict[str, Any]:
    """The linear layers, routers and stacks of experts to adapt, each with its module.

    One whose weight has its id in `trained` needs no adapter, and gets none.
    """
    linears: dict[str, Any] = {n: x for n, x in model.named_modules() if _is_linear(x)}
    linears |= _routers(model, patterns)
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    tied = {name for name, linear in linears.items() if uses[id(linear.weight)] > 1}
    stacks = expert_stacks(model)
    modules = linears | stacks
    in_blocks = [name for name in modules if name not in tied and any(map(str.isdigit, name.split(".")))]
    if patterns:
        # A stack also answers to the names that its parts have in checkpoints.
        spellings = {name: name for name in modules}
        for name in stacks:
            path, _, last = name.rpartition(".")
            spellings |= {f"{path}.{part}": name for parts in PARTS[last] for part in parts}
        globs = [pattern for pattern in patterns if pattern != LINEAR_LAYERS]
        chosen = [name for name in in_blocks if name not in stacks] if LINEAR_LAYERS in patterns else []
        chosen += [spellings[name] for name in select("lora.targets", globs, spellings, "nn.Linear module")]
    else:
        chosen = in_blocks
    if not chosen:
        raise InputError("The model has no nn.Linear in a list of blocks. Name some in lora.targets.")
    weights = {name: model.get_parameter(name) if name in stacks else linears[name].weight for name in chosen}
    targets = {name: modules[name] for name in chosen if id(weights[name]) not in trained}
    if not targets:
        raise InputError("lora.also_train leaves no module to adapt. Narrow it, or use lora.rank=0.")
    if shared := tied & targets.keys():
        raise InputError(
            f"lora.targets matches {min(shared)}, whose weight is tied to another: merging an adapter would "
            "change both. Leave it out, or name it in lora.also_train."
        )
    return targets
