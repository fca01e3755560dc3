"""Find the batch in a model's tensors, by comparing its captures for two sizes of micro-batch."""

import math
from collections.abc import Sequence

from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.step import StepGraph, value


def growing_dim(shape: Sequence[int], larger: Sequence[int]) -> int | None:
    return next(
        (dim for dim, sizes in enumerate(zip(shape, larger, strict=False)) if len(set(sizes)) > 1), None
    )


def sizes_with_rows_interleaved(step: StepGraph, larger: StepGraph) -> set[int]:
    """The sizes of dims such as [sequence * batch], in which a row's elements do not lie together."""
    reshapes = [
        [node for node in each.graph.nodes if rule_of(node.target).sharding is Sharding.RESHAPE]
        for each in (step, larger)
    ]
    sizes = set()
    for node, other in zip(*reshapes, strict=False):
        before, after = value(node.args[0]).shape, value(node).shape
        old = growing_dim(before, value(other.args[0]).shape)
        new = growing_dim(after, value(other).shape)
        if old is not None and new is not None and math.prod(after[:new]) < math.prod(before[:old]):
            sizes.add(after[new])
    return sizes
