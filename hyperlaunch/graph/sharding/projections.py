"""The matmuls by a model's weights, and how their results are cut up."""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from hyperlaunch.graph.ir.effects import Effect, effect, first_input, op_name
from hyperlaunch.graph.ir.op_table import Sharding, rule_of
from hyperlaunch.graph.ir.recurrent_ops import causal_conv
from hyperlaunch.graph.ir.step import state_name, tensors, value

# For each op, the place of the weight among its arguments, and its dim that holds the output's features.
_WEIGHTS = {"linear": (1, 0), "matmul": (1, 1), "mm": (1, 1), "addmm": (2, 1)}


class Projection(NamedTuple):
    node: Node
    input: Node
    weight: str  # its name in the step's state
    output_dim: int  # of the weight as it is stored: 0 for nn.Linear, and 1 for GPT-2's Conv1D


def projection_of(node: Node) -> Projection | None:
    if node.op != "call_function" or op_name(node) not in _WEIGHTS:
        return None
    place, output_dim = _WEIGHTS[op_name(node)]
    x: Any = node.args[place - 1]
    weight: Any = node.args[place]
    while value(weight).dim() == 2 and rule_of(weight.target).sharding in (
        Sharding.TRANSPOSE,
        Sharding.KEEP_DIMS,
    ):
        is_transposed = rule_of(weight.target).sharding is Sharding.TRANSPOSE
        weight, output_dim = first_input(weight), 1 - output_dim if is_transposed else output_dim
    name = state_name(weight)
    return Projection(node, x, name, output_dim) if name and value(weight).dim() == 2 else None


Stretches = set[tuple[int, int]]  # of features: the start and the stop of each


def sections_of(projection: Projection, known: dict[Any, Stretches] | None = None) -> tuple[int, ...]:
    """The sizes of the parts that the model cuts the output's features into, as in a fused QKV or gate-up.

    The strides of the views say which features they show, whichever ops made them. What is added to the
    residual stream is followed to the model's end, so calls on one graph may share what is `known`.
    """
    return _sections(projection.node, {} if known is None else known)


def _sections(source: Node, known: dict[Any, Stretches]) -> tuple[int, ...]:
    whole = value(source)
    sizes, pending = (whole.numel(), whole.shape[-1]), [source]
    while pending:
        found, further = _cuts_of(pending[-1], whole)
        if missing := [node for node in further if (node, sizes) not in known]:
            pending += missing
        else:
            known[pending.pop(), sizes] = found.union(*(known[node, sizes] for node in further))
    ranges = sorted(known[source, sizes])
    tiles = [start for start, _ in ranges] + [whole.shape[-1]] == [0] + [stop for _, stop in ranges]
    return tuple(stop - start for start, stop in ranges) if tiles else ()


def _cuts_of(node: Node, whole: Tensor) -> tuple[Stretches, list[Node]]:
    """What its readers cut from it, and those that keep all its features."""
    num_features, found, further = whole.shape[-1], Stretches(), []
    for user in node.users:
        if not (results := tensors(value(user))):
            continue
        if effect(user) is Effect.VIEW and _is_view_of(results[0], user):
            shown = _features_in(results[0], num_features) if user.users and len(results) == 1 else None
            if shown is not None and len(shown) < num_features:
                sizes = _sections_after_convolution(user, len(shown)) or [len(shown)]
                found.update(itertools.pairwise(itertools.accumulate(sizes, initial=shown.start)))
            else:
                further.append(user)
        elif _keeps_features(user, whole):
            further.append(user)
    return found, further


def _sections_after_convolution(view: Node, num_features: int) -> tuple[int, ...]:
    """Mamba 2 convolves one part of its projection, and then cuts that up further."""
    while len(view.users) == 1 and effect(view) is Effect.VIEW:
        view = next(iter(view.users))
    return _sections(view, {}) if view.target is causal_conv and value(view).shape[-1] == num_features else ()


def _is_view_of(result: Tensor, node: Node) -> bool:
    """A reshape may have had to copy."""
    return result.untyped_storage() is tensors(value(first_input(node)))[0].untyped_storage()


def _keeps_features(node: Node, whole: Tensor) -> bool:
    """Such as the sum with a bias or with an adapter's output, and a convolution of each channel."""
    x = value(node)
    is_elementwise = rule_of(node.target).sharding in (Sharding.ELEMENTWISE, Sharding.KEEP_DIMS)
    return (
        (is_elementwise or node.target is causal_conv)
        and x.is_contiguous()
        and (x.numel(), x.shape[-1:]) == (whole.numel(), whole.shape[-1:])
    )


def _features_in(view: Tensor, num_features: int) -> range | None:
    """None if they are not one stretch."""
    dims = [
        (size, stride)
        for size, stride in zip(view.shape, view.stride(), strict=True)
        if 0 < stride < num_features
    ]
    count, span = math.prod(size for size, _ in dims), 1 + sum((size - 1) * stride for size, stride in dims)
    start = int(view.storage_offset()) % num_features
    return range(start, start + count) if count == span and count <= num_features else None
