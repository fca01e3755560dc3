"""Keep a shard of each parameter: gather it for use, and reduce its gradient back to the shard.

    y = f(w)                    y = f(all_gather(shard of w, in the type of compute))
    set_gradient(dw)            set_gradient(all_reduce(reduce_scatter(dw in fp32)))

The all-reduce runs over the ranks that hold the same shard. With FSDP off, the shard is the whole.
An embedding with more rows than the ranks have tokens is not gathered: see `sharding/lookups.py`.
Gathers stand at the start of a block and reductions at its end, which leaves the block one region.

This is ZeRO's third stage (Rajbhandari et al., 2020, arXiv:1910.02054), written into the graph as in
SimpleFSDP (Zhang et al., 2024, arXiv:2411.00284).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.compat import CAST
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import first_input, is_sole_use
from hyperlaunch.graph.ir.step import (
    CompileSpec,
    Label,
    Split,
    StateSpec,
    StepGraph,
    When,
    label,
    state_name,
    stretches,
    value,
)
from hyperlaunch.graph.lowering.low_precision import weight_in_float8
from hyperlaunch.graph.sharding.lookups import IS_SHARD, look_up_in_shards
from hyperlaunch.passes.base import GraphPass

aten = torch.ops.aten


class Fsdp(GraphPass):
    name = "fsdp"
    requires = ("differentiate",)

    def run(self, step: StepGraph) -> str:
        config, mesh = step.target.config.fsdp, step.target.mesh
        for name, spec in step.state.items():
            # A tower runs beside the graph, on every rank. A frozen one then needs no gather.
            if is_of_tower := step.objective.tower is not None and step.objective.tower.holds(name):
                spec.splits, spec.stages = (), tuple(range(mesh.pp))
            if config.enabled and spec.is_parameter and spec.shape and (spec.trainable or not is_of_tower):
                spec.splits += _splits(spec, mesh)
        parameters = [n for n in step.graph.find_nodes(op="placeholder") if _is_parameter(step, n)]
        looked_up = [node for node in parameters if _is_sharded(step, node) and look_up_in_shards(step, node)]
        _reduce_gradients(step)
        for node in looked_up:
            if not node.users:
                parameters.remove(node)
                step.graph.erase_node(node)
        _gather_parameters(step, parameters)
        count = len({name for node in (*parameters, *looked_up) for name in node.meta["input"].names})
        num_shards = mesh.size(mesh.shard_axes) if config.enabled else 1
        lookups = "".join(f"; {state_name(node)} is read where its rows lie" for node in looked_up)
        return f"{count} parameters in {num_shards} shards{lookups}"


def _reduce_gradients(step: StepGraph) -> None:
    joined = {names[0]: names for names in step.joined if _join_gradients(step, names)}
    runs = stretches(step.graph)
    ends = [(run[-1].next, [node for node in run if node.target is ops.set_gradient]) for run in runs]
    for end, sinks in ends:
        gradients = [_dense(step, sink, end) for sink in sinks]
        for sink, gradient in zip(sinks, gradients, strict=True):
            name = str(sink.args[1])
            _reduce(step, sink, gradient, end, joined.get(name, (name,)))
    for sink in [sink for _, sinks in ends for sink in sinks]:  # Till now, one may have been an `end`.
        step.graph.erase_node(sink)


def _gather_parameters(step: StepGraph, parameters: list[Node]) -> None:
    runs = stretches(step.graph)
    starts = {node: run[0] for run in runs for node in run}
    order = {node: index for index, node in enumerate(starts)}
    firsts = {node: min(node.users, key=order.__getitem__) for node in parameters}
    stage_starts = {label(run[0]).virtual_stage: run[0] for run in reversed(runs)}
    for node in sorted(parameters, key=lambda node: order[firsts[node]]):
        start = starts[firsts[node]]
        _gather(step, node, start, stage_starts[label(start).virtual_stage])


def _splits(spec: StateSpec, mesh: Mesh) -> tuple[Split, ...]:
    """A rank may have fewer experts than peers to share them with. Each expert's rows are then split too."""
    if not spec.of_experts:
        return (Split(0, mesh.shard_axes),)
    axes, num_experts = mesh.expert_shard_axes, spec.local_shape(mesh)[0]
    outer = math.gcd(num_experts, mesh.size(axes))
    inner = mesh.size(axes) // outer
    if inner == 1 or spec.shape[1] % inner:
        return (Split(0, axes),)
    return Split(0, axes, num_parts=outer, stride=inner), Split(1, axes, num_parts=inner)


def _regrouped(step: StepGraph, x: Node, spec: StateSpec, before: Node, at: Label, to_whole: bool) -> Node:
    """From the shards laid end to end to the experts that they make up, or back. Mostly that is a view."""
    mesh = step.target.mesh
    (outer, inner), (experts, rows, *rest) = (s.count(mesh) for s in spec.splits[-2:]), spec.stored(mesh)[0]
    factors = [outer, inner, experts] if to_whole else [outer, experts, inner]
    x = step.insert(before, aten.view.default, x, [*factors, rows, *rest], at=at)
    x = step.insert(before, aten.transpose.int, x, 1, 2, at=at)
    if not value(x).is_contiguous():
        x = step.insert(
            before,
            aten.clone.default,
            x,
            at=replace(at, recompute=to_whole),
            memory_format=torch.contiguous_format,
        )
    sizes = [outer * experts, inner * rows] if to_whole else [outer * inner * experts, rows]
    return step.insert(before, aten.view.default, x, [*sizes, *rest], at=at)


def _is_parameter(step: StepGraph, node: Node) -> bool:
    """One that the device reads."""
    name = state_name(node)
    return (
        name is not None
        and bool(node.users)
        and step.state[name].is_parameter
        and not step.state[name].on_host
    )


def _is_sharded(step: StepGraph, parameter: Node) -> bool:
    return step.target.mesh.size(_shard_axes(step.state[parameter.meta["input"].name])) > 1


def _gather(step: StepGraph, node: Node, start: Node, start_of_stage: Node) -> None:
    target, whole, users = step.target, value(node), list(node.users)
    spec = step.state[node.meta["input"].name]
    names, (shape, dtype) = node.meta["input"].names, spec.stored(target.mesh)
    sections = step.rows_of(names) if names[1:] else []
    node.meta["val"] = step.fake((sum(sections), *shape[1:]) if sections else shape, dtype)
    when = When.EVERY if target.config.reshards else target.once(When.FIRST)
    at = replace(label(start), when=when, recompute=False, of_state=True)
    is_sharded = _is_sharded(step, node) and not target.config.offload.weights
    if not is_sharded or any(user.target is not weight_in_float8 for user in users):
        gathered = _gathered(step, node, spec, whole, start, at, sections)
        for user in users:
            user.replace_input_with(node, gathered)
        return
    # A row's scale needs only that row, so the shard is converted, once a step, and half the bytes travel.
    once = replace(at, when=target.once(When.FIRST))
    converted = step.insert(start_of_stage, weight_in_float8, node, at=once)
    for index, like in enumerate(value(users[0])):
        part = step.insert(start_of_stage, getitem, converted, index, at=once)
        gathered = _gathered(step, part, spec, like, start, at)
        for item in [item for user in users for item in user.users if item.args[1] == index]:
            item.replace_all_uses_with(gathered)
            step.graph.erase_node(item)
    for user in users:
        step.graph.erase_node(user)


def _gathered(
    step: StepGraph,
    shard: Node,
    spec: StateSpec,
    whole: Tensor,
    start: Node,
    at: Label,
    sections: Sequence[int] = (),
) -> Node:
    gathered, each_time = shard, replace(at, when=When.EVERY)
    if axes := _shard_axes(spec):
        group = ops.group(step.target.mesh, axes)
        gathered = step.insert(start, ops.all_gather, shard, *group, whole.dtype, *_if_any(sections), at=at)
    elif value(shard).dtype != whole.dtype:
        gathered = step.insert(start, CAST, shard, at=at, dtype=whole.dtype)
    if _has_two_splits(spec):
        return _regrouped(step, gathered, spec, start, each_time, to_whole=True)
    if value(gathered).shape != whole.shape:
        return step.insert(start, aten.slice.Tensor, gathered, 0, 0, len(whole), at=each_time)
    return gathered


def _join_gradients(step: StepGraph, names: tuple[str, ...]) -> bool:
    """Leave the first one's sink, with the gradient of them all. Not if a user's pass has changed one."""
    sinks = step.graph.find_nodes(op="call_function", target=ops.set_gradient)
    sinks = [sink for sink in sinks if sink.args[1] in names]
    parts = list(map(first_input, sinks))
    if len(parts) != len(names) or any(x.target is not getitem or len(x.users) > 1 for x in parts):
        return False
    split = first_input(parts[0])
    if split.target is not aten.split_with_sizes.default or list(split.users) != parts:
        return False
    sinks[0].update_arg(0, first_input(split))
    for node in (*sinks[1:], *parts, split):
        step.graph.erase_node(node)
    return True


def _dense(step: StepGraph, sink: Node, end: Node) -> Node:
    """The gradient as a dense tensor that owns its memory, in the type of its first sum, and padded."""
    spec, gradient, at = step.state[str(sink.args[1])], first_input(sink), label(sink)
    target, axes = step.target, _axes_to_scatter(spec, sink)
    is_sent_at_once = _scatters_each(target, axes) or (
        target.num_micro_batches == 1 and _is_sent(target, spec, axes)
    )
    x, dtype = value(gradient), _wire_dtype(target) if is_sent_at_once else torch.float32
    if x.dtype != dtype or not x.is_contiguous() or not is_sole_use(gradient):
        gradient = step.insert(end, CAST, gradient, at=at, dtype=dtype, memory_format=torch.contiguous_format)
    if _has_two_splits(spec):
        gradient = _regrouped(step, gradient, spec, end, at, to_whole=False)
    elif axes and (padding := -len(x) % target.mesh.size(axes)):
        gradient = step.insert(
            end, aten.constant_pad_nd.default, gradient, [0, 0] * (x.dim() - 1) + [0, padding], at=at
        )
    return gradient


def _reduce(step: StepGraph, sink: Node, gradient: Node, end: Node, names: tuple[str, ...]) -> None:
    target, spec = step.target, step.state[names[0]]
    at = replace(label(sink), of_state=True)
    last = replace(at, when=target.once(When.LAST))
    mesh, axes = target.mesh, _axes_to_scatter(spec, sink)
    sections = step.rows_of(names) if names[1:] else []

    def cast(x: Node, dtype: torch.dtype, at: Label) -> Node:
        return x if value(x).dtype == dtype else step.insert(end, CAST, x, at=at, dtype=dtype)

    def scattered(x: Node, at: Label) -> Node:
        return step.insert(end, ops.reduce_scatter, x, *ops.group(mesh, axes), *_if_any(sections), at=at)

    scatters_each = _scatters_each(target, axes)
    if scatters_each:
        gradient = scattered(gradient, at)
    if target.num_micro_batches > 1:
        gradient = step.insert(end, ops.accumulate, cast(gradient, torch.float32, at), at=at)
    if _is_sent(target, spec, () if scatters_each else axes):
        gradient = cast(gradient, _wire_dtype(target), last)
    if axes and not scatters_each:
        gradient = scattered(gradient, last)
    replicas = ops.group(mesh, mesh.replicated_axes(spec.split_axes))
    gradient = cast(
        step.insert(end, ops.all_reduce, gradient, *replicas, "sum", at=last), torch.float32, last
    )
    start = 0
    for name, num_rows in zip(names, sections or [0], strict=True):
        part = (
            step.insert(end, aten.slice.Tensor, gradient, 0, start, start + num_rows, at=last)
            if sections
            else gradient
        )
        step.insert(end, ops.set_gradient, part, name, at=replace(label(sink), when=last.when))
        start += num_rows


def _if_any(sections: Sequence[int]) -> list[Sequence[int]]:
    """A plain weight's collective has only the arguments that a user's pass expects."""
    return [sections] if sections else []


def _axes_to_scatter(spec: StateSpec, sink: Node) -> tuple[str, ...]:
    return () if sink.meta.get(IS_SHARD) else _shard_axes(spec)


def _scatters_each(target: CompileSpec, axes: tuple[str, ...]) -> bool:
    """Whether each micro-batch's gradient is reduced by itself."""
    return target.mesh.size(axes) > 1 and not target.config.fsdp.reduces_once


def _is_sent(target: CompileSpec, spec: StateSpec, axes: tuple[str, ...]) -> bool:
    return target.mesh.size((*axes, *target.mesh.replicated_axes(spec.split_axes))) > 1


def _wire_dtype(target: CompileSpec) -> torch.dtype:
    return torch.bfloat16 if target.config.fsdp.reduce_dtype == "bf16" else torch.float32


def _shard_axes(spec: StateSpec) -> tuple[str, ...]:
    """The axes that this pass has split the tensor over. There are none for a scalar, or with FSDP off."""
    axes = Mesh.expert_shard_axes if spec.of_experts else Mesh.shard_axes
    return axes if any(split.axes == axes for split in spec.splits) else ()


def _has_two_splits(spec: StateSpec) -> bool:
    return any(split.num_parts for split in spec.splits)
