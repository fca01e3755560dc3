"""Arithmetic, memory traffic and link time, counted from the graph.

An op takes the longer of its arithmetic and its memory traffic, as in the roofline model (Williams et al.,
2009, doi:10.1145/1498765.1498785).
"""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hyperlaunch.config.collectives import Collective, HostCopy
from hyperlaunch.config.schema.hardware import Hardware
from hyperlaunch.config.schema.layout import Mesh
from hyperlaunch.graph.ir import ops
from hyperlaunch.graph.ir.effects import Effect, effect, op_name
from hyperlaunch.graph.ir.op_table import Kernel, flops, is_attention, is_costed, is_pointwise, rule_of
from hyperlaunch.graph.ir.regions import regions_of
from hyperlaunch.graph.ir.step import (
    CompileSpec,
    StepGraph,
    num_bytes,
    tensors,
    value,
)


def uncosted_ops(step: StepGraph) -> list[str]:
    """The ops of a step, its regions included, whose arithmetic is unknown and so is in no estimate."""
    graphs = [*step.graphs, *(region.graph for region in regions_of(step.graphs))]
    calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return sorted({_full_name(node) for node in calls if _computes(node) and not is_costed(node)})


def _computes(node: Node) -> bool:
    if node.target in (operator.getitem, ops.region, ops.pause):
        return False
    return effect(node) in (Effect.PURE, Effect.RANDOM, Effect.ACCUMULATE, Effect.BARRIER)


def _full_name(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or op_name(node))


def model_flops(step: StepGraph) -> float:
    """Forward and backward of the captured graph: each product costs again for each operand that learns."""
    learns: set[Node] = set()
    total = 0.0
    for node in step.nodes():
        num_learning = sum(x in learns for x in node.all_input_nodes)
        if num_learning or step.learns(node):
            learns.add(node)
        if node.target is ops.routed_experts:  # the router's weights and LoRA's factors cost next to nothing
            operands: Any = node.args
            num_learning = (operands[0] in learns) + (operands[3][0] in learns)
        total += flops(node) * (1 + min(num_learning, 2))
    return total


def arithmetic_seconds(node: Node, target: CompileSpec) -> float:
    if not (count := flops(node)):
        return 0.0
    dtypes = {x.dtype for source in node.all_input_nodes for x in tensors(value(source))}
    if torch.float8_e4m3fn in dtypes:  # The GPUs that have Float8 multiply it twice as fast.
        return product_seconds(
            count / (2 if target.hardware.device == "cuda" else 1), torch.bfloat16, False, target
        )
    narrow = dtypes & {torch.bfloat16, torch.float16}
    if op_name(node).startswith("flex_attention") and not target.hardware.has("bf16"):
        narrow.clear()  # Triton does not use the tensor cores of such a card.
    return product_seconds(count, narrow.pop() if narrow else torch.float32, is_attention(node), target)


def peak_flops(hardware: Hardware, dtype: torch.dtype) -> float:
    """In a second. fp16 has the rate of bf16."""
    return 1e12 * (hardware.bf16_tflops if dtype.itemsize == 2 else hardware.fp32_tflops)


def product_seconds(num_flops: float, dtype: torch.dtype, of_attention: bool, target: CompileSpec) -> float:
    hardware = target.hardware
    share = hardware.sustained_share * (hardware.attention_share if of_attention else hardware.matmul_share)
    return num_flops / (share * peak_flops(hardware, dtype))


def compute_seconds(node: Node, target: CompileSpec) -> float:
    """The longer of its arithmetic and its memory traffic. Pointwise ops mostly fuse."""
    if effect(node) not in (Effect.PURE, Effect.RANDOM, Effect.ACCUMULATE) or node.target is operator.getitem:
        return 0.0
    traffic = num_bytes(node) + (0 if is_pointwise(node) else sum(map(num_bytes, node.all_input_nodes)))
    if rule_of(node.target).kernel is Kernel.LOOKUP:
        traffic = 2 * min(num_bytes(node), traffic - num_bytes(node))
    return max(arithmetic_seconds(node, target), traffic / (1e9 * target.hardware.memory_gb_per_s))


def route(collective: Collective, target: CompileSpec) -> tuple[int, int]:
    """The ranks and the nodes in the first group."""
    return _route(collective, target.mesh, target.hardware.devices_per_node)


@lru_cache(maxsize=256)
def _route(collective: Collective, mesh: Mesh, devices_per_node: int) -> tuple[int, int]:
    members = collective.members(mesh, 0)
    return len(members), len({rank // devices_per_node for rank in members})


def link_bytes_per_second(members: Sequence[int], target: CompileSpec) -> float:
    """What each member can send. A ring over several nodes uses the network cards of all its ranks there."""
    hardware = target.hardware
    num_nodes = len({rank // hardware.devices_per_node for rank in members})
    across = hardware.network_gb_per_s * len(members) / num_nodes if num_nodes > 1 else math.inf
    return 1e9 * hardware.link_share * min(hardware.link_gb_per_s, across)


def collective_seconds(collective: Collective, inputs: Sequence[Tensor], target: CompileSpec) -> float:
    return exchange_seconds(collective, collective.num_bytes(target.mesh, inputs), target)


def exchange_seconds(collective: Collective, size: float, target: CompileSpec) -> float:
    """The latency and the time on the wire, for whole tensors of `size` bytes."""
    hardware = target.hardware
    if isinstance(collective, HostCopy):
        return 1e-6 * hardware.op_us + size / (1e9 * hardware.host_gb_per_s)
    num_ranks, num_nodes = route(collective, target)
    # A core's latency is fixed.
    factor = max(collective.latency_factor(num_ranks), hardware.device == "cpu")
    seconds_for_a_gb = collective.share_sent(num_ranks) / hardware.link_gb_per_s
    if num_nodes > 1:
        leaving = collective.share_leaving(num_ranks, num_nodes)
        seconds_for_a_gb = max(seconds_for_a_gb, leaving / hardware.network_gb_per_s)
    return 1e-6 * hardware.latency_us * factor + seconds_for_a_gb * size / (1e9 * hardware.link_share)
