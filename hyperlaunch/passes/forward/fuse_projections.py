"""Run the linear layers that share an input as one matmul.

    q = linear(x, wq); k = linear(x, wk)          q, k = split(linear(x, [wq; wk]))

Nothing is copied for this. A rank stores its shards of the weights end to end, and gathers and reductions
work on the sections of the joined matrix. Each weight keeps its name, its shard and its gradient.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from hyperlaunch.graph.analysis.saved import trace_back
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, first_input
from hyperlaunch.graph.ir.op_table import rule_of
from hyperlaunch.graph.ir.step import (
    Input,
    InputKind,
    StepGraph,
    add_input,
    label,
    num_bytes,
    state_name,
    value,
)
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten
_ALIGNMENT = 8  # features, so that each part starts on a multiple of 16 bytes
# What one layer more costs. Its input is read twice, and its input's gradient is written, read and added.
_PASSES_OVER_THE_INPUT, _NUM_CALLS = 5, 4


class FuseProjections(GraphPass):
    name = "fuse_projections"

    def run(self, step: StepGraph) -> str:
        # A weight may meet several inputs, as with slices of tokens. Its partners must then stay the same.
        by_weights: dict[tuple[Node, ...], list[list[Node]]] = defaultdict(list)
        for layers in _sharing_an_input(step) if step.target.training else ():
            by_weights[tuple(x for layer in layers for x in layer.all_input_nodes[1:])].append(layers)
        num_fused = 0
        for weights, calls in by_weights.items():
            if all(len(x.users) == len(calls) for x in weights) and _pays(step, calls[0]):
                _fuse(step, calls)
                num_fused += len(calls[0])
        return f"{num_fused} linear layers joined" if num_fused else "none is worth joining"


def _sharing_an_input(step: StepGraph) -> Iterator[list[Node]]:
    """Layers of one parent module, whose weights are stored alike. All get a gradient, or none does."""
    mesh, groups = step.target.mesh, defaultdict(list)
    num_shards = mesh.size(mesh.shard_axes) if step.target.config.fsdp.enabled else 1
    num_readings = Counter(map(state_name, step.graph.find_nodes(op="placeholder")))
    terms = step.graph.find_nodes(op="call_function", target=ops.add_loss)
    in_backward = set(trace_back(terms, _passes_a_gradient)[0])
    for node in step.graph.find_nodes(op="call_function", target=aten.linear.default):
        names = [state_name(x) or "" for x in node.all_input_nodes[1:]]
        if not names or any(num_readings[name] != 1 for name in names) or not label(node).block:
            continue
        specs, width = [step.state[name] for name in names], value(node).shape[-1]
        is_even = width % _ALIGNMENT == 0 and width % num_shards == 0
        if is_even and all(spec.is_parameter for spec in specs) and _takes_any_strides(node):
            storage = tuple((x.trainable, x.quantize, x.split_axes, x.stages, x.shape[1:]) for x in specs)
            parent = label(node).module.rpartition(".")[0]
            groups[first_input(node), label(node).unit, parent, storage, node in in_backward].append(node)
    return (layers for layers in groups.values() if len(layers) > 1)


def _passes_a_gradient(node: Node) -> bool:
    result = node.meta.get("val")
    is_discrete = isinstance(result, torch.Tensor) and not (result.is_floating_point() or result.is_complex())
    return not is_discrete and node.target is not aten.detach.default


def _takes_any_strides(node: Node) -> bool:
    """Whether all that read it do. A kernel of the user's may take its input to be dense."""
    return all(
        _takes_any_strides(user)
        if user.target is getitem or (effect(user) is Effect.VIEW and rule_of(user.target).sharding)
        else rule_of(user.target).sharding is not None or user.target in ops.COLLECTIVES
        for user in node.users
    )


def _pays(step: StepGraph, layers: list[Node]) -> bool:
    """Backward joins the results' gradients. A region writes them in place, and eager code copies them."""
    hardware, batch = step.target.hardware, step.target.batch
    # All programs of a run share the stored weights, so a shorter one decides as the whole would.
    growth = batch.uncut.num_tokens_of_a_micro_batch / batch.num_tokens_of_a_micro_batch
    call_bytes = 1e3 * hardware.op_us * hardware.memory_gb_per_s / growth
    for_a_layer = _PASSES_OVER_THE_INPUT * num_bytes(first_input(layers[0])) + _NUM_CALLS * call_bytes
    copied = 0 if step.target.config.has_regions else 2 * sum(map(num_bytes, layers))
    return (len(layers) - 1) * for_a_layer > copied


def _fuse(step: StepGraph, calls: list[list[Node]]) -> None:
    parts = list(zip(*(layer.all_input_nodes[1:] for layer in calls[0]), strict=True))  # weights, and biases
    joined = [_joined(step, each) for each in parts]
    for layers in calls:
        first, widths = layers[0], [value(layer).shape[-1] for layer in layers]
        product = step.insert(first, aten.linear.default, first_input(first), *joined)
        split = step.insert(first, aten.split_with_sizes.default, product, widths, -1)
        for index, layer in enumerate(layers):
            part = step.insert(layer, getitem, split, index)
            if step.target.config.recompute.policy == "none" and _is_attended_to(layer):
                # Backward keeps it, and as a view it would keep the other parts too.
                part = step.insert(layer, aten.clone.default, part, memory_format=torch.contiguous_format)
            layer.replace_all_uses_with(part)
            step.graph.erase_node(layer)
    for placeholder in (x for each in parts for x in each):
        step.graph.erase_node(placeholder)


def _joined(step: StepGraph, placeholders: tuple[Node, ...]) -> Node:
    names: Any = tuple(map(state_name, placeholders))
    first, num_rows = value(placeholders[0]), sum(len(value(x)) for x in placeholders)
    step.joined.append(names)
    source = Input(InputKind.STATE, names[0], names[1:])
    return add_input(step.graph, source, step.fake((num_rows, *first.shape[1:]), first.dtype))


def _is_attended_to(node: Node) -> bool:
    return any(
        user.target is ops.attend or (effect(user) is Effect.VIEW and _is_attended_to(user))
        for user in node.users
    )
