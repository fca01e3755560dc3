"""Find a model's repeated blocks: the units of sharding, recomputation, compilation and pipelining."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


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
