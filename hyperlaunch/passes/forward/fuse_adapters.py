"""Let a frozen layer's matmul add LoRA's update, and scale that update while it is still thin.

    y = linear(x, w) + s * linear(low, b)          y = adapted_linear(x, w, [s * low], [b])

Layers that `fuse_projections` has joined become one such op, if each of them has an adapter. That spares
writing and reading every update, the sum, and in backward a scaled copy of its gradient.
"""

from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from hyperlaunch.graph.ir.step import StepGraph, label, restore_order, state_name, value
from hyperlaunch.graph.lowering.adapters import adapted_linear
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten


class _Update(NamedTuple):
    """total = part + scale * linear(low, up)"""

    part: Node
    total: Node
    scale: float
    low: Node
    up: Node


class FuseAdapters(GraphPass):
    name = "fuse_adapters"

    def run(self, step: StepGraph) -> str:
        if step.target.mesh.tp > 1:
            return "left out, so that the collectives along tp can overlap their matmuls"
        place = {node: index for index, node in enumerate(step.graph.nodes)}
        layers = step.graph.find_nodes(op="call_function", target=aten.linear.default)
        found = {layer: _updates_of(layer, place) for layer in layers if _is_frozen(step, layer)}
        count = 0
        for layer, updates in found.items():
            if updates:
                _fuse(step, layer, updates)
                count += len(updates)
        if count:
            restore_order(step.graph)
        return f"{count} adapters add inside their layer's matmul" if count else "no layer has an adapter"


def _is_frozen(step: StepGraph, layer: Node) -> bool:
    weight: Any = layer.args[1]
    return (name := state_name(weight)) is not None and not step.state[name].trainable


def _updates_of(layer: Node, place: dict[Node, int]) -> list[_Update]:
    """One for each part of its result, or none."""
    parts, user = [layer], _sole_user(layer)
    if user is not None and user.target is aten.split_with_sizes.default and user.args[2:] == (-1,):
        parts = sorted(user.users, key=lambda item: item.args[1])  # type: ignore[arg-type, return-value]
    updates = [update for part in parts if (update := _update_of(part))]
    is_whole = sum(len(value(update.up)) for update in updates) == value(layer).shape[-1]
    # Otherwise an update might be computed from the layer's own result.
    are_ready = all(place[_source(each)] < place[layer] for x in updates for each in (x.low, x.up))
    return updates if is_whole and are_ready else []


def _update_of(part: Node) -> _Update | None:
    total: Any = _sole_user(part)
    if not _is_call(total, aten.add.Tensor) or total.args[0] is not part:
        return None
    scaled = total.args[1]
    if not _is_call(scaled, aten.mul.Tensor) or not isinstance(scaled.args[1], float | int):
        return None
    product = scaled.args[0]
    if not _is_call(product, aten.linear.default) or len(product.all_input_nodes) != 2:
        return None
    are_alike = (value(product).shape, value(product).dtype) == (value(part).shape, value(part).dtype)
    if not are_alike or _sole_user(product) is None or _sole_user(scaled) is None:
        return None
    low, up = product.all_input_nodes
    is_linear = low.target is getitem or low.target is aten.linear.default
    return _Update(part, total, scaled.args[1], low, up) if is_linear and state_name(up) else None


def _is_call(node: Any, op: Any) -> bool:
    return isinstance(node, Node) and node.target is op and not node.kwargs


def _sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _source(node: Node) -> Node:
    """The tensor of which `node` is a part."""
    while node.target in (getitem, aten.split_with_sizes.default):
        node = node.all_input_nodes[0]
    return node


def _fuse(step: StepGraph, layer: Node, updates: list[_Update]) -> None:
    x, weight, *bias = layer.args
    lows = [
        each.low if each.scale == 1 else step.insert(layer, aten.mul.Tensor, each.low, each.scale)
        for each in updates
    ]
    with step.graph.inserting_before(layer):
        fused = step.graph.call_function(adapted_linear, (x, weight, lows, [each.up for each in updates]))
    fused.meta.update(val=value(layer), label=label(layer))
    if bias and bias[0] is not None:
        fused = step.insert(layer, aten.add.Tensor, fused, bias[0])
    for part, total, *_ in updates:
        if len(updates) > 2:
            # Backward may keep this part alone, and a view would keep the others too. Inductor drops a copy
            # that is not kept. A pair is an MLP's gate and up, which are both kept.
            part = step.insert(total, aten.clone.default, part, memory_format=torch.contiguous_format)
        scaled = total.all_input_nodes[1]
        product = scaled.all_input_nodes[0]
        total.replace_all_uses_with(part)
        for node in (total, scaled, product):
            step.graph.erase_node(node)
    layer.replace_all_uses_with(fused)
    step.graph.erase_node(layer)
