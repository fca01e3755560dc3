"""Describe a model's parameters and buffers, and find its repeated blocks.

Blocks are the units of sharding, recomputation, compilation and pipelining.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from hyperlaunch.graph.ir.step import ModelLayout, StateSpec
from hyperlaunch.objectives.terms import ModelWithLoss


def describe_state(model_with_loss: ModelWithLoss, layout: ModelLayout) -> None:
    """Fill in `layout`, with each tensor whole."""
    for prefix, model in model_with_loss.by_prefix().items():
        layout.blocks += tuple(find_blocks(model, prefix and f"{prefix}."))
        _describe(model, prefix, layout)


def _describe(model: nn.Module, prefix: str, layout: ModelLayout) -> None:
    """A model that has a `prefix` is the objective's, and no checkpoint holds it."""
    names: dict[int, str] = {}
    saved = set() if prefix else set(model.state_dict(keep_vars=True))
    for name, tensor in (*model.named_parameters(prefix), *model.named_buffers(prefix)):
        names[id(tensor)] = name
        is_parameter = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        trainable = is_parameter and tensor.requires_grad
        dtype = torch.float32 if trainable else layout.target.dtype if is_parameter else tensor.dtype
        layout.state[name] = StateSpec(tuple(tensor.shape), dtype, trainable, is_parameter, name in saved)
        layout.state[name].quantize = getattr(tensor, "quantize", None)
    for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        layout.modules[path] = {name: names[id(x)] for name, x in module.named_parameters(recurse=False)}
        layout.shards_with_weight[path] = dict(getattr(module, "shards_with_weight", {}))


def find_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The paths of the outermost siblings that share a class and hold parameters."""
    children = {
        name: child for name, child in module.named_children() if any(True for _ in child.parameters())
    }
    counts = Counter(type(child) for child in children.values())
    is_container = isinstance(module, nn.Sequential | nn.ModuleDict)
    for name, child in children.items():
        is_composite = any(True for _ in child.children()) and not isinstance(child, nn.ModuleList)
        repeats = counts[type(child)] > 1 and (is_container or is_composite)
        if repeats or (isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)):
            yield prefix + name
        else:
            yield from find_blocks(child, f"{prefix}{name}.")
